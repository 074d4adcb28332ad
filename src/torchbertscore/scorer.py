"""The scorer: settings in, scores out. The metric, the drop-ins and the commands all call it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchbertscore.aligning import Aligner
from torchbertscore.alignment import Alignment
from torchbertscore.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.distributed import Ranks
from torchbertscore.encoder.building import Output
from torchbertscore.inputs import Examples, check_examples, check_texts
from torchbertscore.notices import Once
from torchbertscore.pairwise import score_all
from torchbertscore.pipeline import Pipeline, RawScores, finite, refuse_long_texts, warn_of
from torchbertscore.scores import PairwiseScores, Scores, host_tensor
from torchbertscore.settings import Settings, check_settings
from torchbertscore.signature import differences
from torchbertscore.stream import Flag, Pair
from torchbertscore.weighting import Frequencies, Weighting, weighting_for


class Scorer:
    """Scores text with one encoder, and keeps no examples.

    Construction finds the model and checks the settings. The weights load on first use, and all
    scorers of a process that name the same encoder share them. References are cached between
    calls, within `cache_bytes`.

    >>> scorer = Scorer("distilbert-base-uncased")
    >>> scorer.score(["general kenobi"], ["the sun is shining"]).f1
    tensor([0.5732])

    Args:
        model: A hub name or a folder. Default: the model for `lang`.
        **settings: See `Settings`.
    """

    _output: Output = "last"

    def __init__(self, model: Any = None, **settings: Any) -> None:
        checked = check_settings({"model": model, **settings})
        self._definition = Definition.resolve(checked, self._output)
        self._home: torch.device | None = None  # where a metric that owns this scorer lives
        self._pipelines: dict[torch.device, Pipeline] = {}
        self._once = Once()

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._definition.settings

    @property
    def device(self) -> torch.device:
        """Where the encoder runs."""
        device = torch.device(self.settings.device or self._home or best_device())
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def signature(self) -> str:
        """Names everything that can change a score. Report it with your figures."""
        return self._definition.signature(self.device)

    def score(self, preds: Any, target: Any, *, ids: Any = None, groups: Any = None) -> Scores:
        """Score each prediction against its reference, or the best of its references.

        Args:
            preds: A string, or a sequence of strings.
            target: For each prediction, a string or a list of strings.
            ids: An int or a string for each example. A repeated id counts once, and the results
                come in id order.
            groups: A label for each example, or one string for all, for `Scores.by_group`.
        """
        return self._score(check_examples(preds, target, ids, groups).by_id(), Ranks())

    def pairwise(self, preds: Any, target: Any) -> PairwiseScores:
        """Score every prediction against every reference, embedding each text once.

        All the texts' embeddings are in memory together. With `idf=True`, the weights come from
        `target`.
        """
        preds, target = check_texts(preds, "preds"), check_texts(target, "target")
        pipeline, tokenizer = self._pipeline, self._definition.tokenizer
        for name, texts in (("preds", preds), ("target", target)):
            refuse_long_texts(
                pipeline.engine, ((name, row, text) for row, text in enumerate(texts))
            )
        weighting = self._weighting(target)
        values, flags = score_all(pipeline.engine, preds, target, weighting)
        if np.isnan(values).any():  # an overflow
            values = finite(score_all(pipeline.exact_engine(), preds, target, weighting)[0])
        warn_of(flags, tokenizer.max_length, self._once, "distinct texts")
        values = rescale(values, self._definition.baseline)
        return PairwiseScores(*(host_tensor(values[..., measure]) for measure in range(3)))

    def align(self, pred: str, ref: str) -> Alignment:
        """Each token's best match, similarity and weight, which add up to the pair's score."""
        for name, text in (("pred", pred), ("ref", ref)):
            if not isinstance(text, str):
                raise TypeError(f"{name} is of type {type(text).__name__}; expected one string")
            check_texts(text, name)
        tokens = self._pipeline.engine.tokenize([pred, ref], {})
        flags = np.array([Flag.TRUNCATED * any(t.truncated for t in tokens.values())], np.uint8)
        warn_of(flags, self._definition.tokenizer.max_length, self._once)
        return self._align([(pred, ref)], self._weighting([ref]))[0]

    def explain(self, scores: Scores) -> list[Alignment]:
        """Align each example with its best reference, as in `scorer.explain(scores.worst(5))`.

        With `idf=True` the weights are those of the whole run that the scores came from. Scores
        loaded from a file are weighted by the references that they hold.
        """
        if unlike := differences(scores.signature, self.signature):
            raise ValueError(f"the scores come from other settings: {'; '.join(unlike)}")
        best = zip(scores.references, scores.best_reference.tolist(), strict=True)
        pairs = list(zip(scores.predictions, (texts[k] for texts, k in best), strict=True))
        if scores._frequencies is not None:
            frequencies = Frequencies(*scores._frequencies)
            return self._align(pairs, weighting_for(self._definition.tokenizer, frequencies))
        return self._align(pairs, self._weighting([t for ts in scores.references for t in ts]))

    @property
    def _pipeline(self) -> Pipeline:
        device = self.device
        if device not in self._pipelines:
            self._pipelines[device] = self._definition.pipeline(device)
        return self._pipelines[device]

    def _raw(self, examples: Examples, ranks: Ranks, cache_share: float = 1.0) -> RawScores:
        raw = self._pipeline.run(examples, ranks, cache_share)
        warn_of(raw.flags, self._definition.tokenizer.max_length, self._once)
        return raw

    def _score(self, examples: Examples, ranks: Ranks, cache_share: float = 1.0) -> Scores:
        raw = self._raw(examples, ranks, cache_share)
        precision, recall, f1 = rescale(raw.values, self._definition.baseline)[:, -1].T
        return Scores(
            precision=host_tensor(precision),
            recall=host_tensor(recall),
            f1=host_tensor(f1),
            predictions=list(examples.predictions),
            references=[list(texts) for texts in examples.references],
            ids=examples.ids,
            groups=examples.groups,
            best_reference=host_tensor(raw.best_reference, torch.int64),
            is_empty=host_tensor(raw.flags & Flag.EMPTY, torch.bool),
            is_truncated=host_tensor(raw.flags & Flag.TRUNCATED, torch.bool),
            signature=self.signature,
            _frequencies=raw.frequencies and (raw.frequencies.documents, raw.frequencies.counts),
        )

    def _weighting(self, references: Sequence[str]) -> Weighting:
        pipeline = self._pipeline
        return pipeline.weighting or weighting_for(
            self._definition.tokenizer, pipeline.count(references, Ranks())
        )

    def _align(self, pairs: Sequence[Pair], weighting: Weighting) -> list[Alignment]:
        definition = self._definition
        baseline = None if definition.baseline is None else definition.baseline[-1]
        floor = definition.colour_floor()
        return Aligner(self._pipeline, definition.tokenizer, weighting, baseline, floor).align(
            pairs
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipelines": {}}  # no encoder and no cache in a pickle

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scorer":
        # Copies share the cache: `MetricTracker` makes one every epoch, and keeps them all.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"Scorer({self.settings.model!r}, num_layers={self.settings.num_layers})"


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


_last_scorer: list[Scorer] = []


def keep_loaded(scorer: Scorer) -> None:
    """Keep this scorer's encoder in memory until another takes its place."""
    _last_scorer[:] = [scorer]


def bert_score(preds: Any, target: Any, model: Any = None, **settings: Any) -> Scores:
    """Score once: `Scorer(model, **settings).score(preds, target)`.

    The last encoder stays loaded for the next call. References are not cached.
    """
    examples = check_examples(preds, target)
    scorer = Scorer(model, **({"cache_bytes": 0} | settings))
    scores = scorer._score(examples, Ranks())
    keep_loaded(scorer)
    return scores
