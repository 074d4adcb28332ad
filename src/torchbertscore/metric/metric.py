"""The metric."""

import copy
from collections.abc import Callable, ItemsView, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from torchbertscore.definition import Definition
from torchbertscore.encoder.device import warn_of_idle_gpu
from torchbertscore.entry_points import (
    Device,
    Idf,
    Model,
    repr_of,
    settings_from,
    takes_settings,
    uncompiled,
)
from torchbertscore.inputs import Labels, References, Texts, check_decoder, check_examples
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import public
from torchbertscore.metric.base import TextMetric
from torchbertscore.metric.gathering import check_signatures
from torchbertscore.metric.loops import TRAINING, Loop, Place, is_evaluation, untracked_trainer
from torchbertscore.metric.state import Batch
from torchbertscore.metric.views import MeasureView
from torchbertscore.notices import warn
from torchbertscore.results.scores import CHECK_MEANS, Scores, means_of
from torchbertscore.scorer import Scorer, engine_of, scorer_of
from torchbertscore.scoring.engine import Engine
from torchbertscore.settings import (
    MEASURES,
    EncoderDtype,
    LongText,
    Measure,
    Settings,
    check_measure,
)

_PREFIX = "bertscore_"
# `forward` may see every training batch, and must leave room for the validation set.
_FORWARD_CACHE_SHARE = 0.5
_UNTRACKED = (
    "this BERTScore cannot follow its Trainer, so it mixes dataloaders and keeps a sampler's "
    "padding. Make it an attribute of the module, or give the Trainer a BERTScoreCallback"
)
_PARTIAL = (
    "this validation was resumed, and Lightning runs only as many batches as were left, starting "
    "at the first. So its score is of a part of the data, and a checkpoint callback may misjudge "
    "it. For the whole score, call trainer.validate(), or resume from an epoch's end"
)

if TYPE_CHECKING:
    # `self.log_dict` is declared to take a Mapping, of which it calls only `items`.
    class _Loggable(Mapping[str, Metric]):
        def __len__(self) -> int: ...

else:
    _Loggable = object


