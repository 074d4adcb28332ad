"""Signs of failure that BERTScore barely punishes: a loop, a copy, and a wrong language."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torchbertscore.inputs import Examples
from torchbertscore.text.formatting import split_tables, without_formatting
from torchbertscore.text.language import has_language, is_in_another_language, is_plainly_english
from torchbertscore.text.prose import phrases_of, share_in, words_of

_EXCESS = 0.3  # of repeated word triples. A sentence of five words, said twice, has 0.375
_LONGEST_OPENING = 12  # words, as in "Sure! Here is the translation:"
_MOSTLY = 0.7
_SAMPLE = 16  # examples, at most, for a warning


def is_repeating(prediction: str, references: Sequence[str], source: str | None) -> bool:
    """Whether it repeats itself clearly more than any of its references does."""
    pairs = phrases_of(words_of(prediction), 2)
    if len(set(pairs)) >= 0.9 * len(pairs):  # as in most texts, which need no closer look
        return False
    share = _repeated_share(prediction)
    return share >= _EXCESS and share >= _EXCESS + max(map(_repeated_share, references))


def _repeated_share(text: str) -> float:
    """The share of the text's word triples that occurred earlier in it.

    Cells of a table often agree, so their triples count as repeated only where a whole row is.
    """
    prose, rows = split_tables(text)
    triples: list[Hashable] = [*phrases_of(words_of(without_formatting(prose)), 3)]
    for row in rows:
        for column, cell in enumerate(row):
            triples += [(row, column, triple) for triple in phrases_of(words_of(cell), 3) or [()]]
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


def is_copy(prediction: str, references: Sequence[str], source: str | None) -> bool:
    """Whether it is mostly the source, and much of the source, where no reference is.

    A summary that quotes a few sentences of an article is therefore no copy.
    """
    if not source:
        return False
    own = words_of(prediction, marks=False)
    # A chat's last turn, or the text after an instruction, may be all that is copied.
    inputs = {source, source.rpartition("\nuser: ")[2], source.partition(":")[2]}
    return any(
        _likeness(own, theirs) >= _MOSTLY
        and all(_likeness(words_of(r, marks=False), theirs) < _MOSTLY - _EXCESS for r in references)
        for theirs in (words_of(text, marks=False) for text in inputs if text)
    )


def _likeness(text: list[str], source: list[str]) -> float:
    """The share of the text's word pairs that are the source's, if they make up half of that."""
    theirs, ours = set(phrases_of(source, 2)), phrases_of(text, 2)
    opening = next((k for k, pair in enumerate(ours[:_LONGEST_OPENING]) if pair in theirs), 0)
    if len(theirs) < 2:  # "Thank you" is a fine answer to "Thank you"
        return 0.0
    covered = len(theirs.intersection(ours)) / len(theirs)
    return min(share_in(ours[opening:], theirs), covered * _MOSTLY / 0.5)


def is_off_target(prediction: str, references: Sequence[str], source: str | None) -> bool:
    """Whether it is clearly in another language than its references."""
    return _looks_unlike(prediction, references) and is_in_another_language(prediction, references)


def _looks_unlike(prediction: str, references: Sequence[str]) -> bool:
    """Telling a language is slow, and there is no need where two texts share many words."""
    words, theirs = prediction.lower().split(), set(" ".join(references).lower().split())
    if sum(word in theirs for word in words) >= 0.4 * len(words):
        return False
    return not (is_plainly_english(prediction) and any(map(is_plainly_english, references)))


class Sign(NamedTuple):
    test: Callable[[str, Sequence[str], str | None], bool]
    key: str  # under which its share is logged
    label: str  # in the report
    clause: str  # as in "3 of 4 predictions ..."


# By the attribute of `Scores` that marks it.
SIGNS = {
    "is_repeating": Sign(is_repeating, "repeating", "repeats itself", "repeat themselves"),
    "is_copy": Sign(is_copy, "copies", "copies the source", "are copies of their source"),
    "is_off_target": Sign(
        is_off_target,
        "off_target",
        "wrong language",
        "are in another language than their references",
    ),
}


def checkable_signs(
    references: Sequence[Sequence[str]], sources: Sequence[str | None] | None
) -> list[str]:
    """The signs that some example can be checked for. A share of 0 would misreport the others."""
    can_check = {
        "is_copy": any(sources or ()),
        "is_off_target": any(has_language(text) for texts in references for text in texts),
    }
    return [name for name in SIGNS if references and can_check.get(name, True)]


def failure_warnings(examples: Examples) -> dict[str, str]:
    """What to say, by topic, if most of a small sample is empty, copied or off target."""
    sample = examples.select(range(0, len(examples), len(examples) // _SAMPLE + 1))
    sources = sample.sources or [None] * len(sample)
    rows = list(zip(sample.predictions, sample.references, sources, strict=True))
    unlike = [row for row in rows if _looks_unlike(row[0], row[1])]
    unlike = unlike if 2 * len(unlike) > len(rows) else []  # then py3langid need not load
    counts = {
        "are empty": sum(not text.strip() for text in sample.predictions),
        SIGNS["is_copy"].clause: sum(is_copy(*row) for row in rows),
        SIGNS["is_off_target"].clause: sum(is_off_target(*row) for row in unlike),
    }
    return {
        clause: f"most predictions {clause} ({count} of the {len(rows)} that were looked at), so "
        "their BERTScore says little; read a few with metric.scores().worst(5)"
        for clause, count in counts.items()
        if 2 * count > len(rows)
    }
