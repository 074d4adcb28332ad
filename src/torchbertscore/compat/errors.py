"""Errors that are of our type and of the original's, so that a handler for either catches them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchbertscore.inputs import Examples, check_examples


class ValueAndAssertionError(ValueError, AssertionError):
    """A bad argument, where bert-score asserts."""


class ValueAndRuntimeError(ValueError, RuntimeError):
    """Text that cannot be scored, where torchmetrics fails inside the model."""


class ValueAndOSError(ValueError, OSError):
    """A model that cannot be had, where transformers raises an `OSError`."""


class TypeAndValueError(TypeError, ValueError):
    """Input of the wrong shape, where torchmetrics and evaluate raise a `ValueError`."""


@contextmanager
def raised_as(both: type[Exception], reword: Callable[[str], str] = str) -> Iterator[None]:
    """Turn an error that is exactly of the first of `both`'s two types into a `both`."""
    try:
        yield
    except Exception as error:
        if type(error) is not both.__bases__[0]:
            raise
        translated = both(reword(str(error))).with_traceback(error.__traceback__)
        raise translated from error.__cause__


def checked(preds: Any, target: Any) -> Examples:
    """`check_examples` for a drop-in, which has no `decode_with` to advise."""
    with raised_as(TypeAndValueError, lambda text: text.partition(", or give the metric")[0]):
        return check_examples(preds, target)
