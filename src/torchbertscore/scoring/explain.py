"""Matching pairs token by token, and keeping the matches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.catalog.baselines import rescale
from torchbertscore.results.alignment import MAX_PLOTTED_TOKENS, Alignment, TokenMatch
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.matching import Weighting, best_matches, with_f1
from torchbertscore.scoring.pairs import Pair, Weighed, blocks_of, weigh, with_content
from torchbertscore.text.tokenizer import Tokenizer, Tokens

if TYPE_CHECKING:
    from torchbertscore.scoring.engine import Engine

_CHARACTERS_PER_BLOCK = 2**15  # embedded together


def explain_pairs(
    engine: "Engine", pairs: Sequence[Pair], weighting: Weighting
) -> tuple[list[Alignment], NDArray[np.uint8]]:
    """Each pair's alignment, and its flags."""
    # The floor is about the similarity of unrelated tokens, on the scale of the scores.
    baseline, floor = np.zeros(3), engine.unrelated_f1 or 0.3
    if engine.baseline is not None:
        baseline, floor = engine.baseline[-1], 0.0
    alignments: dict[Pair, Alignment] = {}
    flags: dict[str, int] = {}

    def align(embedder: Embedder, pairs: list[Pair]) -> Iterator[NDArray[np.float64]]:
        for block in blocks_of(pairs, _CHARACTERS_PER_BLOCK):
            tokens = embedder.tokenize(chain.from_iterable(block), {})
            found = weigh(embedder, tokens, embedder.embed(with_content(tokens), {}), weighting)
            flags.update(found.flags)
            for pair in block:
                alignments[pair] = _align(embedder, pair, tokens, found, baseline, floor)
            del found  # before the next block needs its memory
            yield np.array([alignments[pair].f1 for pair in block])

    engine.embedder.run(align, pairs)
    by_pair = np.array([flags[pred] | flags[ref] for pred, ref in pairs], np.uint8)
    return [alignments[pair] for pair in pairs], by_pair


def _align(
    embedder: Embedder,
    pair: Pair,
    tokens: dict[str, Tokens],
    found: Weighed,
    baseline: NDArray[np.float64],
    floor: float,
) -> Alignment:
    bank, numbers, tokenizer = found.bank, found.numbers, embedder.tokenizer
    assert isinstance(tokenizer, Tokenizer)
    lengths = [len(tokens[text].ids) for text in pair]
    best, matrix = [(np.zeros(n), np.full(n, -1)) for n in lengths], None
    if bank and all(text in numbers for text in pair):
        pred, ref = (bank.text(numbers[text])[0][:, -1] for text in pair)
        matches = (best_matches(a, b, embedder.batch_tokens) for a, b in ((pred, ref), (ref, pred)))
        best = [(value.cpu().numpy().clip(-1, 1), at.cpu().numpy()) for value, at in matches]
        if max(lengths) <= MAX_PLOTTED_TOKENS:
            matrix = rescale((pred @ ref.T).cpu().double().numpy().clip(-1, 1), baseline[2])
    sides, raw, ends, unknown = [], [], [], []
    for measure, (text, (similarity, match)) in enumerate(zip(pair, best, strict=True)):
        own, weights = tokens[text], np.zeros(len(match), np.float32)
        if bank and text in numbers:
            weights = bank.text(numbers[text])[1].cpu().numpy()
        raw.append(weights.astype(np.float64) @ similarity)
        columns = (
            spelled := tokenizer.spell(text, own),
            match.tolist(),
            rescale(similarity.astype(np.float64), baseline[measure]).tolist(),
            weights.tolist(),
            [not own.start <= place < own.stop for place in range(len(own.ids))],
        )
        sides.append([TokenMatch(*fields) for fields in zip(*columns, strict=True)])
        ends.append(_unscored(text, spelled, own))
        places = np.flatnonzero(own.ids == tokenizer.vocabulary.unknown).tolist()
        unknown.append(tuple(place for place in places if own.start <= place < own.stop))
    precision, recall, f1 = rescale(with_f1(np.array([raw]))[0], baseline).tolist()
    extras: dict[str, Any] = {"floor": floor, "unscored": (*ends,), "unknown": (*unknown,)}
    return Alignment(sides[0], sides[1], precision, recall, f1, matrix, **extras)


def scored_lengths(embedder: Embedder, texts: Iterable[str]) -> dict[str, int]:
    """For each of these texts that is cut, how many of its characters are scored."""
    tokenizer = embedder.tokenizer
    assert isinstance(tokenizer, Tokenizer)
    return {
        text: len(text.rstrip()) - len(_unscored(text, tokenizer.spell(text, tokens), tokens))
        for text, tokens in embedder.tokenize(texts, {}).items()
        if tokens.truncated
    }


def _unscored(text: str, spelled: list[str], tokens: Tokens) -> str:
    scored = "".join(spelled[tokens.start : tokens.stop]).strip()
    return text.strip()[len(scored) :].lstrip() if tokens.truncated else ""
