"""Every prediction against every reference, with each text embedded once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchbertscore.engine import Engine
from torchbertscore.matching import Bank, match_all, with_f1
from torchbertscore.stream import Flag, flags_of
from torchbertscore.weighting import Weighting, normalized_weights


def score_all(
    engine: Engine, preds: Sequence[str], refs: Sequence[str], weighting: Weighting
) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """Raw scores `[preds, refs, 3]`, and the flags of each distinct text."""
    tokens = engine.tokenize([*preds, *refs], {})
    flags = np.array([flags_of(text) for text in tokens.values()], dtype=np.uint8)
    texts = {text: found for text, found in tokens.items() if not found.empty}
    numbers = {text: number for number, text in enumerate(texts)}
    rows, columns = (np.array([numbers.get(t, -1) for t in side], int) for side in (preds, refs))
    values = np.zeros((len(preds), len(refs), 3))
    if not ((rows >= 0).any() and (columns >= 0).any()):
        return values, flags
    weights, weightless = normalized_weights(list(texts.values()), weighting)
    flags[np.flatnonzero(flags & Flag.EMPTY == 0)[weightless]] |= Flag.WEIGHTLESS.value
    (distinct_rows, row_places), (distinct_columns, column_places) = (
        np.unique(side[side >= 0], return_inverse=True) for side in (rows, columns)
    )

    def work() -> NDArray[np.float32]:
        spans = dict(zip(texts, engine.embed(texts, {}), strict=True))
        engine.cache.keep_spans({ref: spans[ref] for ref in refs if ref in spans}, 1.0)
        bank = Bank.of(list(spans.values()), weights, engine.encoder.device)
        del spans
        return match_all(bank, distinct_rows, distinct_columns, engine.batch_tokens).cpu().numpy()

    with engine.running():
        matched = with_f1(engine.patiently(work)[:, :, -1])
    values[np.ix_(rows >= 0, columns >= 0)] = matched[np.ix_(row_places, column_places)]
    return values, flags
