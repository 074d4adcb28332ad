"""From raw scores to the tensors that the drop-ins return."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.catalog.baselines import rescale
from torchbertscore.notices import warn
from torchbertscore.results.tensors import host_tensor
from torchbertscore.scoring.embedder import Flag
from torchbertscore.scoring.pipeline import LayerScores


def as_tensor(raw: LayerScores, baseline: NDArray[np.float64] | None) -> Tensor:
    """`[3, layers, examples]`. Bare tensors cannot say that a text was empty, so this warns."""
    if count := np.count_nonzero(raw.flags & Flag.EMPTY):
        warn(
            f"{count} of {len(raw.flags)} examples have an empty prediction or reference; "
            "a pair with an empty text has a raw score of 0"
        )
    return host_tensor(rescale(raw.values, baseline).T)
