"""What is known about encoders by name: their tuned layers, baselines and languages."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from torchbertscore.text.language import (
    Guess,
    can_tell_languages,
    guess_other_than,
    is_plainly_english,
    script_of,
)

References = Sequence[Sequence[str]]  # for each example

SAMPLE = 16  # references, whose language is checked
_FEWEST_UNKNOWN = 4  # of them, since an emoji or a foreign name alone shows nothing
_READS_BYTES = "google/byt5-small"
_NO_DEFAULT = (
    "no default encoder has its script, so name a model that has, or one that reads bytes, such "
    f"as {_READS_BYTES}"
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
    """Refuses references that a setting's default model cannot read.

    It judges only the first references, so that it never ends a run late. It holds no text.
    """

    def __init__(self, model: str, setting: str = "model") -> None:
        self._model, self._setting = model, setting
        self._guesses: list[Guess | None] = []
        self._unknown = 0  # how many of those texts consist mostly of unknown characters

    def __call__(
        self, references: References, count_unknown: Callable[[list[str]], int], afresh: bool
    ) -> None:
        """With `afresh`, these references count as the first ones."""
        guesses, unknown = ([], 0) if afresh else (self._guesses, self._unknown)
        if len(guesses) >= SAMPLE:
            return
        sample = _sample(references)
        guesses = guesses + _guesses(self._model, sample, must_check=True)
        if self._setting == "model":
            unknown += count_unknown(sample)
        default = f"the default for `{self._setting}`, {self._model},"
        if lang := _language_of_most(guesses):
            problem = f"seem to be in {lang!r}, and {default} does not know that language"
            remedy = _remedy(lang)
        elif unknown >= _FEWEST_UNKNOWN and 2 * unknown > len(guesses):
            problem = f"consist mostly of characters that {default} takes for one unknown token"
            remedy = f"name a model that reads bytes, such as {_READS_BYTES}"
        else:
            self._guesses, self._unknown = guesses, unknown
            return
        raise ValueError(
            f"the references {problem}; {remedy}. To use that model anyway, name it: "
            f"{self._setting}={self._model!r}"
        )


def language_warning(model: str, references: References) -> str | None:
    """What to say if the references are in a language that this encoder does not know."""
    if lang := _language_of_most(_guesses(model, _sample(references))):
        return (
            f"the references seem to be in {lang!r}, which {model} does not know, so its scores "
            f"mean little; {_remedy(lang, ' and no model')}"
        )
    return None


def _remedy(lang: str, also: str = "") -> str:
    if lang in _unread_languages():
        return _NO_DEFAULT
    return f"pass lang={lang!r}{also} (or the right code, if that guess is wrong)"


def _sample(references: References) -> list[str]:
    step = max(1, len(references) // SAMPLE)
    return [text for text in dict.fromkeys(own[0] for own in references[::step]) if text.strip()]


def _guesses(model: str, texts: list[str], must_check: bool = False) -> list[Guess | None]:
    """For each text, its language if the model does not know that."""
    known = only_language_of(model)
    if known == "en" and 2 * sum(map(is_plainly_english, texts)) >= len(texts):
        return [None] * len(texts)  # py3langid takes a second to load
    if known and must_check and not can_tell_languages():
        raise OSError(
            f"py3langid's model did not load, so nothing shows that {model} knows the references' "
            "language. It needs a temporary folder with free space. Or name the model"
        )
    return [_guess(model, text) for text in texts]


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
