"""Words and runs of words, without a model's tokenizer."""

import re
from collections.abc import Sequence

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
