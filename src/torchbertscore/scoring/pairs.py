"""Scoring any number of pairs in bounded memory: tokenize, embed and match, a step at a time."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from enum import IntFlag
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import Span, upload
from torchbertscore.inputs import Examples
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.matching import Bank, Weighting, match_all, match_pairs, with_f1
from torchbertscore.text.tokenizer import Tokens

Pair = tuple[str, str]  # a prediction and one reference

_PACKS_PER_STEP = 8  # a step's texts are sorted by length together, and matched together
_SHORT_STEPS = 2  # the first steps on an accelerator have a quarter and a half of the size
_PAIRS_PER_BLOCK = 512  # tokenized at a time
_CHARACTERS_PER_BLOCK = 2**20


class Flag(IntFlag):
    """What was unusual about a text."""

    EMPTY = 1
    TRUNCATED = 2
    MOSTLY_UNKNOWN = 4
    WEIGHTLESS = 8
    WINDOWED = 16


class Weighed(NamedTuple):
    """Texts that are ready to be matched."""

    bank: Bank | None  # None if every text is empty
    numbers: dict[str, int]  # each text's number in the bank. An empty text has none
    flags: dict[str, int]


def with_content(texts: Mapping[str, Tokens]) -> dict[str, Tokens]:
    """The texts that are worth embedding."""
    return {text: tokens for text, tokens in texts.items() if not tokens.empty}


def weigh(
    embedder: Embedder, texts: Mapping[str, Tokens], spans: Mapping[str, Span], weighting: Weighting
) -> Weighed:
    """Weigh the texts that have spans, and flag all of them."""
    flags, limit = dict.fromkeys(texts, 0), embedder.tokenizer.max_length
    for text, tokens in texts.items():
        if tokens.empty:
            flags[text] |= Flag.EMPTY.value
        if tokens.truncated:
            flags[text] |= Flag.TRUNCATED.value
        if len(tokens.ids) > limit:
            flags[text] |= Flag.WINDOWED.value
        if tokens.mostly_unknown:
            flags[text] |= Flag.MOSTLY_UNKNOWN.value
    if not spans:
        return Weighed(None, {}, flags)
    contents = [texts[text] for text in spans]
    bank, weightless = Bank.of(contents, [*spans.values()], weighting, embedder.encoder.device)
    for text in compress(spans, weightless.tolist()):
        flags[text] |= Flag.WEIGHTLESS.value
    return Weighed(bank, {text: number for number, text in enumerate(spans)}, flags)


def score_examples(
    embedder: Embedder,
    examples: Examples,
    weighting: Weighting,
    weights_key: Hashable,
    progress: bool | None,
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.uint8]]:
    """Each example's raw values `[layers, 3]`, its best reference, and its flags.

    Each distinct pair is scored once. The cache holds its record as bytes, under `weights_key`.
    """
    numbers: dict[Pair, int] = {}
    places = [
        numbers.setdefault((prediction, reference), len(numbers))
        for prediction, references in zip(examples.predictions, examples.references, strict=True)
        for reference in references
    ]
    pairs = list(numbers)
    cache, flags = embedder.cache, dict[str, int]()
    keys = [(weights_key, *pair) for pair in pairs]
    stored = cache.find_scores(keys)
    is_new = np.array([record is None for record in stored], bool)
    fields = [("values", np.float64, (embedder.encoder.layers, 3)), ("flags", np.uint8)]
    found = np.empty(len(pairs), fields)
    found[~is_new] = np.frombuffer(b"".join(filter(None, stored)), found.dtype)
    if new := list(compress(pairs, is_new.tolist())):
        matched = embedder.run(partial(_match_steps, weighting, flags), new, progress)
        found["values"][is_new] = with_f1(matched)
        found["flags"][is_new] = [flags[pred] | flags[ref] for pred, ref in new]
    if cache.budget:
        records = found.view(f"V{found.itemsize}").tolist()
        # The oldest are evicted first. A pair seen twice will likely return, so it goes last.
        order = np.argsort(~is_new, kind="stable").tolist()
        cache.keep_scores({keys[row]: records[row] for row in order})
    found, counts = found[places], list(map(len, examples.references))
    starts = np.cumsum([0, *counts])[:-1]
    # The pairs by example, and within each example with the highest F1 first.
    by_f1 = np.lexsort((-found["values"][:, -1, 2], np.repeat(starts, counts)))
    values = np.maximum.reduceat(found["values"], starts)
    return values, by_f1[starts] - starts, np.bitwise_or.reduceat(found["flags"], starts)


def _match_steps(
    weighting: Weighting, flags: dict[str, int], embedder: Embedder, pairs: list[Pair]
) -> Iterator[Tensor]:
    """Each step's precision and recall, `[pairs, layers, 2]`. It never waits for the device."""
    cache, device, layers = embedder.cache, embedder.encoder.device, embedder.encoder.layers
    budget = _PACKS_PER_STEP * embedder.batch_tokens // layers
    last_use = {text: row for row, pair in enumerate(pairs) for text in pair}
    held: dict[str, Span] = {}  # for a later step
    done = 0
    for step, texts in _steps(embedder, pairs, budget):
        spans = embedder.embed(with_content(texts), held)
        bank, numbers, own_flags = weigh(embedder, texts, spans, weighting)
        flags.update(own_flags)
        sides = np.array([numbers.get(text, -1) for pair in step for text in pair]).reshape(-1, 2)
        rows = np.flatnonzero(sides.min(1) >= 0)  # a pair with an empty text scores 0
        matched = torch.zeros(len(step), layers, 2, dtype=torch.float32, device=device)
        if bank and len(rows):
            preds, refs = sides[rows].T
            matched[upload(rows, device)] = match_pairs(bank, preds, refs, embedder.batch_tokens)
        cache.keep_tokens({ref: texts[ref] for _, ref in step})
        cache.keep_spans({ref: spans[ref] for _, ref in step if ref in spans})
        done += len(step)
        held = {text: span for text, span in held.items() if last_use[text] >= done}
        room = budget - sum(span.length for span in held.values())
        for text in reversed(spans):  # the latest are the likeliest to come next
            if room > 0 and last_use[text] >= done and not (text in held or text in cache.spans):
                held[text] = Span(spans[text].rows.clone(), 0, spans[text].length)
                room -= spans[text].length
        del bank, spans  # before the next step needs their memory
        yield matched


