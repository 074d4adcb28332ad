"""Every prediction against every reference, with each text embedded once."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from torchbertscore.matching.greedy import match_all, with_f1
from torchbertscore.matching.weights import Weighting
from torchbertscore.scoring.embedder import Embedder, Rows


def score_all(
    embedder: Embedder, preds: Sequence[str], refs: Sequence[str], weighting: Weighting
) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """Raw scores `[preds, refs, 3]`, and the flags of each distinct text."""
    flags: dict[str, int] = {}

    def match(embedder: Embedder, rows: Rows) -> NDArray[np.float64]:
        texts = [preds[row] for row in rows]
        found = embedder.embed(embedder.tokenize([*texts, *refs], {}), weighting, {})
        flags.update(found.flags)
        embedder.cache.keep_spans({ref: found.spans[ref] for ref in refs if ref in found.spans})
        found.spans.clear()  # the bank has its own copy
        sides = [np.array([found.numbers.get(t, -1) for t in side], int) for side in (texts, refs)]
        real = [side >= 0 for side in sides]
        values = np.zeros((len(texts), len(refs), 3))
        if found.bank and real[0].any() and real[1].any():
            (ours, our_places), (theirs, their_places) = (
                np.unique(side[side >= 0], return_inverse=True) for side in sides
            )
            matched = match_all(found.bank, ours, theirs, embedder.batch_tokens).cpu().numpy()
            values[np.ix_(*real)] = with_f1(matched[:, :, -1])[np.ix_(our_places, their_places)]
        return values

    values = embedder.retry_on_overflow(
        len(preds), lambda embedder, rows: embedder.retry_on_oom(partial(match, embedder, rows))
    )
    return values, np.array(list(flags.values()), np.uint8)
