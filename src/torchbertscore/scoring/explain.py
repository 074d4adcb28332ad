"""Matching pairs token by token, and keeping the matches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.catalog.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.matching.greedy import best_matches, with_f1
from torchbertscore.matching.weights import Weighting
from torchbertscore.results.alignment import MAX_PLOTTED_TOKENS, Alignment, TokenMatch
from torchbertscore.scoring.embedder import Embedded, Embedder, Rows
from torchbertscore.scoring.stream import Pair, blocks_of
from torchbertscore.text.tokenizer import Tokenizer, Tokens

_CHARACTERS_PER_BLOCK = 2**15  # embedded together


def explain_pairs(
    embedder: Embedder, definition: Definition, pairs: Sequence[Pair], weighting: Weighting
) -> tuple[list[Alignment], NDArray[np.uint8]]:
    """Each pair's alignment, and its flags."""
    baseline = None if definition.baseline is None else definition.baseline[-1]
    floor = _unrelated_similarity(definition)
    alignments: dict[Pair, Alignment] = {}
    flags: dict[str, int] = {}

    def align_block(embedder: Embedder, block: list[Pair]) -> None:
        tokens = embedder.tokenize(chain.from_iterable(block), {})
        found = embedder.embed(tokens, weighting, {})
        flags.update(found.flags)
        alignments.update(
            {p: _Block(embedder, tokens, found, baseline).align(p, floor) for p in block}
        )

    def align(embedder: Embedder, rows: Rows) -> NDArray[np.float64]:
        chosen = [pairs[row] for row in rows]
        for block in blocks_of(chosen, _CHARACTERS_PER_BLOCK):
            embedder.retry_on_oom(partial(align_block, embedder, block))
        return np.array([alignments[pair].f1 for pair in chosen])

    embedder.retry_on_overflow(len(pairs), align)
    by_pair = np.array([flags[pred] | flags[ref] for pred, ref in pairs], np.uint8)
    return [alignments[pair] for pair in pairs], by_pair


def scored_lengths(embedder: Embedder, texts: Iterable[str]) -> dict[str, int]:
    """For each of these texts that is cut, how many of its characters are scored."""
    tokenizer = embedder.tokenizer
    if not isinstance(tokenizer, Tokenizer):  # a user's own tokenizer cannot spell its tokens
        return {}
    return {
        text: len(text.rstrip()) - len(_unscored(text, tokenizer.spell(text, tokens), tokens))
        for text, tokens in embedder.tokenize(texts, {}).items()
        if tokens.truncated
    }


def _unscored(text: str, spelled: list[str], tokens: Tokens) -> str:
    scored = "".join(spelled[tokens.start : tokens.stop]).strip()
    return text.strip()[len(scored) :].lstrip() if tokens.truncated else ""


@dataclass(frozen=True)
class _Block:
    """Pairs that were embedded together."""

    embedder: Embedder
    tokens: dict[str, Tokens]
    found: Embedded
    baseline: NDArray[np.float64] | None  # [3]

    def align(self, pair: Pair, floor: float) -> Alignment:
        bank, numbers, tokenizer = self.found.bank, self.found.numbers, self.embedder.tokenizer
        assert isinstance(tokenizer, Tokenizer)
        lengths = [len(self.tokens[text].ids) for text in pair]
        best, matrix = [(np.zeros(n), np.full(n, -1)) for n in lengths], None
        if bank and all(text in numbers for text in pair):
            pred, ref = (bank.text(numbers[text])[0][:, -1] for text in pair)
            budget = self.embedder.batch_tokens
            matches = (best_matches(*both, budget) for both in ((pred, ref), (ref, pred)))
            best = [(value.cpu().numpy().clip(-1, 1), at.cpu().numpy()) for value, at in matches]
            if max(lengths) <= MAX_PLOTTED_TOKENS:
                matrix = self._rescale((pred @ ref.T).cpu().numpy().clip(-1, 1), 2)
        sides, raw, ends, unknown = [], [], [], []
        for measure, (text, (similarity, match)) in enumerate(zip(pair, best, strict=True)):
            own, weights = self.tokens[text], np.zeros(len(match), np.float32)
            if bank and text in numbers:
                weights = bank.text(numbers[text])[1].cpu().numpy()
            raw.append(weights.astype(np.float64) @ similarity)
            columns = (
                spelled := tokenizer.spell(text, own),
                match.tolist(),
                self._rescale(similarity, measure).tolist(),
                weights.tolist(),
                [not own.start <= place < own.stop for place in range(len(own.ids))],
            )
            sides.append([TokenMatch(*fields) for fields in zip(*columns, strict=True)])
            ends.append(_unscored(text, spelled, own))
            places = np.flatnonzero(own.ids == tokenizer.vocabulary.unknown).tolist()
            unknown.append(tuple(place for place in places if own.start <= place < own.stop))
        precision, recall, f1 = rescale(with_f1(np.array([raw]))[0], self.baseline).tolist()
        extras: dict[str, Any] = {"floor": floor, "unscored": (*ends,), "unknown": (*unknown,)}
        return Alignment(sides[0], sides[1], precision, recall, f1, matrix, **extras)

    def _rescale(self, values: NDArray[np.floating], measure: int) -> NDArray[np.float64]:
        baseline = None if self.baseline is None else self.baseline[measure]
        return rescale(values.astype(np.float64), baseline)


def _unrelated_similarity(definition: Definition) -> float:
    """About the similarity of unrelated tokens, on the scale of the scores."""
    if definition.baseline is not None:
        return 0.0
    return definition.unrelated_f1 or 0.3
