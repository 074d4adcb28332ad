"""Which language a text is in, where that is clear."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from torchbertscore.notices import warn
from torchbertscore.text.formatting import without_formatting
from torchbertscore.text.prose import UNSPACED, words_of

_MARGIN = 10  # in py3langid's log-likelihood
_FEWEST_LETTERS = 12  # a character of an unspaced script counts as three
_FEWEST_PLAIN_LETTERS = 7  # in words without a capital, other than the "van der" of a name
_MOST_CHARACTERS = 600  # that are read

_FENCED_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_CODE = re.compile(r"[{}]|\w[(\[]\w*[)\],]|[=!<>+-]=|\w ?= ?\w|\w\(\w+\.|::|=>|->")
_NOT_PROSE = re.compile(r"[A-Za-z][\d_/\\@.=<>]+\w|\d[A-Za-z]")  # addresses, codes and identifiers
_UNSPACED = re.compile(f"[{UNSPACED}]")
_STUTTER = re.compile(r"(\S{1,10}?)\1{2,}")
_NAME_PARTICLE = re.compile(r"d[aeiou]|d[aeo]s|del|della|de[nr]|l[ae]|l[aeo]s|v[ao]n|bin|al|y|e")
_ENGLISH_WORDS = {"the", "and", "of", "with", "that", "this", "you", "it", "not", "from", "they"}

_CLAUSE_BREAK = re.compile(r"[,;:/|\n]")
_FULL_STOP = re.compile(r"[.!?\u061f\u06d4\u0964\u3002\uff01\uff1f]")


class Guess(NamedTuple):
    language: str
    is_certain: bool


def _prose(text: str) -> str:
    """The words that show a language, each once. Empty for short text, names, numbers or code."""
    text = _FENCED_CODE.sub(" ", text[: 10 * _MOST_CHARACTERS])
    words = without_formatting(text).strip()[:_MOST_CHARACTERS].split()
    if 10 * len(_CODE.findall(" ".join(words))) > len(words):
        return ""
    # A loop would count the same accident of spelling again and again.
    words = list(dict.fromkeys(_STUTTER.sub(r"\1", word) for word in words))
    words = [word for word in words if _UNSPACED.search(word) or not _NOT_PROSE.search(word)]
    plain = [word for word in words if not word[0].isupper() or _UNSPACED.search(word)]
    plain = [word for word in plain if not _NAME_PARTICLE.fullmatch(word)]
    if _letters(words) < _FEWEST_LETTERS or _letters(plain) < _FEWEST_PLAIN_LETTERS:
        return ""
    return " ".join(words).encode(errors="replace").decode()


def has_language(text: str) -> bool:
    """Whether this text's language can be told."""
    return bool(_prose(text)) and can_tell_languages()


def can_tell_languages() -> bool:
    return _identifier() is not None


def _likelihoods(text: str) -> dict[str, float]:
    """Each language's log-likelihood, best first. Empty where the language cannot be told."""
    prose = _prose(text)
    return dict(_identifier().rank(prose)) if prose and _identifier() else {}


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
    letters = sum(c.isalpha() or unicodedata.category(c)[0] == "M" for c in text)
    return letters + 2 * len(_UNSPACED.findall(text))


def is_plainly_english(text: str) -> bool:
    """A quick test that needs no py3langid. A text that only quotes some English fails it."""
    words = text[:_MOST_CHARACTERS].lower().split()
    return 12 * sum(word in _ENGLISH_WORDS for word in words) >= len(words) > 2


def is_in_another_language(text: str, others: Sequence[str]) -> bool:
    """Whether the text's language is clearly not that of any of the others that has one."""
    ours = _likelihoods(text)
    is_clear = False
    for theirs in filter(None, map(_likelihoods, others)) if ours else ():
        own, other = next(iter(ours)), next(iter(theirs))
        if ours[own] - ours[other] <= _MARGIN:
            return False
        is_clear = is_clear or theirs[other] - theirs[own] > _MARGIN
    return is_clear


def guess_other_than(expected: str, text: str) -> Guess | None:
    """The text's language, if that is clearly not the expected one."""
    # py3langid's codes of three letters are mostly dialects, which it takes their language for.
    ranked = {code: value for code, value in _likelihoods(text).items() if len(code) == 2}
    if not ranked or (best := next(iter(ranked))) == "la":  # medicine and law are full of Latin
        return None
    if (margin := ranked[best] - ranked[expected]) <= _MARGIN:
        return None
    return Guess(best, _is_foreign_sentence(text[:_MOST_CHARACTERS].strip(), margin))


def _is_foreign_sentence(text: str, margin: float) -> bool:
    """Names, shorthand and lists of drugs or dishes look foreign too, but have no long clause."""
    is_punctuated = bool(_FULL_STOP.search(text)) and not text[0].islower()
    fewest_words, margin_per_character = (5, 0.6) if is_punctuated else (8, 1.0)
    if script_of(text) not in (None, "LATIN", "CJK"):  # in CJK, each character counts as a word
        fewest_words -= 2
    clauses = [set(words_of(clause, marks=False)) for clause in _CLAUSE_BREAK.split(text)]
    longest = max(sum(map(_is_word, words)) for words in clauses)
    # The margin of a long text grows more slowly than its length.
    return longest >= fewest_words and margin > margin_per_character * min(len(text), 100)


def _is_word(word: str) -> bool:
    """A lone Latin letter is as often an initial or a variable."""
    return word.isalpha() and (len(word) > 1 or not word.isascii())


def script_of(text: str) -> str | None:
    """The script of most of the text's letters, as the first word of their names in Unicode."""
    if text.isascii():
        return None
    letters = [c for c in text[:_MOST_CHARACTERS] if c.isalpha()]
    scripts = Counter(unicodedata.name(c, "").partition(" ")[0] for c in letters)
    return next((s for s, n in scripts.items() if n >= 4 and 2 * n > len(letters)), None)
