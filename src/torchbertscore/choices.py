"""The values that arguments choose from. The command line reads them without importing torch."""

from collections.abc import Sequence

MEASURES = ("precision", "recall", "f1")
LONG_TEXT = ("truncate", "window", "error")
ENCODER_DTYPES = ("auto", "float32", "float16", "float16-plain", "bfloat16", "int8", "fastest")


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return value


def check_confidence(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"confidence is {value!r}; expected a number between 0 and 1")
    return value
