"""Lightning's entry points. Every Trainer on the machine calls one, so they import nothing."""

import sys
from typing import Any


def for_lightning(package: str = "lightning.pytorch") -> list[Any]:
    """The tracker, if this program has imported the metric. See also `loops.join_trainer`."""
    if "torchbertscore.metric.metric" not in sys.modules:
        return []
    from torchbertscore.lightning.tracker import tracker_for

    return [tracker_for(package)]


def for_pytorch_lightning() -> list[Any]:
    return for_lightning("pytorch_lightning")