def _steps(
    embedder: Embedder, pairs: list[Pair], budget: int
) -> Iterator[tuple[list[Pair], dict[str, Tokens]]]:
    """Runs of pairs with about `budget` tokens, and their distinct texts.

    They are tokenized a block at a time, while an accelerator works on the last step.
    """
    # The device idles until the first step is planned.
    halvings = _SHORT_STEPS if embedder.encoder.plan.is_accelerated else 0
    step: list[Pair] = []
    texts: dict[str, Tokens] = {}
    tokens: dict[str, Tokens] = {}
    size = 0
    for block in blocks_of(pairs, _CHARACTERS_PER_BLOCK):
        tokens = embedder.tokenize(chain.from_iterable(block), tokens)
        for pair in block:
            step.append(pair)
            for text in pair:
                if text not in texts:
                    texts[text] = tokens[text]
                    size += len(tokens[text].ids)
            if size >= budget >> halvings:
                yield step, texts
                step, texts, size, halvings = [], {}, 0, max(0, halvings - 1)
    if step:
        yield step, texts


def blocks_of(pairs: Sequence[Pair], characters: int) -> Iterator[list[Pair]]:
    """Runs of pairs that end once they reach a number of characters, or of pairs."""
    block: list[Pair] = []
    size = 0
    for pair in pairs:
        if len(block) == _PAIRS_PER_BLOCK or size >= characters:
            yield block
            block, size = [], 0
        block.append(pair)
        size += len(pair[0]) + len(pair[1])
    if block:
        yield block


def score_all(
    embedder: Embedder, preds: list[str], refs: list[str], weighting: Weighting
) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """Raw scores of every prediction against every reference, and each distinct text's flags."""
    flags: dict[str, int] = {}

    def match(embedder: Embedder, preds: list[str]) -> Iterator[NDArray[np.float64]]:
        texts = embedder.tokenize([*preds, *refs], {})
        spans = embedder.embed(with_content(texts), {})
        bank, numbers, own_flags = weigh(embedder, texts, spans, weighting)
        flags.update(own_flags)
        embedder.cache.keep_spans({ref: spans[ref] for ref in refs if ref in spans})
        del spans  # the bank has its own copy
        sides = [np.array([numbers.get(text, -1) for text in side], int) for side in (preds, refs)]
        real = [side >= 0 for side in sides]
        values = np.zeros((len(preds), len(refs), 3))
        if bank and real[0].any() and real[1].any():
            (ours, our_places), (theirs, their_places) = (
                np.unique(side[side >= 0], return_inverse=True) for side in sides
            )
            matched = match_all(bank, ours, theirs, embedder.batch_tokens).cpu().numpy()
            values[np.ix_(*real)] = with_f1(matched[:, :, -1])[np.ix_(our_places, their_places)]
        yield values

    values = embedder.run(match, preds).reshape(len(preds), len(refs), 3)
    return values, np.array(list(flags.values()), np.uint8)
