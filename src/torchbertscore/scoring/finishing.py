"""From the pipeline's raw arrays to the `Scores` that users get."""

from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from torchbertscore.catalog.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.inputs import Examples
from torchbertscore.results.scores import Scores, host_tensor
from torchbertscore.scoring.embedder import Embedder, Flag
from torchbertscore.scoring.entailment import checked_f1
from torchbertscore.scoring.explain import scored_lengths
from torchbertscore.scoring.pipeline import LayerScores


def scores_of(
    examples: Examples, raw: LayerScores, definition: Definition, embedder: Embedder, signature: str
) -> Scores:
    def has(flag: Flag) -> Tensor:
        return host_tensor(raw.flags & flag, torch.bool)

    precision, recall, f1 = rescale(raw.values, definition.baseline)[:, -1].T
    cut = examples.select(np.flatnonzero(raw.flags & Flag.TRUNCATED).tolist())
    scores = Scores(
        precision=host_tensor(precision),
        recall=host_tensor(recall),
        f1=host_tensor(f1),
        predictions=list(examples.predictions),
        references=[list(texts) for texts in examples.references],
        ids=examples.ids,
        groups=examples.groups,
        best_reference=host_tensor(raw.best_reference, torch.int64),
        is_empty=has(Flag.EMPTY),
        is_truncated=has(Flag.TRUNCATED),
        signature=signature,
        sources=examples.sources,
        is_unknown=has(Flag.MOSTLY_UNKNOWN),
        scored_lengths=scored_lengths(embedder, chain(cut.predictions, *cut.references)) or None,
        frequencies=raw.frequencies and (raw.frequencies.documents, raw.frequencies.counts),
    )
    if not definition.settings.entailment:
        return scores
    entailment, contradiction = raw.checks.T
    rescaled = rescale(raw.values[:, -1, 2], np.array(definition.unrelated_f1 or 0.0))
    return replace(
        scores,
        checked_f1=host_tensor(checked_f1(rescaled, entailment, contradiction)),
        entailment=host_tensor(entailment),
        contradiction=host_tensor(contradiction),
        is_pair_cut=has(Flag.PAIR_CUT),
    )
