"""Scoring together what several threads ask for at the same time."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_LONGEST_PAUSE = 0.05  # seconds


@dataclass(eq=False)
class _Call(Generic[T]):
    samples: list[T]
    values: list[float] | None = None


class Batcher(Generic[T]):
    """Joins the calls of several threads. One of them scores all that wait, and the rest sleep."""

    def __init__(self) -> None:
        self.waiting: list[_Call[T]] = []
        self._changed = threading.Condition()
        self._is_busy = False
        # Threads that were just answered tend to call again, so a batch waits briefly for them.
        self._callers, self._pause = 1, 0.0

    def run(self, samples: list[T], score: Callable[[list[T]], list[float]]) -> list[float]:
        call = _Call(samples)
        with self._changed:
            self.waiting.append(call)
            self._changed.notify_all()
            self._changed.wait_for(lambda: call.values is not None or not self._is_busy)
            if call.values is not None:
                return call.values
            self._is_busy = True
        start = time.perf_counter()
        try:
            with self._changed:
                self._changed.wait_for(lambda: len(self.waiting) >= self._callers, self._pause)
                calls = self.waiting.copy()
            values = iter(score([sample for other in calls for sample in other.samples]))
            for other in calls:
                other.values = [next(values) for _ in other.samples]
        finally:  # after an error, the others still wait, and one of them tries again
            with self._changed:
                self._callers = len(self.waiting)
                self._pause = min(_LONGEST_PAUSE, (time.perf_counter() - start) / 10)
                self.waiting = [c for c in self.waiting if c.values is None and c is not call]
                self._is_busy = False
                self._changed.notify_all()
        assert call.values is not None
        return call.values
