"""Signatures: `name:value|name:value`, naming everything that can change a score."""

from collections.abc import Mapping

# Given the weights, these only round a score, so scores that differ only in them can be compared.
_INCIDENTAL = frozenset({"revision", "dtype", "transformers", "torchbertscore"})


def make_signature(fields: Mapping[str, object]) -> str:
    return "|".join(
        f"{name}:{str(value).replace('|', '_')}"
        for name, value in fields.items()
        if value is not None
    )


def definition(signature: str) -> dict[str, str]:
    """The fields that define the score."""
    fields = (field.partition(":") for field in signature.split("|"))
    return {name: value for name, _, value in fields if name not in _INCIDENTAL}


def differences(first: str, second: str) -> list[str]:
    a, b = definition(first), definition(second)
    return [
        f"{name} is {a.get(name, 'unset')} against {b.get(name, 'unset')}"
        for name in a | b
        if a.get(name) != b.get(name)
    ]