@public
class BERTScore(TextMetric, _Loggable):  # type: ignore[misc]
    """BERTScore over all the examples of all ranks, as a `torchmetrics.Metric`.

    `update` stores text, and `compute` runs the encoder. The encoder is no submodule: it stays
    out of checkpoints, `parameters()`, pickles and the trainer's precision. `Settings` describes
    the arguments from `model` to `support`, and those from `compute_on_cpu` on are
    `torchmetrics.Metric`'s.

    >>> metric = BERTScore("distilbert-base-uncased")
    >>> metric.update(["general kenobi"], ["the sun is shining"])
    >>> metric.compute()["bertscore_f1"]
    tensor(0.5732)

    Args:
        prefix: Put before `precision`, `recall` and `f1` in the result's keys.
        measure: Compute that one scalar, as a logged `MetricCollection` and `MetricTracker` need.
        decode_with: A tokenizer, or a function from a list of ids to text, so that `update` takes
            token ids. Negative ids such as -100 are dropped, and a tokenizer drops special tokens.
    """

    _rebuilt = (
        *TextMetric._rebuilt,  # noqa: SLF001 (inherited)
        *("_scorer", "_names", "_last_scores"),
        *("key_prefix", "only_measure", "trainer_loop", "step_means"),
    )

    @takes_settings()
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
        offload: bool | None = True,
        progress: bool | None = None,
        trust_remote_code: bool = False,
        prefix_space: bool | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        entailment: bool | PathLike = False,
        support: bool | PathLike = False,
        prefix: str = _PREFIX,
        measure: Measure | None = None,
        decode_with: Any = None,
        compute_on_cpu: bool = False,
        compute_with_cache: bool = True,
        dist_sync_fn: Callable[..., Any] | None = None,
        dist_sync_on_step: bool = False,
        distributed_available_fn: Callable[[], bool] | None = None,
        process_group: Any = None,
        sync_on_compute: bool = True,
    ) -> None:
        super().__init__(
            compute_on_cpu=compute_on_cpu,
            compute_with_cache=compute_with_cache,
            dist_sync_fn=dist_sync_fn,
            dist_sync_on_step=dist_sync_on_step,
            distributed_available_fn=distributed_available_fn,
            process_group=process_group,
            sync_on_compute=sync_on_compute,
        )
        check_decoder(decode_with)
        self._decode_with = decode_with
        _check_prefix(prefix)
        settings = settings_from(model, locals())
        measure = None if measure is None else check_measure(measure, settings)
        self._set_up(Scorer(settings), prefix, measure)

    def _set_up(self, scorer: Scorer, prefix: str, measure: Measure | None) -> None:
        self._scorer, self.only_measure = scorer, measure  # the second is internal
        self._names = (*MEASURES, *(CHECK_MEANS if scorer.settings.entailment else ()))
        self._names += ("support",) * bool(scorer.settings.support)
        self._views = torch.nn.ModuleDict({name: MeasureView(self, name) for name in self._names})
        self._last_scores: Scores | None = None
        self.key_prefix = prefix  # internal; a nested collection overwrites `.prefix`
        self.trainer_loop = Loop()  # internal
        self.step_means: dict[str, Tensor] = {}  # internal: what `forward` last gave

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._scorer.settings

    @property
    def scorer(self) -> Scorer:
        """The `Scorer` behind the metric, for `align` and `explain`. It uses this rank alone."""
        if self.trainer_loop.device is None:
            warn_of_idle_gpu(self.settings.device, self.device, self._once)
        engine_of(self._scorer).default_device = self.trainer_loop.device or self.device
        return self._scorer

    @property
    def last_scores(self) -> Scores | None:
        """The `Scores` of the last computation that had examples.

        They outlive `reset()` and the trainer's run, and are in no checkpoint or pickle.
        """
        return self._last_scores

    @property
    def precision(self) -> Metric:
        """A scalar view for `self.log`. So are `recall` and `f1`. Its `reset` is the metric's."""
        return self._view("precision")

    @property
    def recall(self) -> Metric:
        return self._view("recall")

    @property
    def f1(self) -> Metric:
        return self._view("f1")

    @property
    def checked_f1(self) -> Metric:
        """The same, with the setting `entailment`."""
        return self._view(check_measure("checked_f1", self.settings))

    support: Metric
    """The same, with the setting `support`."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # It is no property, so that a subclass can have a state or a metric of that name.
            if name == "support" and name in vars(self).get("_names", ()):
                return self._view(name)
            return super().__getattr__(name)

    def items(self) -> ItemsView[str, Metric]:
        """The keys and their views, which makes `self.log_dict(metric)` work."""
        measures = [self.only_measure] if self.only_measure else self._names
        return {self.key_prefix + name: self._view(name) for name in measures}.items()

    @uncompiled
    def update(
        self,
        preds: Texts,
        target: References,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        sources: Texts | None = None,
    ) -> None:
        """Check a batch and store its text. Bad input raises at once and changes nothing.

        Args:
            preds: A string, or a sequence of strings. With `decode_with`, also token ids.
            target: For each prediction, a reference or a list of references.
            ids: An int or a string for each example. Of a repeated id, the first by rank and
                order counts, and the results come in id order.
            groups: A label for each example, or one string for the whole batch.
            sources: Each example's input or prompt. It is shown and saved, and the setting
                `support` needs it.
        """
        examples = check_examples(preds, target, ids, groups, self._decode_with, sources)
        if self.settings.support:
            examples.required_sources()
        if self.trainer_loop.device is None and untracked_trainer():
            self._once.warn("untracked", _UNTRACKED)
        if self.trainer_loop.is_partial and is_evaluation(self.trainer_loop.place.loader):
            self._once.warn("partial", _PARTIAL)
        self._store(examples, self.trainer_loop.place)

    @uncompiled
    def forward(
        self,
        preds: Texts,
        target: References,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        sources: Texts | None = None,
    ) -> Any:
        """Store a batch as `update` does, and return that batch's own means."""
        extras = {"ids": ids, "groups": groups} | ({} if sources is None else {"sources": sources})
        with self._tentatively(preds, target, **extras) as stored:
            ranks, engine = self._ranks(self.dist_sync_on_step), engine_of(self.scorer)
            check_signatures(ranks.gather(engine.signature))
            # A batch's own means cover all of it, so its place in the sampler's order is left out.
            batches = [replace(b, place=Place()).encode() for b in map(Batch.decode, stored)]
            with engine.pipeline.embedder.cache.limited(_FORWARD_CACHE_SHARE):
                scores = engine.score(self._gathered(batches, ranks), ranks)
        self.step_means = {name: self._scalar(mean) for name, mean in means_of(scores).items()}
        self._forward_cache = self._means(scores)
        return self._forward_cache

    @uncompiled
    def compute(self) -> Any:
        """The means as 0-d float32 tensors: a dict of three, or the one that `measure` names.

        With `entailment`, the dict also has `checked_f1`, and `contradicted`: the share of examples
        that contradict their reference. With `support`, it has that too.

        Every rank must call it. With no examples on any rank it warns and gives NaN.
        """
        return self._means(self.gather_scores(None))

    @uncompiled
    def scores(self, dataloader_idx: int | None = None) -> Scores:
        """The `Scores` behind the means, for all ranks' examples.

        After a `compute()` with no update since, it is local and free, so rank 0 alone may call
        it. Otherwise it computes, and every rank must call it. Once the metric has been reset, as
        Lightning does after logging it, see `last_scores`.

        Args:
            dataloader_idx: Score only what came from this Lightning dataloader.
        """
        result = self._results.local(self._indexed(), dataloader_idx)
        return result.scores if result else self.gather_scores(dataloader_idx)

    def gather_scores(self, loader: int | None, may_be_empty: bool = False) -> Scores:
        """Internal. Score one dataloader's examples, or all, together with the other ranks."""
        if self.trainer_loop.before_gather is not None:
            self.trainer_loop.before_gather()
        index, ranks = self._indexed(), self._compute_ranks()
        result = self._results.local(index, loader) if self.trainer_loop.has_gathered else None
        result = result or self._results.compute(
            engine_of(self.scorer), ranks, index, loader, self.compute_with_cache
        )
        self._warn(result.warnings)
        if not self.trainer_loop.is_sanity_check:  # an untrained model is expected to fail
            self._warn(result.failures)
        if result.scores:
            self._last_scores = result.scores
        elif not may_be_empty:
            advice = "call update() first"
            if self._last_scores is not None:
                advice = "it was reset, and metric.last_scores has the last computed Scores"
            warn(f"BERTScore has no examples on any rank, so its result is NaN; {advice}")
        return result.scores

    def reset(self) -> None:
        """Forget the examples. The reference cache and `last_scores` stay."""
        super().reset()
        self.step_means = {}

    def clone(self, prefix: str | None = None) -> Self:
        """A copy with its own examples, which shares the encoder and the reference cache."""
        twin = copy.deepcopy(self)
        twin.key_prefix = self.key_prefix if prefix is None else _check_prefix(prefix)
        return twin

    def join_loop(self, loop: Loop, loaders: int) -> None:
        """Internal. Follow a Trainer's loop, with views of training and of each dataloader."""
        if (run := self.trainer_loop.interrupted_run) is not None:
            self.forget_batches(lambda tag: tag.run == run)
        self.trainer_loop = loop
        for loader in range(TRAINING, loaders):
            for name in self._names:
                if f"{name}_{loader}" not in self._views:
                    self._views[f"{name}_{loader}"] = MeasureView(self, name, loader)

    def _view(self, measure: str) -> Metric:
        loader = self.trainer_loop.place.loader if self.trainer_loop.per_loader else None
        if self.trainer_loop.is_over and loader not in self._indexed().loaders:
            loader = None  # the examples came from elsewhere
        view = self._views[measure if loader is None else f"{measure}_{loader}"]
        assert isinstance(view, Metric)
        return view

    def _means(self, scores: Scores) -> Any:
        if self.only_measure:
            return self._scalar(scores.mean(self.only_measure))
        return {
            self.key_prefix + name: self._scalar(mean) for name, mean in means_of(scores).items()
        }

    def __repr__(self) -> str:
        arguments = engine_of(self._scorer).shown_settings()
        arguments |= {"prefix": self.key_prefix, "measure": self.only_measure}
        if self._decode_with is not None:
            arguments["decode_with"] = type(self._decode_with).__name__
        for name in ("compute_with_cache", "dist_sync_on_step", "sync_on_compute"):
            arguments[name] = getattr(self, name)
        return repr_of(self, BERTScore, arguments)

    def _saved(self) -> dict[str, Any]:
        definition = engine_of(self._scorer).definition.to_plain()
        return {"definition": definition, "prefix": self.key_prefix, "measure": self.only_measure}

    def _restore(self, saved: dict[str, Any]) -> None:
        scorer = scorer_of(Engine(Definition.from_plain(saved["definition"])))
        self._set_up(scorer, saved["prefix"], saved["measure"])

    def _share_with(self, twin: Self) -> None:
        BERTScore._set_up(twin, copy.deepcopy(self._scorer), self.key_prefix, self.only_measure)


# Its pickle is plain values, so a checkpoint that holds one may load with `weights_only=True`.
torch.serialization.add_safe_globals([BERTScore])


def _check_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected a string")
    return prefix
