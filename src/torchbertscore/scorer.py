"""`Scorer` and `bert_score`, which check their arguments and pass them to an `Engine`."""

import copy
from dataclasses import replace
from typing import Any, Unpack, cast

import torch

from torchbertscore.catalog.baselines import rescale
from torchbertscore.catalog.models import SAMPLE
from torchbertscore.distributed import Ranks
from torchbertscore.inputs import (
    Labels,
    Orientation,
    References,
    Texts,
    check_examples,
    check_text,
    check_texts,
)
from torchbertscore.io.formats import Pickled
from torchbertscore.notices import collected_warnings
from torchbertscore.results.alignment import Alignment
from torchbertscore.results.scores import PairwiseScores, Scores, host_tensor
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.explain import explain_pairs
from torchbertscore.scoring.keywords import (
    Model,
    SettingKeywords,
    repr_of,
    settings_among,
    takes_settings,
    uncompiled,
)
from torchbertscore.scoring.pairs import score_all
from torchbertscore.settings import Settings
from torchbertscore.text.chat import Chat


class Scorer(Pickled):
    """Scores text with one encoder, and keeps no examples.

    Construction finds the model and checks the settings. The weights load on first use, and all
    scorers of a process that name the same encoder share them. References are cached between
    calls, within `cache_bytes`. `Settings` describes the arguments.

    >>> scorer = Scorer("distilbert-base-uncased")
    >>> scorer.score(["general kenobi"], ["the sun is shining"]).f1
    tensor([0.5732])
    """

    _orientation = Orientation()  # calls of `bert_score` share this one

    @takes_settings(offload=False)
    def __init__(self, model: Model = None, **settings: Unpack[SettingKeywords]) -> None:
        self._engine = Engine(settings_among(model, settings))
        self._orientation = Orientation()

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._engine.settings

    @property
    def device(self) -> torch.device:
        """Where the encoder runs."""
        return self._engine.device

    @property
    def signature(self) -> str:
        """Names everything that can change a score. Report it with your figures."""
        return self._engine.signature()

    @uncompiled
    def score(
        self,
        preds: Texts,
        target: References,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        sources: Texts | None = None,
    ) -> Scores:
        """Score each prediction against its reference, or the best of its references.

        The results keep the order of `preds`, and if that is a pandas Series, its index.

        Args:
            preds: A string, or a sequence of strings.
            target: For each prediction, a string or a list of strings.
            ids: An int or a string for each example. A repeated id counts once. `compare` pairs
                examples by id.
            groups: A label for each example, or one string for all, for `Scores.by_group`.
            sources: Each example's input or prompt. It is shown and saved, and scored only
                for `support`.
        """
        examples = check_examples(preds, target, ids, groups, None, sources, self._orientation)
        self._engine.check_examples(examples, afresh=len(examples) >= SAMPLE)
        scores = self._engine.score(examples, Ranks())
        if hasattr(preds, "iloc"):
            return replace(scores, index=cast(Any, preds).index.take(examples.first_of_each_id()))
        return scores

    @uncompiled
    def pairwise(self, preds: Texts, target: Texts) -> PairwiseScores:
        """Score every prediction against every reference, embedding each text once.

        All the texts' embeddings are in memory together. With `idf=True`, the weights come from
        `target`.
        """
        engine, preds, refs = (
            self._engine,
            check_texts(preds, "preds"),
            check_texts(target, "target"),
        )
        engine.check_language([(ref,) for ref in refs], afresh=len(refs) >= SAMPLE)
        if self.settings.long_text == "error":
            engine.refuse_long_texts("preds", enumerate(preds))
        engine.refuse_long_texts("target", enumerate(refs))
        values, flags = score_all(engine.embedder, preds, refs, engine.weighting_among(refs))
        engine.warn_of(flags, {}, "distinct texts")
        values = rescale(values, engine.baseline)
        return PairwiseScores(*(host_tensor(values[..., measure]) for measure in range(3)))

    @uncompiled
    def align(self, pred: str | Chat, ref: str | Chat) -> Alignment:
        """Each token's best match, similarity and weight, which add up to the pair's score."""
        pred = check_text(pred, "pred", expected="one string or chat")
        ref = check_text(ref, "ref", expected="one string or chat")
        engine = self._engine
        engine.check_language([(ref,)])
        (alignment,), flags = explain_pairs(engine, [(pred, ref)], engine.weighting_among([ref]))
        with collected_warnings() as warned:
            engine.warn_of(flags, {})
        return replace(alignment, warnings=tuple(warned))

    @uncompiled
    def explain(self, scores: Scores) -> list[Alignment]:
        """Align each example with its best reference, as in `scorer.explain(scores.worst(5))`.

        With `idf=True` the weights are those of the whole run that the scores came from. Scores
        loaded from a file are weighted by the references that they hold.
        """
        return self._engine.explain(scores)

    def _pickled_values(self) -> dict[str, Any]:
        subclass = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_engine", "_orientation")
        }
        return self._engine.to_plain() | {"subclass": subclass}

    def _restore_values(self, values: dict[str, Any]) -> None:
        vars(self).update(values["subclass"], _engine=Engine.from_plain(values))

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        ours = ("_definition", "_home", "_once", "_source", "_pipelines")
        gone = (*ours, "_given_tokenizer", "_given_encoder")
        engine: Engine = state["_definition"]
        return engine.to_plain() | {"subclass": {k: v for k, v in state.items() if k not in gone}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scorer":
        # Copies share the cache: `MetricTracker` makes one every epoch, and keeps them all.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _engine=copy.copy(self._engine))
        return twin

    def __repr__(self) -> str:
        return repr_of(self, Scorer, self._engine.shown_settings())


def scorer_of(engine: Engine) -> Scorer:
    """The public face of an engine that a metric holds."""
    scorer = object.__new__(Scorer)
    vars(scorer)["_engine"] = engine
    return scorer


@uncompiled
@takes_settings(cache_bytes=0, offload=True)
def bert_score(
    preds: Texts,
    target: References,
    model: Model = None,
    *,
    sources: Texts | None = None,
    **settings: Unpack[SettingKeywords],
) -> Scores:
    """Score once, as `Scorer(model, ...).score(preds, target, sources=sources)` does.

    The last encoder stays loaded for the next call. `Settings` describes the keywords.
    """
    engine = Engine(settings_among(model, settings))
    scores = scorer_of(engine).score(preds, target, sources=sources)
    engine.keep_loaded()
    return scores
