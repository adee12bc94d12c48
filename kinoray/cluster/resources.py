"""The nodes that a cluster has or can scale to, and the allocation of workers to them.

Functions that query the current nodes require a Ray session.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from kinoray.console import print_warning
from kinoray.errors import UserError, pluralize, require

# Ray does not expose the autoscaler's limits to a job, so the cluster's configuration repeats them in this variable.
WORKER_NODES_VARIABLE = "KINORAY_WORKER_NODES"
WORKER_NODES_EXAMPLE = '[{"CPU": 48, "GPU": 4, "most": 16}]'
AUTOSCALING_HINT = f"If it autoscales, declare its limits in {WORKER_NODES_VARIABLE}, as in {WORKER_NODES_EXAMPLE}."

WORKERS_PER_GPU = 4  # For workers that decode video: each uses one CPU, which cannot saturate a GPU.
MAX_WORKERS_PER_CPU = 4


@dataclass(frozen=True)
class Node:
    """The number of CPUs and GPUs of one cluster node."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class WorkerAllocation:
    """The number of workers of a job and the resources of each: `cpus_per_worker`, and one GPU if `use_gpu`."""

    num_workers: int
    cpus_per_worker: float
    use_gpu: bool

    def count_worker_slots(self, nodes: Sequence[Node]) -> int:
        """Return how many workers of this size fit on `nodes`."""
        return sum(self._count_slots_on_node(node) for node in nodes)

    def _count_slots_on_node(self, node: Node) -> int:
        if not self.cpus_per_worker:  # On nodes with more GPUs than CPUs, workers reserve no CPU.
            return node.gpus
        cpu_slots = int(node.cpus // self.cpus_per_worker)
        return min(cpu_slots, node.gpus) if self.use_gpu else cpu_slots


def is_autoscaling() -> bool:
    """Return whether KINORAY_WORKER_NODES declares that the cluster autoscales."""
    return bool(os.environ.get(WORKER_NODES_VARIABLE))


def get_alive_nodes() -> list[Node]:
    """Return the nodes that are currently part of the cluster."""
    import ray

    return [
        Node(cpus=int(node["Resources"].get("CPU", 0)), gpus=int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()
        if node["Alive"]
    ]


def get_max_nodes() -> list[Node]:
    """Return the nodes of the cluster at its maximum size: those in KINORAY_WORKER_NODES, or else the alive ones."""
    if not is_autoscaling():
        return get_alive_nodes()
    declaration = os.environ[WORKER_NODES_VARIABLE]
    try:
        return [
            Node(cpus=int(group["CPU"]), gpus=int(group.get("GPU", 0)))
            for group in json.loads(declaration)
            for _ in range(group["most"])
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{WORKER_NODES_VARIABLE} must have the form {WORKER_NODES_EXAMPLE}, but is {declaration}."
        ) from error


def get_local_memory_bytes() -> float:
    """Return this node's memory according to Ray, which unlike the operating system respects a container's limit."""
    import ray

    node_id = ray.get_runtime_context().get_node_id()
    return next(node["Resources"]["memory"] for node in ray.nodes() if node["NodeID"] == node_id)


def count_cpus_for_cpu_tasks() -> int:
    """Return the number of CPUs that tasks without a GPU may use.

    That is all CPUs of a fixed cluster. An autoscaling cluster that has CPU-only nodes counts only those,
    so that such tasks do not start GPU nodes.
    """
    nodes = get_max_nodes()
    cpus_without_gpu = sum(node.cpus for node in nodes if not node.gpus)
    if cpus_without_gpu and is_autoscaling():
        return cpus_without_gpu
    return sum(node.cpus for node in nodes)


def count_gpu_worker_slots() -> int:
    """Return how many workers with one CPU and 1 / `WORKERS_PER_GPU` of a GPU fit on the cluster."""
    return sum(min(node.cpus, WORKERS_PER_GPU * node.gpus) for node in get_max_nodes())


def allocate_workers(num_workers: int | None, cpus_per_worker: int | None = None) -> WorkerAllocation:
    """Return the result of `plan_allocation` for `num_workers` and `cpus_per_worker` on the connected cluster."""
    return plan_allocation(get_alive_nodes(), get_max_nodes(), num_workers, cpus_per_worker)


def plan_allocation(
    alive_nodes: Sequence[Node], max_nodes: Sequence[Node], num_workers: int | None, cpus_per_worker: int | None = None
) -> WorkerAllocation:
    """Return the allocation of a job's workers. They use GPUs if the cluster has any.

    Args:
        alive_nodes: The cluster's current nodes.
        max_nodes: The cluster's nodes at its maximum size.
        num_workers: The requested number of workers. The default is one for each GPU of `alive_nodes`,
            or else for each GPU of the largest of `max_nodes`, or else one.
        cpus_per_worker: The requested number of CPUs for each worker. By default the workers divide the CPUs evenly.

    Raises:
        UserError: If the request does not fit on `max_nodes`.
    """
    gpu_count = sum(node.gpus for node in max_nodes)
    cpu_count = sum(node.cpus for node in max_nodes)
    use_gpu = gpu_count > 0
    if not num_workers:
        max_gpus_per_node = max((node.gpus for node in max_nodes), default=0)
        num_workers = sum(node.gpus for node in alive_nodes) or max_gpus_per_node or 1

    max_workers = gpu_count if use_gpu else MAX_WORKERS_PER_CPU * cpu_count
    capacity = pluralize(gpu_count, "GPU") if use_gpu else pluralize(cpu_count, "CPU")
    require(num_workers <= max_workers, f"--num-workers {num_workers}: the cluster has {capacity}. {AUTOSCALING_HINT}")

    if cpus_per_worker:
        allocation = WorkerAllocation(num_workers, cpus_per_worker, use_gpu)
        slot_count = allocation.count_worker_slots(max_nodes)
        require(
            slot_count >= num_workers,
            f"--cpus-per-worker {cpus_per_worker}: the cluster has resources for {pluralize(slot_count, 'worker')} "
            f"of that size, but {num_workers} requested. {AUTOSCALING_HINT}",
        )
        return allocation
    if use_gpu:
        cpus_per_gpu = min(node.cpus // node.gpus for node in max_nodes if node.gpus)
        return WorkerAllocation(num_workers, cpus_per_gpu, use_gpu=True)
    if num_workers > cpu_count:
        print_warning(f"{num_workers} workers oversubscribe {capacity}. A lower --num-workers would be faster.")
        return WorkerAllocation(num_workers, 1 / MAX_WORKERS_PER_CPU, use_gpu=False)
    max_cpus_per_node = max(node.cpus for node in max_nodes)
    candidates = (WorkerAllocation(num_workers, cpus, use_gpu=False) for cpus in range(max_cpus_per_node, 0, -1))
    return next(allocation for allocation in candidates if allocation.count_worker_slots(max_nodes) >= num_workers)
