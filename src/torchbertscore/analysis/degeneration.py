"""Signs of degenerate output, which BERTScore barely punishes: a wrong length, and loops."""

import re

from torchbertscore.results.scores import Scores

# A word or a mark. In Thai, Lao, Burmese, Khmer, Chinese and Japanese, each character.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]{{1,20}}|\S")
_EXCESS = 0.3  # of repeated word triples. A sentence of five words, said twice, has 0.375


def length_ratio(scores: Scores) -> float:
    """The predictions' characters over the references', of which each example gives its mean."""
    expected = sum(sum(map(len, texts)) / len(texts) for texts in scores.references)
    return sum(map(len, scores.predictions)) / max(expected, 1)


def repeats_itself(scores: Scores) -> list[bool]:
    """Whether each prediction repeats itself clearly more than any of its references does."""
    return [
        (share := _repeated_share(prediction)) >= _EXCESS
        and share >= _EXCESS + max(map(_repeated_share, references))
        for prediction, references in zip(scores.predictions, scores.references, strict=True)
    ]


def repeating_share(scores: Scores) -> float:
    return sum(repeats_itself(scores)) / len(scores)


def _repeated_share(text: str) -> float:
    """The share of the text's word triples that occurred earlier in it."""
    words = _WORD.findall(text.lower())
    triples = len(words) - 2
    distinct = set(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(distinct) / triples if triples > 0 else 0.0
