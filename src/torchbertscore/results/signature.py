"""Signatures: `name:value|name:value`, naming everything that can change a score."""

from collections.abc import Mapping

# Given the weights, these barely move a score, so scores that differ only in them can be compared.
_INCIDENTAL = frozenset({"revision", "dtype", "sentencex", "transformers", "torchbertscore"})
# 0.1.0 did not write these, so they count only between two signatures that both have them.
_ADDED = frozenset({"checksum", "config", "tokenization"})
# Each of these defines one measure, and changes no other.
_OF_ONE_MEASURE = {"nli": "checked_f1", "formula": "checked_f1", "support": "support"}


def make_signature(fields: Mapping[str, object]) -> str:
    return "|".join(
        f"{name}:{str(value).replace('|', '_')}"
        for name, value in fields.items()
        if value is not None
    )


def _fields(signature: str, measure: str | None = "f1") -> dict[str, str]:
    left_out = _INCIDENTAL | {k for k, own in _OF_ONE_MEASURE.items() if measure not in (own, None)}
    fields = (field.partition(":") for field in signature.split("|"))
    return {name: value for name, _, value in fields if name not in left_out}


def definition(signature: str) -> dict[str, str]:
    """The defining fields that every release writes alike. Checkpoints hold a digest of them."""
    return {name: value for name, value in _fields(signature).items() if name not in _ADDED}


def differences(first: str, second: str, measure: str | None = "f1") -> list[str]:
    """What stands against comparing this measure (None: any) between two signatures."""
    a, b = _fields(first, measure), _fields(second, measure)
    return [
        f"{name} is {a.get(name, 'unset')} against {b.get(name, 'unset')}"
        for name in a | b
        if a.get(name) != b.get(name) and (name not in _ADDED or (name in a and name in b))
    ]
