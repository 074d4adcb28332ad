"""A text's words, runs of words and sentences, found without a model's tokenizer."""

import re
from collections.abc import Callable, Sequence

import sentencex

# A word or a mark. In Thai, Lao, Burmese, Khmer, Chinese and Japanese, each character.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff"
_WORD = re.compile(rf"[^\W{UNSPACED}]{{1,20}}|\S")

Phrase = tuple[str, ...]


def words_of(text: str, marks: bool = True) -> list[str]:
    words: list[str] = _WORD.findall(text.lower())
    return words if marks else [word for word in words if word.isalnum()]


def phrases_of(words: Sequence[str], length: int) -> list[Phrase]:
    return list(zip(*(words[start:] for start in range(length)), strict=False))


def share_in(phrases: Sequence[Phrase], others: set[Phrase]) -> float:
    return sum(phrase in others for phrase in phrases) / max(1, len(phrases))


def split_sentences(text: str, fit: Callable[[Sequence[str]], Sequence[bool]]) -> list[str]:
    """The sentences in order. One that does not `fit` is halved until its pieces do.

    The rules for English know the other scripts' marks too, and need no capitals.
    """
    readable = text.encode(errors="replace").decode()  # the library refuses lone surrogates
    pieces = [piece for found in sentencex.segment("en", readable) if (piece := found.strip())]
    fitting: set[str] = set()
    while untried := [piece for piece in dict.fromkeys(pieces) if piece not in fitting]:
        fitting.update(p for p, ok in zip(untried, fit(untried), strict=True) if ok or len(p) == 1)
        pieces = [part for p in pieces for part in ([p] if p in fitting else _halves(p))]
    return pieces


def _halves(text: str) -> tuple[str, str]:
    """Split at the last space before the middle, if one is near."""
    middle = len(text) // 2
    space = text.rfind(" ", middle // 2 + 1, middle + 1)
    cut = middle if space < 0 else space
    return text[:cut].rstrip(), text[cut:].lstrip()
