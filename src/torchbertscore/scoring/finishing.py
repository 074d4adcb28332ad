"""From the pipeline's raw arrays to the `Scores` that users get."""

import re
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from torchbertscore.catalog import models
from torchbertscore.catalog.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.inputs import Examples
from torchbertscore.results.scores import Scores
from torchbertscore.results.tensors import host_tensor
from torchbertscore.scoring.embedder import Embedder, Flag
from torchbertscore.scoring.entailment import checked_f1
from torchbertscore.scoring.explain import scored_lengths
from torchbertscore.scoring.pipeline import LayerScores
from torchbertscore.text.language import language_instead_of

_SAMPLE = 16  # references, at most
_ENGLISH = re.compile(r"\b(?:the|and|with|that|this)\b", re.IGNORECASE)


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
    if raw.claims is not None:
        means = [sum(c["support"] for c in claims) / max(1, len(claims)) for claims in raw.claims]
        scores = replace(scores, support=host_tensor(means), claims=raw.claims)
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


def language_warning(examples: Examples, definition: Definition) -> dict[str, str]:
    """What to say, by topic, if a sample of references is in a language that the model lacks."""
    knows = models.only_language_of(definition.name) if definition.is_known else None
    sample = [texts[0] for texts in examples.references[:: len(examples) // _SAMPLE + 1]]
    # Plainly English text need not wait for the model that tells languages.
    is_english = knows == "en" and 2 * sum(bool(_ENGLISH.search(t)) for t in sample) >= len(sample)
    if knows is None or is_english or not (found := language_instead_of(knows, sample)):
        return {}
    return {
        "language": f"the references seem to be in {found!r}, and {definition.name} knows only "
        f"{knows!r}, so its scores are high and mean little; pass lang={found!r} and no model"
    }
