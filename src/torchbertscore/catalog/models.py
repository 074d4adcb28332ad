"""What is known about encoders by name: language defaults, tuned layers and baselines."""

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Entry:
    name: str  # as bert-score spells it, which the hub accepts too
    full_name: str  # with its organisation
    layer: int


def data_file(name: str) -> str:
    return (files("torchbertscore") / "data" / name).read_text(encoding="utf-8")


@cache
def _data(name: str) -> Any:
    return json.loads(data_file(f"{name}.json"))


@cache
def entries() -> tuple[Entry, ...]:
    return tuple(
        Entry(name, "/".join(filter(None, (row.get("organisation"), name))), row["layer"])
        for name, row in _data("models")["models"].items()
    )


def find(name: str) -> Entry | None:
    """The entry for a hub name, given with or without its organisation."""
    for entry in entries():
        full_name = entry.full_name.lower()
        if name.lower() in (full_name, full_name.partition("/")[2]):
            return entry
    return None


def model_for(lang: str) -> str:
    languages: dict[str, str] = _data("models")["languages"]
    return languages.get(lang, languages["*"])


def nli_models() -> dict[str, str]:
    """The language of each NLI model that we know."""
    found: dict[str, str] = _data("models")["nli"]
    return found


def default_nli(setting: str) -> str:
    return str(_data("models")["nli_defaults"][setting])


def only_language_of(name: str) -> str | None:
    """The one language that a model of the catalog was trained on. None if there were many."""
    exceptions = _data("models")["not_english"].items()
    found = (lang for part, lang in exceptions if part in name.lower())
    return next(found, "en") if find(name) else None


def language_of(name: str) -> str | None:
    """The language that a model is the default for."""
    languages = (lang for lang, model in _data("models")["languages"].items() if model == name)
    return next((lang for lang in languages if lang != "*"), None)


def baselines(name: str) -> dict[str, list[list[float]]]:
    """For each language, the precision, recall and F1 of unrelated sentences at each layer."""
    found: dict[str, list[list[float]]] = _data("baselines")["baselines"].get(name, {})
    return found


def default_layer(depth: int) -> int:
    """For a model outside the catalog: three quarters of the way up, rounded half up."""
    return (3 * depth + 2) // 4
