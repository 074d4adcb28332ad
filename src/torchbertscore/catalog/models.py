"""What is known about encoders by name: language defaults, tuned layers and baselines."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

NO_DEFAULT = (
    "no default encoder has its script, so name a model that has, or one that reads bytes, such "
    "as google/byt5-small"
)


@dataclass(frozen=True)
class Entry:
    name: str  # as bert-score spells it, which the hub accepts too
    full_name: str  # with its organisation
    layer: int
    language: str | None  # None for a multilingual model


def data_file(name: str) -> str:
    return (files("torchbertscore") / "data" / name).read_text(encoding="utf-8")


@cache
def _data(name: str) -> Any:
    return json.loads(data_file(f"{name}.json"))


@cache
def entries() -> tuple[Entry, ...]:
    found = []
    for name, row in _data("models")["models"].items():
        full_name = f"{row['organisation']}/{name}" if "organisation" in row else name
        found.append(Entry(name, full_name, row["layer"], row.get("language", "en")))
    return tuple(found)


def find(name: str) -> Entry | None:
    """The entry for a hub name, given with or without its organisation."""
    for entry in entries():
        full_name = entry.full_name.lower()
        if name.lower() in (full_name, full_name.partition("/")[2]):
            return entry
    return None


def copy_of(weights: str, other_digests: Callable[[], list[str]]) -> Entry | None:
    """The entry whose files have these digests, which are those of the signature.

    `other_digests` gives the checksum, the config's and the tokenizer's. The checksum reads all the
    weights, so they are asked for only if the digest of samples, `weights`, is known.
    """
    for name, (sampled, *others) in _data("models")["digests"].items():
        if sampled == weights and others == other_digests():
            return find(name)
    return None


def model_for(lang: str) -> str:
    """A language's default encoder. That of "*" serves the languages that have no other."""
    if lang in unread_languages():
        raise ValueError(f"lang is {lang!r}, and {NO_DEFAULT}")
    for model, languages in _data("models")["multilingual"].items():
        if lang in languages.split():
            return str(model)
    own: dict[str, str] = _data("models")["languages"]
    return own.get(lang, own["*"])


def unread_languages() -> list[str]:
    return str(_data("models")["unread"]).split()


def language_written_in(script: str | None) -> str | None:
    """For a script that multilingual BERT cannot read, its most common language."""
    languages: dict[str | None, str] = _data("models")["scripts"]
    return languages.get(script)


def lacks_script(name: str, lang: str) -> bool:
    """Whether a model is known not to read a language that `language_written_in` gave."""
    # Each of these reads all the scripts that those before it do.
    order = [model_for("*"), *_data("models")["multilingual"]]
    if name not in order:
        return only_language_of(name) is not None
    return lang in unread_languages() or order.index(name) < order.index(model_for(lang))


def default_nli(setting: str, lang: str | None = None) -> str:
    is_english = lang in (None, "en", "en-sci", "eng")
    return str(_data("models")["nli_defaults"][setting if is_english else "multilingual"])


def only_language_of(name: str) -> str | None:
    """The one language that a model of the catalog was trained on. None if there were many."""
    if entry := find(name):
        return entry.language
    return "en" if name in _data("models")["other_english_models"] else None


def baselines(name: str) -> dict[str, list[list[float]]]:
    """For each language, the precision, recall and F1 of unrelated sentences at each layer."""
    found: dict[str, list[list[float]]] = _data("baselines")["baselines"].get(name, {})
    return found


def default_layer(depth: int) -> int:
    """For a model outside the catalog: three quarters of the way up, rounded half up."""
    return (3 * depth + 2) // 4
