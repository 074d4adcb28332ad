"""The measures beside precision, recall and F1. A new one is a module here, and an entry below.

Importing this package does not import torch, so the command line's help can list the measures.
"""

from torchbertscore.measures.base import ExtraMeasure
from torchbertscore.measures.checked_f1 import CheckedF1
from torchbertscore.measures.support import Support

__all__ = ["EXTRA_MEASURES", "ExtraMeasure", "mean_names", "measure_names", "measures_on"]

EXTRA_MEASURES: dict[str, ExtraMeasure] = {m.name: m for m in (CheckedF1(), Support())}

_ALWAYS = ("precision", "recall", "f1")


def measure_names() -> tuple[str, ...]:
    return (*_ALWAYS, *EXTRA_MEASURES)


def measures_on(settings: object) -> list[ExtraMeasure]:
    """The extra measures that these settings, or a command's arguments, turn on."""
    return [measure for measure in EXTRA_MEASURES.values() if measure.is_on(settings)]


def mean_names(settings: object) -> tuple[str, ...]:
    """The names of the means that scores with these settings have."""
    measures = measures_on(settings)
    return (*_ALWAYS, *(m.name for m in measures), *(name for m in measures for name in m.shares))
