"""What is known about encoders by name: their tuned layers, baselines and languages."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from torchbertscore.text.language import Guess, guess_other_than, is_plainly_english, script_of

References = Sequence[Sequence[str]]  # for each example

_SAMPLE = 16  # references, whose language is checked
_NO_DEFAULT = (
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


@cache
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
    if lang in _unread_languages():
        raise ValueError(f"lang is {lang!r}, and {_NO_DEFAULT}")
    for model, languages in _data("models")["multilingual"].items():
        if lang in languages.split():
            return str(model)
    own: dict[str, str] = _data("models")["languages"]
    return own.get(lang, own["*"])


def _unread_languages() -> list[str]:
    return str(_data("models")["unread"]).split()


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


class LanguageCheck:
    """Refuses a language that a setting's default model does not know.

    It judges only the first references, so that it never ends a run late. It holds no text.
    """

    def __init__(self, model: str, setting: str = "model") -> None:
        self._model, self._setting = model, setting
        self._guesses: list[Guess | None] = []

    def __call__(self, references: References) -> None:
        if len(self._guesses) >= _SAMPLE:
            return
        guesses = self._guesses + _guesses(self._model, references)
        if lang := _language_of_most(guesses):
            raise ValueError(
                f"the references seem to be in {lang!r}, and the default for `{self._setting}`, "
                f"{self._model}, does not know that language; {_remedy(lang)}. To use that model "
                f"anyway, name it: {self._setting}={self._model!r}"
            )
        self._guesses = guesses


def language_warning(model: str, references: References) -> str | None:
    """What to say if the references are in a language that this encoder does not know."""
    if lang := _language_of_most(_guesses(model, references)):
        return (
            f"the references seem to be in {lang!r}, which {model} does not know, so its scores "
            f"mean little; {_remedy(lang, ' and no model')}"
        )
    return None


def _remedy(lang: str, also: str = "") -> str:
    if lang in _unread_languages():
        return _NO_DEFAULT
    return f"pass lang={lang!r}{also} (or the right code, if that guess is wrong)"


def _guesses(model: str, references: References) -> list[Guess | None]:
    """For each of a sample of references, its language if the model does not know that."""
    step = max(1, len(references) // _SAMPLE)
    sample = [t for t in dict.fromkeys(texts[0] for texts in references[::step]) if t.strip()]
    is_english = 2 * sum(map(is_plainly_english, sample)) >= len(sample)
    if is_english and only_language_of(model) == "en":  # py3langid takes a second to load
        return [None] * len(sample)
    return [_guess(model, text) for text in sample]


def _guess(model: str, text: str) -> Guess | None:
    if lang := _data("models")["scripts"].get(script_of(text)):
        return Guess(lang, is_certain=True) if _lacks_script(model, lang) else None
    known = only_language_of(model)
    return guess_other_than(known, text) if known else None


def _lacks_script(name: str, lang: str) -> bool:
    """Whether a model is known not to read a script that multilingual BERT lacks."""
    # Each of these reads all the scripts that those before it do.
    order = [model_for("*"), *_data("models")["multilingual"]]
    if name not in order:
        return only_language_of(name) is not None
    return lang in _unread_languages() or order.index(name) < order.index(model_for(lang))


def _language_of_most(guesses: Sequence[Guess | None]) -> str | None:
    """The commonest language, if most texts have a guess and a quarter have a certain one."""
    found = [guess for guess in guesses if guess]
    certain = Counter(guess.language for guess in found if guess.is_certain)
    if 2 * len(found) > len(guesses) and 4 * certain.total() >= len(guesses):
        return certain.most_common(1)[0][0]
    return None
