"""The context of a process that runs a model: its device, its precision and its rank among the workers."""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import torch
import torch.distributed as dist

from kinoray.config.train import Precision
from kinoray.errors import pluralize, require

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# mallopt parameters, from glibc's malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class WorkerContext:
    """One data-parallel worker. The constructor changes no global setting; `initialize` tunes the process."""

    device: torch.device
    precision: str  # fp32, bf16 or fp16
    loader_threads: int
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(
        cls,
        precision: Precision = "auto",
        *,
        device: torch.device | None = None,
        cpu_count: int | None = None,
        loader_threads: int | None = None,
    ) -> Self:
        """Tune torch, OpenCV and the allocator for this process, and return its context.

        Args:
            precision: The compute precision. "auto" selects the fastest that `device` supports.
            device: Defaults to the first GPU, or else the CPU.
            cpu_count: The number of threads for torch. Defaults to all cores.
            loader_threads: The number of data-loading threads. Defaults to `cpu_count`.
        """
        device = device or get_default_device()
        require(precision != "fp16" or device.type == "cuda", "--precision fp16 needs a GPU. Use bf16 or fp32.")
        cpu_count = cpu_count or torch.get_num_threads()
        torch.set_num_threads(cpu_count)
        cv2.setNumThreads(1)  # the loader already has one thread per core
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = precision != "fp32"
        _retain_freed_memory()
        return cls(
            device=device,
            precision=get_fastest_precision(device) if precision == "auto" else precision,
            loader_threads=loader_threads or cpu_count,
            rank=dist.get_rank() if dist.is_initialized() else 0,
            world_size=dist.get_world_size() if dist.is_initialized() else 1,
        )

    def describe_hardware(self) -> str:
        """Return a description such as "2 workers × 4 cores, bf16"."""
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = pluralize(torch.get_num_threads(), "core")
        return f"{pluralize(self.world_size, 'worker')} × {hardware}, {self.precision}"

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for a forward pass."""
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, AUTOCAST_DTYPES[self.precision])

    def get_partition[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this worker's contiguous slice of `items`. Partitions differ in length by at most one."""
        start = len(items) * self.rank // self.world_size
        stop = len(items) * (self.rank + 1) // self.world_size
        return items[start:stop]

    def all_gather[Item](self, value: Item) -> list[Item]:
        """Return every worker's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite `tensors` in place with those of rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)


def get_default_device() -> torch.device:
    """Return the first GPU if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_fastest_precision(device: torch.device) -> str:
    """Return the fastest precision that `device` supports natively. Emulated bfloat16 is far slower than float32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def _retain_freed_memory() -> None:
    """Stop glibc from unmapping a step's activations, which would cost the next step a page fault every 4 KB."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
