"""How the package talks to the user while it works: warnings and the progress bar."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

Advance = Callable[[int], object]

_collected: ContextVar[tuple[list[str], ...]] = ContextVar("collected", default=())
_OURS = ("torchbertscore.", "torch._dynamo.")  # the second wraps our entry points


class BERTScoreWarning(UserWarning):
    """The category of every warning that torchbertscore gives, for use in warning filters."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    _collect(message)
    level = 1
    frame: FrameType | None = sys._getframe()  # noqa: SLF001 (documented, despite its name)
    while frame and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BERTScoreWarning, stacklevel=level)


class Once:
    """Gives one warning a topic, however often its cause comes back."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        _collect(message)
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The messages of the warnings that arise in this block, also those that were shown before."""
    messages: list[str] = []
    token = _collected.set((*_collected.get(), messages))
    try:
        yield messages
    finally:
        _collected.reset(token)


def _collect(message: str) -> None:
    for messages in _collected.get():
        if message not in messages:
            messages.append(message)


@contextmanager
def progress_bar(
    total: int, wanted: bool | None, title: str = "BERTScore", unit: str = "pair"
) -> Iterator[Advance]:
    """Count work on stderr. Unless asked for, only long work shows, and never in a log file."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if wanted is None else wanted):
        yield lambda done: None
        return
    from tqdm import tqdm

    delay = 0 if wanted else 2
    with tqdm(total=total, desc=title, unit=unit, delay=delay, leave=False) as bar:
        yield bar.update
