"""The scorer: settings in, scores out. The metric, the drop-ins and the commands all call it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import torch

from torchbertscore.catalog.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.distributed import Ranks
from torchbertscore.encoder.device import choose_device
from torchbertscore.encoder.encoder import Embeds
from torchbertscore.encoder.source import Source, open_source
from torchbertscore.inputs import (
    Examples,
    Labels,
    References,
    Texts,
    check_examples,
    check_text,
    check_texts,
)
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import pickled, public, unpickled
from torchbertscore.matching.weights import Frequencies, Weighting, weighting_for
from torchbertscore.notices import collected_warnings
from torchbertscore.results.alignment import Alignment
from torchbertscore.results.scores import PairwiseScores, Scores, host_tensor
from torchbertscore.results.signature import differences
from torchbertscore.scoring.assembly import build_pipeline, resolve
from torchbertscore.scoring.entailment import FORMULA_VERSION
from torchbertscore.scoring.explain import explain_pairs
from torchbertscore.scoring.finishing import language_warning, scores_of
from torchbertscore.scoring.pairwise import score_all
from torchbertscore.scoring.pipeline import LayerScores, Pipeline
from torchbertscore.scoring.support import FORMULA_VERSION as SUPPORT_VERSION
from torchbertscore.settings import (
    EncoderDtype,
    Idf,
    LongText,
    Model,
    Settings,
    settings_among,
    takes_settings,
)
from torchbertscore.text.chat import Chat
from torchbertscore.text.tokenizer import Tokenizes

F = TypeVar("F", bound=Callable[..., Any])
Device = str | int | torch.device


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of a function. torch's own decorator would hide its types."""
    return cast(F, torch.compiler.disable(function))


