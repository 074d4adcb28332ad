"""A text's words, runs of words and sentences, found without a model's tokenizer."""

import re
from collections.abc import Callable, Sequence

import sentencex

from torchbertscore.text.formatting import without_courtesy, without_formatting

# A word or a mark. In Thai, Lao, Burmese, Khmer, Chinese and Japanese, each character.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff"
_WORD = re.compile(rf"[^\W{UNSPACED}]{{1,20}}|\S")

Phrase = tuple[str, ...]
Fit = Callable[[Sequence[str]], Sequence[bool]]  # whether a model can read each text whole


def words_of(text: str, marks: bool = True) -> list[str]:
    words: list[str] = _WORD.findall(text.lower())
    return words if marks else [word for word in words if word.isalnum()]


def phrases_of(words: Sequence[str], length: int) -> list[Phrase]:
    return list(zip(*(words[start:] for start in range(length)), strict=False))


def share_in(phrases: Sequence[Phrase], others: set[Phrase]) -> float:
    return sum(phrase in others for phrase in phrases) / max(1, len(phrases))


def sentences_in(text: str, fit: Fit, lang: str | None = None) -> list[str]:
    """A text's sentences and headings in order, without the marks that lay them out."""
    return _fitted(_sentences(without_formatting(text), lang), fit)


def claims_in(text: str, fit: Fit, lang: str | None = None) -> list[str]:
    """The sentences that state something. Headings count only in a text that has nothing else."""
    for headings in (False, True):
        sentences = _sentences(without_formatting(text, headings=headings), lang)
        if claims := [claim for sentence in sentences if (claim := without_courtesy(sentence))]:
            return _fitted(claims, fit)
    return []


def _sentences(text: str, lang: str | None) -> list[str]:
    """Without a language, by the rules for English, which know the other scripts' marks too."""
    readable = text.encode(errors="replace").decode()  # the library refuses lone surrogates
    found = sentencex.segment((lang or "en").partition("-")[0], readable)
    return [sentence.strip() for sentence in found if _has_word(sentence)]


def _has_word(text: str) -> bool:
    return any(map(str.isalnum, text))


def _fitted(pieces: list[str], fit: Fit) -> list[str]:
    """Halve each piece that does not `fit`, until its parts do."""
    fitting: set[str] = set()
    while untried := [piece for piece in dict.fromkeys(pieces) if piece not in fitting]:
        fitting.update(p for p, ok in zip(untried, fit(untried), strict=True) if ok or len(p) == 1)
        pieces = [part for p in pieces for part in ([p] if p in fitting else _halves(p))]
    return list(filter(_has_word, pieces))


def _halves(text: str) -> tuple[str, str]:
    """Split at the last space before the middle, if one is near."""
    middle = len(text) // 2
    space = text.rfind(" ", middle // 2 + 1, middle + 1)
    cut = middle if space < 0 else space
    return text[:cut].rstrip(), text[cut:].lstrip()
