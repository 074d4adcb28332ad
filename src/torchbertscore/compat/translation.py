"""Our errors and results, in the forms that the originals give them.

Each error is of our type and of the original's, so that a handler for either catches it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.catalog.baselines import rescale
from torchbertscore.encoder import ModelFiles, open_model
from torchbertscore.inputs import Examples, check_examples
from torchbertscore.notices import warn
from torchbertscore.results.scores import host_tensor
from torchbertscore.scoring.engine import LayerScores
from torchbertscore.scoring.pairs import Flag
from torchbertscore.settings import Settings


class ValueAndAssertionError(ValueError, AssertionError):
    """A bad argument, where bert-score asserts."""


class ValueAndRuntimeError(ValueError, RuntimeError):
    """Text that cannot be scored, where torchmetrics fails inside the model."""


class ValueAndOSError(ValueError, OSError):
    """A model that cannot be had, where transformers raises an `OSError`."""


class TypeAndValueError(TypeError, ValueError):
    """Input of the wrong shape, where torchmetrics and evaluate raise a `ValueError`."""


@contextmanager
def raised_as(both: type[Exception]) -> Iterator[None]:
    """Turn an error that is exactly of the first of `both`'s two types into a `both`."""
    try:
        yield
    except Exception as error:
        if type(error) is not both.__bases__[0]:
            raise
        raise both(str(error)).with_traceback(error.__traceback__) from error.__cause__


@raised_as(TypeAndValueError)
def checked(preds: Any, target: Any) -> Examples:
    return check_examples(preds, target)


@raised_as(ValueAndOSError)
def model_files(settings: Settings) -> ModelFiles:
    return open_model(settings)


def as_tensor(raw: LayerScores, baseline: NDArray[np.float64] | None) -> Tensor:
    """`[3, layers, examples]`. Bare tensors cannot say that a text was empty, so this warns."""
    if count := np.count_nonzero(raw.flags & Flag.EMPTY):
        warn(
            f"{count} of {len(raw.flags)} examples have an empty prediction or reference; "
            "a pair with an empty text has a raw score of 0"
        )
    return host_tensor(rescale(raw.values, baseline).T)
