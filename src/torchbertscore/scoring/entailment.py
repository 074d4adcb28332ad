"""The check by a natural-language-inference (NLI) model, and `checked_f1`.

After Chen and Eger's MENLI (TACL 2023), which mixes a similarity score with entailment.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchbertscore.scoring.embedder import Flag
from torchbertscore.scoring.nli import NliModel
from torchbertscore.scoring.stream import Pair

FORMULA_VERSION = 1


def checked_f1(
    rescaled_f1: NDArray[np.float64],
    entailment: NDArray[np.float64],
    contradiction: NDArray[np.float64],
) -> NDArray[np.float64]:
    """From 0 to 1. A change here needs a new `FORMULA_VERSION`.

    A contradiction pulls a high F1 down towards one half, so that a false text on the right topic
    still beats an unrelated one. Entailment then lifts a true paraphrase with few shared words.
    """
    z = rescaled_f1.clip(0, 1)
    lowered: NDArray[np.float64] = z - contradiction * np.maximum(z - 0.5, 0)
    return 0.85 * lowered + 0.15 * entailment


def check_pairs(
    nli: NliModel, pairs: Sequence[Pair], progress: bool | None
) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """`[pairs, 2]` probabilities, of entailment and of contradiction, and each pair's flags.

    The model reads each pair twice, with either text as the premise. Entailment is the mean of the
    two readings. Contradiction is the smaller, since a text that only omits something is often
    read as a contradiction in one order, and a false text in both.
    """
    found, was_cut = nli.read([order for pair in pairs for order in (pair[::-1], pair)], progress)
    both = found.reshape(-1, 2, 2)  # [pairs, order, label]
    flags = (Flag.PAIR_CUT.value * was_cut[::2]).astype(np.uint8)
    return np.stack([both[:, :, 0].mean(1), both[:, :, 1].min(1)], 1), flags