@public
class Scorer:
    """Scores text with one encoder, and keeps no examples.

    Construction finds the model and checks the settings. The weights load on first use, and all
    scorers of a process that name the same encoder share them. References are cached between
    calls, within `cache_bytes`. `Settings` describes the arguments.

    >>> scorer = Scorer("distilbert-base-uncased")
    >>> scorer.score(["general kenobi"], ["the sun is shining"]).f1
    tensor([0.5732])
    """

    @takes_settings
    def __init__(
        self,
        model: Model = None,
        *,
        lang: str | None = None,
        num_layers: int | None = None,
        known_as: str | None = None,
        revision: str | None = None,
        idf: Idf = False,
        rescale_with_baseline: bool = False,
        baseline_path: PathLike | None = None,
        long_text: LongText = "truncate",
        max_length: int | None = None,
        device: Device | None = None,
        encoder_dtype: EncoderDtype = "auto",
        batch_tokens: int | None = None,
        cache_bytes: int | None = 2**30,
        offload: bool | None = False,
        progress: bool | None = None,
        trust_remote_code: bool = False,
        prefix_space: bool | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        entailment: bool | PathLike = False,
        support: bool | PathLike = False,
    ) -> None:
        self._set_up(*resolve(settings_among(locals())))

    @classmethod
    def from_parts(
        cls,
        definition: Definition,
        source: Source | None = None,
        *,
        tokenizer: Tokenizes | None = None,
        encoder: Embeds | None = None,
    ) -> "Scorer":
        """Internal. A given tokenizer or encoder takes the place of the model's own."""
        scorer = cls.__new__(cls)
        scorer._set_up(definition, source, tokenizer, encoder)  # noqa: SLF001 (a constructor)
        return scorer

    def _set_up(
        self,
        definition: Definition,
        source: Source | None = None,
        tokenizer: Tokenizes | None = None,
        encoder: Embeds | None = None,
    ) -> None:
        self.score_definition = definition  # internal
        self.default_device: torch.device | None = None  # internal: where an owning metric lives
        self._source, self._given_tokenizer, self._given_encoder = source, tokenizer, encoder
        self._pipelines: dict[tuple[torch.device, Source | None], Pipeline] = {}

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self.score_definition.settings

    @property
    def device(self) -> torch.device:
        """Where the encoder runs."""
        return choose_device(self.settings.device, self.default_device)[0]

    @property
    def signature(self) -> str:
        """Names everything that can change a score. Report it with your figures."""
        return self._signature(self.active_pipeline.embedder.plan.dtype)

    def _signature(self, dtype: str) -> str:
        source, check = self.model_source, {}
        if checker := self.active_pipeline.checker:
            formula = f"{FORMULA_VERSION},{self.score_definition.unrelated_f1 or 0:.8g}"
            check = {"nli": checker.identity, "formula": formula}
        if found := self.active_pipeline.support:
            check["support"] = f"{found.nli.identity},{SUPPORT_VERSION}"
        return self.score_definition.signature(source, dtype, check)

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

        Args:
            preds: A string, or a sequence of strings.
            target: For each prediction, a string or a list of strings.
            ids: An int or a string for each example. A repeated id counts once, and the results
                come in id order.
            groups: A label for each example, or one string for all, for `Scores.by_group`.
            sources: Each example's input or prompt. It is shown and saved, and scored only
                for `support`.
        """
        examples = check_examples(preds, target, ids, groups, sources=sources)
        return self.score_examples(examples, Ranks())

    @uncompiled
    def pairwise(self, preds: Texts, target: Texts) -> PairwiseScores:
        """Score every prediction against every reference, embedding each text once.

        All the texts' embeddings are in memory together. With `idf=True`, the weights come from
        `target`.
        """
        sides = {"preds": check_texts(preds, "preds"), "target": check_texts(target, "target")}
        pipeline = self.active_pipeline
        pipeline.refuse_long_texts((k, *item) for k in sides for item in enumerate(sides[k]))
        weighting = pipeline.weighting_among(sides["target"])
        values, flags = score_all(pipeline.embedder, sides["preds"], sides["target"], weighting)
        pipeline.warn_of(flags, "distinct texts")
        values = rescale(values, self.score_definition.baseline)
        return PairwiseScores(*(host_tensor(values[..., measure]) for measure in range(3)))

    @uncompiled
    def align(self, pred: str | Chat, ref: str | Chat) -> Alignment:
        """Each token's best match, similarity and weight, which add up to the pair's score."""
        pred = check_text(pred, "pred", expected="one string or chat")
        ref = check_text(ref, "ref", expected="one string or chat")
        pipeline = self.active_pipeline
        (alignment,), flags = explain_pairs(
            pipeline.embedder, self.score_definition, [(pred, ref)], pipeline.weighting_among([ref])
        )
        with collected_warnings() as warned:
            pipeline.warn_of(flags)
        return replace(alignment, warnings=tuple(warned))

    @uncompiled
    def explain(self, scores: Scores) -> list[Alignment]:
        """Align each example with its best reference, as in `scorer.explain(scores.worst(5))`.

        With `idf=True` the weights are those of the whole run that the scores came from. Scores
        loaded from a file are weighted by the references that they hold.
        """
        if unlike := differences(scores.signature, self.signature):
            raise ValueError(f"the scores come from other settings: {'; '.join(unlike)}")
        best = zip(scores.references, scores.best_reference.tolist(), strict=True)
        pairs = list(zip(scores.predictions, (texts[k] for texts, k in best), strict=True))
        pipeline = self.active_pipeline
        if scores.frequencies is None:
            weighting = pipeline.weighting_among([t for texts in scores.references for t in texts])
        else:
            weighting = weighting_for(pipeline.embedder.tokenizer, Frequencies(*scores.frequencies))
        return explain_pairs(pipeline.embedder, self.score_definition, pairs, weighting)[0]

    def score_layers(
        self, examples: Examples, ranks: Ranks, weighting: Weighting | None = None
    ) -> LayerScores:
        """Internal. Precision, recall and F1 alone, at each scored layer."""
        pipeline = self.active_pipeline
        weighting = weighting or pipeline.weighting
        pipeline = replace(pipeline, weighting=weighting, checker=None, support=None)
        raw = pipeline.score_across(examples, ranks)
        return raw._replace(values=rescale(raw.values, self.score_definition.baseline))

    def score_examples(self, examples: Examples, ranks: Ranks) -> Scores:
        """Internal. Score checked examples together with other ranks. An id counts once."""
        notes = {"ids": message} if (message := examples.repeated_ids_warning()) else {}
        examples = examples.by_id()
        notes |= examples.leftover_warnings() | language_warning(examples, self.score_definition)
        with collected_warnings() as warned:
            found = self.active_pipeline.score_across(examples, ranks)
            for topic, message in notes.items():
                self.active_pipeline.once.warn(topic, message)
        embedder, signature = self.active_pipeline.embedder, self._signature(found.dtype)
        scores = scores_of(examples, found, self.score_definition, embedder, signature)
        return replace(scores, warnings=tuple(warned))

    def load(self) -> None:
        """Internal. Load and check the encoder and the NLI model now. No other rank takes part."""
        for embedder in self.active_pipeline.embedders:
            embedder.load()

    @contextmanager
    def keep_weights(self) -> Iterator[None]:
        """Internal. Offloaded weights are uploaded at most once in the block, and then freed."""
        with ExitStack() as stack:
            for embedder in self.active_pipeline.embedders:
                stack.enter_context(embedder.keep_weights())
            yield

    @property
    def model_source(self) -> Source:
        """Internal. The model's files as they are now, or as they were when the weights loaded."""
        if self._source is None:  # a pickle finds this machine's copy of the model
            self._source = open_source(self.settings)
        elif not self._is_loaded() and self._source.has_changed():
            self.score_definition, self._source = resolve(
                self.settings, self.score_definition.output
            )
        return self._source

    def _is_loaded(self) -> bool:
        pipelines = list(self._pipelines.items())
        return any(source == self._source and p.embedder.is_loaded for (_, source), p in pipelines)

    @property
    def active_pipeline(self) -> Pipeline:
        """Internal. The pipeline on the current device. Making one loads no weights."""
        is_given = self._given_tokenizer and self._given_encoder
        device = choose_device(self.settings.device, self.default_device)
        key = device[0], None if is_given else self.model_source
        if key not in self._pipelines:
            given = self._given_tokenizer, self._given_encoder
            built = build_pipeline(self.score_definition, key[1], device, *given)
            self._pipelines.setdefault(key, built)  # another thread may have been quicker
        return self._pipelines[key]

    def __getstate__(self) -> dict[str, Any]:
        return pickled(self.score_definition.to_plain() | {"subclass": _without_ours(vars(self))})

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = unpickled(state)
        vars(self).update(values.pop("subclass") if values else _without_ours(state))
        self._set_up(Definition.from_plain(values) if values else state["_definition"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scorer":
        # Copies share the cache: `MetricTracker` makes one every epoch, and keeps them all.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.repr_arguments(Settings()))})"

    def repr_arguments(self, defaults: Settings) -> list[str]:
        """Internal. For `repr`: the model, the layer, and what else differs from the defaults."""
        if self._source is not None:
            defaults = replace(defaults, max_length=self._source.max_length)
        names = (setting.name for setting in fields(Settings)[1:] if setting.repr)
        values = ((name, getattr(self.settings, name)) for name in names)
        changed = (f"{k}={value!r}" for k, value in values if value != getattr(defaults, k))
        return [repr(self.settings.model), *changed]


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a user's subclass has added."""
    ours = ("score_definition", "default_device", "_source", "_given_tokenizer", "_given_encoder")
    of_first_release = ("_definition", "_home", "_once")
    return {
        k: v for k, v in attributes.items() if k not in (*ours, "_pipelines", *of_first_release)
    }


_last_scorer: list[Scorer] = []


def keep_loaded(scorer: Scorer) -> None:
    """Keep this scorer's encoder in memory until another takes its place."""
    _last_scorer[:] = [scorer]


@uncompiled
@takes_settings
def bert_score(
    preds: Texts,
    target: References,
    model: Model = None,
    *,
    sources: Texts | None = None,
    lang: str | None = None,
    num_layers: int | None = None,
    known_as: str | None = None,
    revision: str | None = None,
    idf: Idf = False,
    rescale_with_baseline: bool = False,
    baseline_path: PathLike | None = None,
    long_text: LongText = "truncate",
    max_length: int | None = None,
    device: Device | None = None,
    encoder_dtype: EncoderDtype = "auto",
    batch_tokens: int | None = None,
    cache_bytes: int | None = 0,
    offload: bool | None = False,
    progress: bool | None = None,
    trust_remote_code: bool = False,
    prefix_space: bool | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    entailment: bool | PathLike = False,
    support: bool | PathLike = False,
) -> Scores:
    """Score once, as `Scorer(model, ...).score(preds, target, sources=sources)` does.

    The last encoder stays loaded for the next call. `Settings` describes the keywords.
    """
    settings, examples = settings_among(locals()), check_examples(preds, target, sources=sources)
    scorer = Scorer(settings)
    scores = scorer.score_examples(examples, Ranks())
    keep_loaded(scorer)
    return scores
