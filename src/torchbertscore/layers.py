"""Scoring at every layer from one pass, for calibration and for the drop-ins' `all_layers`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.baselines import rescale
from torchbertscore.distributed import Ranks
from torchbertscore.inputs import Examples
from torchbertscore.scorer import Scorer


class HiddenStatesScorer(Scorer):
    """Each layer's output as the model gives it: a final norm touches only the last."""

    _output = "hidden"


class CutsScorer(Scorer):
    """What the model gives when cut after each layer: a final norm applies to all."""

    _output = "normed"

    def __init__(self, model: Any = None, **settings: Any) -> None:
        super().__init__(model, **({"cache_bytes": 0} | settings))


def score_layers(scorer: Scorer, examples: Examples, ranks: Ranks) -> NDArray[np.float64]:
    """`[examples, layers, 3]`, rescaled if the settings ask. A plain scorer gives one layer."""
    return rescale(scorer._raw(examples, ranks).values, scorer._definition.baseline)
