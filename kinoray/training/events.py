"""Events that the rank 0 worker sends to the driver, the process that the user started."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkersStarted:
    """The workers have started or restarted. `hardware` describes their number, device and precision."""

    hardware: str


@dataclass(frozen=True)
class Progress:
    """`completed` steps, videos or frames are done. The event is also the worker's heartbeat."""

    completed: int


@dataclass(frozen=True)
class MetricsLogged:
    """One point of the training or validation curves. `metrics["clips"]` is the number of clips seen."""

    metrics: dict[str, float]


@dataclass(frozen=True)
class EpochEnded:
    """An epoch has ended and its model is saved. `metrics` has the training means and any validation metrics."""

    epoch: int
    metrics: dict[str, float]
    is_best: bool
    preview_png: bytes | None = None


Event = WorkersStarted | Progress | MetricsLogged | EpochEnded
EventCallback = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the `EventCallback` of a caller that does not follow progress."""


class EventQueue:
    """The Ray actor that carries pickled messages from the workers to the driver.

    It is defined in this module, which imports no library, so that the actor's process starts quickly.
    """

    def __init__(self) -> None:
        self._messages: list[bytes] = []

    def put(self, message: bytes) -> None:
        """Append `message` to the queue."""
        self._messages.append(message)

    def drain(self) -> list[bytes]:
        """Remove and return all messages, oldest first."""
        messages = self._messages
        self._messages = []
        return messages
