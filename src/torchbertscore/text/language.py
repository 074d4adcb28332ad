"""Which language a text is in, where that is clear."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from torchbertscore.notices import warn
from torchbertscore.text.prose import UNSPACED

_MARGIN = 10  # in py3langid's log-likelihood
_FEWEST_LETTERS = 12  # a character of an unspaced script counts as three
_FEWEST_PLAIN_LETTERS = 7  # in words without a capital. A name has fewer, even with "van der"
_MOST_CHARACTERS = 600  # that are read

_FENCED_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_CODE = re.compile(r"[{}]|\w[(\[]\w*[)\],]|[=!<>+-]=|\w ?= ?\w|\w\(\w+\.|::|=>|->")
_NOT_PROSE = re.compile(r"[A-Za-z][\d_/\\@.=<>]+\w|\d[A-Za-z]")  # addresses, codes and identifiers
_UNSPACED = re.compile(f"[{UNSPACED}]")


def likelihoods(text: str) -> dict[str, float]:
    """Each language's log-likelihood, best first. Empty for short text, names, numbers or code."""
    text = _FENCED_CODE.sub(" ", text[: 10 * _MOST_CHARACTERS]).strip()[:_MOST_CHARACTERS]
    words = text.split()
    if 10 * len(_CODE.findall(text)) > len(words):
        return {}
    words = [word for word in words if _UNSPACED.search(word) or not _NOT_PROSE.search(word)]
    plain = [word for word in words if not word[0].isupper() or _UNSPACED.search(word)]
    if _letters(words) < _FEWEST_LETTERS or _letters(plain) < _FEWEST_PLAIN_LETTERS:
        return {}
    if (identifier := _identifier()) is None:
        return {}
    return dict(identifier.rank(" ".join(words).encode(errors="replace").decode()))


@cache
def _identifier() -> Any:
    """Our own, since the user's program may limit py3langid's global one to some languages."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    load = getattr(LanguageIdentifier, "from_model_file", None)  # older releases lack it
    try:
        return (load or LanguageIdentifier.from_pickled_model)(MODEL_FILE)
    except OSError as error:  # it unpacks into a temporary file, and a warning must not end a run
        warn(f"no text's language is checked, since py3langid's model did not load: {error}")
        return None


def _letters(words: Sequence[str]) -> int:
    text = "".join(words)
    return sum(map(str.isalpha, text)) + 2 * len(_UNSPACED.findall(text))


def is_in_another_language(text: str, others: Sequence[str]) -> bool:
    """Whether the text's language is clearly not that of any of the others that has one."""
    ours = likelihoods(text)
    is_clear = False
    for theirs in filter(None, map(likelihoods, others)) if ours else ():
        own, other = next(iter(ours)), next(iter(theirs))
        if ours[own] - ours[other] <= _MARGIN:
            return False
        is_clear = is_clear or theirs[other] - theirs[own] > _MARGIN
    return is_clear


def language_instead_of(expected: str, texts: Sequence[str]) -> str | None:
    """The language of most of these texts, if that is clearly not the expected one."""
    found = [
        language
        for ranked in filter(None, map(likelihoods, texts))
        if ranked[language := next(iter(ranked))] - ranked[expected] > _MARGIN
    ]
    return max(sorted(found), key=found.count) if 2 * len(found) > len(texts) else None
