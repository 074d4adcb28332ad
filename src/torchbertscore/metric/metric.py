"""The metric."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from torchbertscore.encoder import warn_of_idle_gpu
from torchbertscore.inputs import Labels, References, Texts, check_decoder, check_examples
from torchbertscore.io.files import PathLike
from torchbertscore.measures import mean_names
from torchbertscore.metric.base import MeasureView, TextMetric
from torchbertscore.metric.gathering import check_signatures
from torchbertscore.metric.loops import Loop, Place, Stage, Tag, join_trainer
from torchbertscore.metric.state import Batch
from torchbertscore.notices import warn
from torchbertscore.results.scores import Scores, means_of
from torchbertscore.scorer import Scorer, scorer_of
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.keywords import (
    Device,
    Idf,
    Model,
    repr_of,
    settings_among,
    takes_settings,
    uncompiled,
)
from torchbertscore.settings import EncoderDtype, LongText, Measure, Settings, check_measure

_PREFIX = "bertscore_"
# `forward` may see every training batch, and must leave room for the validation set.
_FORWARD_CACHE_SHARE = 0.5
_VALIDATION = re.compile("(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)

if TYPE_CHECKING:
    # `self.log_dict` is declared to take a Mapping, of which it calls only `items`.
    class _Loggable(Mapping[str, Metric]):
        def __len__(self) -> int: ...

else:
    _Loggable = object


class _Means(dict[str, Tensor]):
    """A plain dict, but for what it does where a key is missing."""

    def __missing__(self, key: str) -> Tensor:
        if prefix_for_test(str(key)) in self:  # a hook that serves both validation and test
            return self[prefix_for_test(key)]
        raise KeyError(f"{key!r} is not among {list(self)}; the argument prefix sets their start")

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only` can load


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
        prefix: Put before `precision`, `recall` and `f1` in the result's keys. In a Lightning
            test, the word `val` in it becomes `test`.
        measure: Compute that one scalar, as a logged `MetricCollection` and `MetricTracker` need.
        decode_with: A tokenizer, or a function from a list of ids to text, so that `update` takes
            token ids. Negative ids such as -100 are dropped, and a tokenizer drops special tokens.
    """

    _rebuilt = (
        *TextMetric._rebuilt,  # noqa: SLF001 (inherited)
        *("_engine", "_last_scores", "_key_prefix", "_loops"),
        *("only_measure", "step_means"),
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
        long_text: LongText = "window",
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
        settings = settings_among(model, locals())
        measure = None if measure is None else check_measure(measure, settings)
        self._set_up(Engine(settings), prefix, measure)

    def _set_up(self, engine: Engine, prefix: str, measure: Measure | None) -> None:
        self._engine, self.only_measure = engine, measure  # the second is internal
        views = {name: MeasureView(self, name) for name in mean_names(engine.settings)}
        self._views = torch.nn.ModuleDict(views)
        self._last_scores: Scores | None = None
        self._key_prefix = prefix  # a nested collection overwrites `.prefix`
        self._loops = [Loop()]  # the metric's own, and then those of the Trainers that are running
        self.step_means: dict[str, Tensor] = {}  # internal: what `forward` last gave

    @property
    def trainer_loop(self) -> Loop:
        """Internal. The loop of the Trainer that runs the metric, or else its own."""
        return self._loops[-1]

    @property
    def key_prefix(self) -> str:
        """Internal. What stands before the names of the means."""
        return prefix_for_test(self._key_prefix) if self.trainer_loop.is_test else self._key_prefix

    @property
    def _updated(self) -> set[Stage]:
        return self.trainer_loop.updated.setdefault(id(self), set())

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._engine.settings

    @property
    def engine(self) -> Engine:
        """Internal. The engine, on the device of the Trainer or else of the metric."""
        if self.trainer_loop.device is None:
            warn_of_idle_gpu(self.settings.device, self.device, self._once)
        self._engine.default_device = self.trainer_loop.device or self.device
        return self._engine

    @property
    def scorer(self) -> Scorer:
        """The `Scorer` behind the metric, for `align` and `explain`. It uses this rank alone."""
        return scorer_of(self.engine)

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

    @property
    def support(self) -> Metric:
        """The same, with the setting `support`."""
        return self._view(check_measure("support", self.settings))

    def items(self) -> ItemsView[str, Metric]:
        """The keys and their views, which makes `self.log_dict(metric)` work."""
        measures = [self.only_measure] if self.only_measure else self._views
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
        loop = self._join_run()
        examples = check_examples(
            preds, target, ids, groups, self._decode_with, sources, loop.orientation
        )
        # Until training begins, a refusal costs nothing, so each dataloader's language is judged.
        self._engine.check_examples(examples, afresh=loop.is_untrained and loop.place.step == 1)
        self._updated.add(loop.stage)
        self._store(examples, loop.place)

    def _join_run(self) -> Loop:
        """Find the Trainer, if there is one, and let its run replace the last run of that stage."""
        if len(self._loops) == 1:
            self._has_trainer |= join_trainer(self)
        loop = self.trainer_loop
        self.forget_batches(
            lambda tag: (
                tag.stage == loop.stage and loop.kind_of(tag).is_past and not self._is_paused(tag)
            )
        )
        return loop

    def _is_paused(self, tag: Tag) -> bool:
        """Whether the batch is of a run that waits while a second Trainer uses the metric."""
        return any(tag.run == loop.place.run for loop in self._loops[1:-1])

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
        self._join_run()
        with self._tentatively(preds, target, ids=ids, groups=groups, sources=sources) as stored:
            ranks, engine = self._ranks(self.dist_sync_on_step), self.engine
            check_signatures(ranks.gather(engine.signature))
            # A batch's own means cover all of it, so its place in the sampler's order is left out.
            batches = [replace(b, place=Place()).encode() for b in map(Batch.decode, stored)]
            with engine.embedder.cache.limited(_FORWARD_CACHE_SHARE):
                scores = engine.score(self._gathered(batches, ranks), ranks)
        self.step_means = {name: self._scalar(mean) for name, mean in means_of(scores).items()}
        self._forward_cache = self._means(scores)
        return self._forward_cache

    @uncompiled
    def compute(self) -> Any:
        """The means as 0-d float32 tensors: a dict of three, or the one that `measure` names.

        The dict also has the means of any further measure that the settings turn on.

        In a Lightning `Trainer` it scores the validation, test or training epoch that is under way,
        or else the last one that updated the metric, so no `reset()` is needed between them.

        Every rank must call it. With no examples on any rank it warns and gives NaN.
        """
        return self._means(self.gather_scores())

    @uncompiled
    def scores(self, dataloader_idx: int | None = None) -> Scores:
        """The `Scores` behind the means, for all ranks' examples.

        After a `compute()` with no update since, it is local and free, so rank 0 alone may call
        it. Otherwise it computes, and every rank must call it. Once the metric has been reset, as
        Lightning does after logging it, see `last_scores`.

        Args:
            dataloader_idx: Score only what came from this Lightning dataloader. Every rank must
                ask for it, unless that dataloader's own mean has been computed.
        """
        result = self._results.local(
            self._indexed(), self.trainer_loop, self._updated, dataloader_idx
        )
        return result.scores if result else self.gather_scores(dataloader_idx)

    def gather_scores(self, loader: int | None = None, this_run: bool = False) -> Scores:
        """Internal. Score together with the other ranks.

        With `this_run`, a run that gave no examples has empty scores, and no warning.
        """
        loop, index, ranks = self.trainer_loop, self._indexed(), self._compute_ranks()
        if loop.before_gather is not None:
            loop.before_gather()
        updated = {loop.stage} if this_run else self._updated
        result = self._results.local(index, loop, updated, loader) if loop.has_gathered else None
        result = result or self._results.compute(
            self.engine, ranks, index, loop, updated, loader, self.compute_with_cache
        )
        if not loop.is_sanity_check:  # its number is never logged, and its model is untrained
            self._warn(result.warnings | result.failures)
        if result.scores:
            self._last_scores = result.scores
        elif not this_run:
            advice = "call update() first"
            if self._last_scores is not None:
                advice = "metric.last_scores has the last Scores that it computed"
            warn(f"BERTScore has no examples on any rank, so its result is NaN; {advice}")
        return result.scores

    def reset(self) -> None:
        """Forget the examples. The reference cache and `last_scores` stay.

        In a Lightning validation or test, the examples of the training epoch around it stay too,
        unless they have just been scored.
        """
        loop = self.trainer_loop
        is_evaluated = loop.open_loader is not None or "evaluation" in self._updated
        spares_training = (
            loop.stage == "evaluation" and is_evaluated and not self._results.has_scored("training")
        )

        def is_kept(tag: Tag) -> bool:
            if tag.stage == "training" and spares_training:
                return True
            is_other_loader = loop.open_loader is not None and tag.loader != loop.open_loader
            return self._is_paused(tag) or (is_other_loader and tag.run == loop.place.run)

        self._reset_but(is_kept)
        self.step_means = {}

    def clone(self, prefix: str | None = None) -> Self:
        """A copy with its own examples, which shares the encoder and the reference cache."""
        twin = copy.deepcopy(self)
        if prefix is not None:
            twin._key_prefix = _check_prefix(prefix)  # noqa: SLF001 (of this class)
        return twin

    def join_loop(self, loop: Loop) -> None:
        """Internal. Follow a Trainer's loop."""
        self._loops.append(loop)
        self._has_trainer = True

    def leave_loop(self, loop: Loop) -> None:
        """Internal. Go back to the loop that this one interrupted, or else to the metric's own."""
        self._loops = [Loop(runs=loop.runs), *(x for x in self._loops[1:] if x is not loop)]

    def _place_to_merge(self) -> Place:
        """The run that `compute` means now."""
        loop, tags = self.trainer_loop, self._indexed().tags
        kinds = loop.choose(set(map(loop.kind_of, tags)), self._updated, None)
        tag = next((tag for tag in tags if loop.kind_of(tag) in kinds), loop.place)
        return Place(tag.loader, tag.run)

    def _view(self, measure: str) -> Metric:
        view = self._views[measure]
        assert isinstance(view, Metric)
        return view

    def _means(self, scores: Scores) -> Any:
        if self.only_measure:
            return self._scalar(scores.mean(self.only_measure))
        means = means_of(scores).items()
        return _Means({self.key_prefix + name: self._scalar(mean) for name, mean in means})

    def __repr__(self) -> str:
        arguments = self._engine.shown_settings()
        arguments |= {"prefix": self._key_prefix, "measure": self.only_measure}
        if self._decode_with is not None:
            arguments["decode_with"] = type(self._decode_with).__name__
        for name in ("compute_with_cache", "dist_sync_on_step", "sync_on_compute"):
            arguments[name] = getattr(self, name)
        return repr_of(self, BERTScore, arguments)

    def _saved(self) -> dict[str, Any]:
        definition = self._engine.to_plain()
        return {"definition": definition, "prefix": self._key_prefix, "measure": self.only_measure}

    def _restore(self, saved: dict[str, Any]) -> None:
        self._set_up(Engine.from_plain(saved["definition"]), saved["prefix"], saved["measure"])

    def _share_with(self, twin: Self) -> None:
        BERTScore._set_up(twin, copy.copy(self._engine), self._key_prefix, self.only_measure)

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(scorer := state.pop("_scorer"), Scorer):
            raise TypeError("the pickle is damaged: it holds no Scorer")
        own = {"prefix": state.pop("_key_prefix"), "measure": state.pop("_measure")}
        own["definition"] = scorer.__getstate__()["values"]
        # Each dataloader's sharding lay beside the batches. A string stood for an unknown one.
        shardings = {k: v for k, v in state.pop("_shardings", {}).items() if type(v) is not str}
        for index, batch in enumerate(map(Batch.decode, state["batches"])):
            if sharding := shardings.get(batch.place.loader):  # no step was stored, so all make one
                whole = replace(sharding, batch_size=sharding.samples)
                place = replace(batch.place, step=1, sharding=whole)
                state["batches"][index] = replace(batch, place=place).encode()
        for name in ("_step_means", "_loader", "_apart"):
            state.pop(name, None)
        return {"own": own, "attributes": state}


# Its pickle is plain values, so a checkpoint that holds one may load with `weights_only=True`.
# The checkpoints of 0.2.0 give the class its short name.
torch.serialization.add_safe_globals([BERTScore, (BERTScore, "torchbertscore.BERTScore")])


def prefix_for_test(prefix: str) -> str:
    """Keeps a test's score off the validation curve, where `test_step` is `validation_step`."""
    return _VALIDATION.sub("test", prefix)


def _check_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected a string")
    return prefix
