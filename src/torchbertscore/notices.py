"""The package's warnings."""

import sys
import warnings
from types import FrameType


class BERTScoreWarning(UserWarning):
    """The category of every warning that torchbertscore gives, for use in warning filters."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torchbertscore":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BERTScoreWarning, stacklevel=level)


class Once:
    """Gives one warning a topic, however often its cause comes back."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)
