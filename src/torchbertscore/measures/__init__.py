"""The measures beside precision, recall and F1. A new one is a module here, and an entry below.

Importing this package does not import torch, so the command line's help can list the measures.
"""

from torchbertscore.measures.base import (
    EXTRA_MEASURES,
    ExtraMeasure,
    mean_names,
    measure_names,
    measures_on,
)
from torchbertscore.measures.checked_f1 import CheckedF1
from torchbertscore.measures.support import Support

__all__ = ["EXTRA_MEASURES", "ExtraMeasure", "mean_names", "measure_names", "measures_on"]

EXTRA_MEASURES.update({measure.name: measure for measure in (CheckedF1(), Support())})
