"""The version stamp of our stored formats, and the form of our pickles."""

import hashlib
import json
from typing import Any

_PICKLE_VERSION = 2  # 1 had the extra measures' columns as fields of `Scores`, and 0.1.0 had none


def stamp(kind: str, version: int) -> dict[str, Any]:
    """The fields that open each of our stored formats."""
    return {"format": f"torchbertscore.{kind}", "version": version}


def check_stamp(header: object, kind: str, newest: int, name: str) -> None:
    if not isinstance(header, dict) or header.get("format") != f"torchbertscore.{kind}":
        raise ValueError(f"{name} is not in the torchbertscore.{kind} format")
    version = header.get("version")
    if not isinstance(version, int | float) or version < 1 or version % 1:
        raise ValueError(f"{name} is damaged: its format version is {version!r}, not a count")
    if version > newest:
        raise ValueError(
            f"{name} has format version {version}, and this release reads up to {newest}; "
            "upgrade torchbertscore"
        )


def digest(value: object) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Pickled:
    """The base of every class of ours that users may pickle: plain values under a version."""

    def _pickled_values(self) -> dict[str, Any]:
        return dict(vars(self))

    def _restore_values(self, values: dict[str, Any]) -> None:
        vars(self).update(values)

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        """Today's values, from a pickle of 0.1.0. That holds the object's attributes."""
        return state

    def __getstate__(self) -> dict[str, Any]:
        return stamp("pickle", _PICKLE_VERSION) | {"values": self._pickled_values()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" in state:
            check_stamp(state, "pickle", _PICKLE_VERSION, "the pickle")
            self._restore_values(dict(state["values"]))
        else:
            self._restore_values(self._from_first_release(dict(state)))


class Record(Pickled):
    """The base of a public dataclass, which pickles its fields by name."""

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name.lstrip("_"): value for name, value in state.items()}
