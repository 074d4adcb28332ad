"""Every private hook of torchmetrics that we rely on, in one place."""

import copy
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torchbertscore.distributed import Ranks
from torchbertscore.encoder import gpu_count
from torchbertscore.inputs import Examples
from torchbertscore.io.formats import Pickled
from torchbertscore.metric.gathering import ResultCache, Warnings, gather_batches, gather_examples
from torchbertscore.metric.loops import Place, Tag, join_trainer
from torchbertscore.metric.state import Batch, BatchIndex, as_tensor
from torchbertscore.notices import Once
from torchbertscore.results.scores import host_tensor, means_of
from torchbertscore.scoring.keywords import uncompiled

# The attributes of a `Metric` that hold an entry for each state or submodule.
_REGISTRIES = ("_defaults", "_persistent", "_reductions", "_modules")


class PlainMetric(Metric):
    """A metric whose `update` and `compute` run as they are written.

    The stock `update` counts a batch before checking it. The stock `compute` returns its cache
    before syncing, so a rank with no new data would leave the others waiting.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_upper_bound = 1.0
    _has_trainer = False  # whether a Lightning Trainer has ever run it

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(update)(functools.partial(update))

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(compute)(functools.partial(compute))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them, as every torchmetrics metric does."""
        return self._plot(val, ax)

    def __hash__(self) -> int:
        return id(self)  # the stock hash walks the whole state, on every `named_modules()`

    @property
    def _real_device(self) -> torch.device:
        """A metric has no weights, so on the meta device it works as it does on the CPU."""
        return torch.device("cpu") if self.device.type == "meta" else self.device

    def _scalar(self, value: float) -> Tensor:
        with torch.inference_mode(False):
            return host_tensor(value).to(self._real_device)

    def _apply(self, fn: Callable[..., Any], *_: Any, **__: Any) -> torch.nn.Module:
        self._device = self._real_device  # the stock method moves a tensor from there
        self._has_trainer |= join_trainer()  # it moves its module before any loop, on every rank
        return super()._apply(fn, exclude_state=("batches", "instance"))


class TextMetric(Pickled, PlainMetric):
    """A metric whose state is batches of text, which stay in host memory."""

    batches: list[Tensor]
    instance: Tensor

    # Attributes that a pickle leaves out, since `_start` or a subclass's `_restore` makes them.
    _rebuilt: ClassVar[tuple[str, ...]] = ("instance", "_views", "_index", "_results", "_once")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("batches", [], dist_reduce_fx=None)
        self._start()

    def _start(self) -> None:
        # A collection merges metrics whose states look equal, however they were set up.
        mark = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device="cpu")
        self.add_state("instance", mark, dist_reduce_fx=None)
        # Older versions of torchmetrics compare the first state alone.
        self._defaults: dict[str, Any] = {"instance": None} | self._defaults
        self._index, self._results, self._once = BatchIndex([]), ResultCache(), Once()

    def _indexed(self) -> BatchIndex:
        if not self._index.is_of(self.batches):
            self._index = BatchIndex(self.batches)
        return self._index

    def _store(self, examples: Examples, place: Place = Place()) -> None:
        """Keep one update's examples."""
        rank, ranks = None, 1
        if self.dist_sync_fn is None and jit_distributed_available():
            rank, ranks = dist.get_rank(self.process_group), dist.get_world_size(self.process_group)
        self._append([Batch(examples, place, rank, ranks if self.sync_on_compute else 1)], 1)

    def _append(self, batches: Sequence[Batch], updates: int) -> None:
        if self._is_synced:
            raise TorchMetricsUserError("the metric is synced; call unsync() before adding to it")
        index = self._indexed()
        for batch in batches:
            if batch.examples:
                index.append(batch.encode(), batch.tag)
        self._update_count += updates
        self._results.clear()  # after an empty batch too, so that all ranks gather again

    def forget_batches(self, is_over: Callable[[Tag], bool]) -> None:
        """Internal. Drop the batches of some dataloaders or runs."""
        self._results.clear()
        if self._indexed().remove(is_over):
            self._update_count = len(self.batches)

    def clear_cached_results(self) -> None:
        """Internal. Have the next `compute` gather and score anew."""
        self._results.clear()

    def reset(self) -> None:
        """Forget the examples. The reference cache stays."""
        super().reset()
        self._results.clear()

    def _reset_but(self, is_kept: Callable[[Tag], bool]) -> None:
        """Reset every state, a subclass's too, and keep some batches."""
        self.forget_batches(lambda tag: not is_kept(tag))
        kept, self.batches = self.batches, []
        TextMetric.reset(self)
        self.batches, self._update_count = kept, len(kept)

    @contextmanager
    def _tentatively(self, *args: Any, **kwargs: Any) -> Iterator[list[Tensor]]:
        """Update, and give what that stored. If scoring it fails, take it back."""
        stored, count = len(self.batches), self._update_count
        self.update(*args, **kwargs)
        try:
            yield self.batches[stored:]
        except Exception:
            del self.batches[stored:]
            self._update_count = count
            raise

    def _gathered(self, batches: Sequence[Tensor], ranks: Ranks) -> Examples:
        """All ranks' examples, each once."""
        examples, warnings = gather_examples(ranks, batches)
        self._warn(warnings)
        return examples

    def _warn(self, warnings: Warnings) -> None:
        for topic, message in warnings.items():
            self._once.warn(topic, message)

    def _ranks(self, wanted: bool) -> Ranks:
        if not (wanted and self.distributed_available_fn()):
            return Ranks()
        return Ranks.of(self._real_device, self.process_group, self.dist_sync_fn)

    def _compute_ranks(self) -> Ranks:
        return self._ranks(self.sync_on_compute and not self._is_synced)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        # The stock sync needs the same number of batches on each rank.
        is_stock = getattr(dist_sync_fn, "__name__", "") == "gather_all_tensors"
        gather_fn = self.dist_sync_fn if is_stock else dist_sync_fn
        ranks = Ranks.of(self._real_device, process_group or self.process_group, gather_fn)
        self.batches = [as_tensor(batch) for _, batch in gather_batches(ranks, self.batches)]

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (batches := state_dict.pop(prefix + "batches", None)) is not None:
            self.batches = _restored(batches)
            self._update_count = len(self.batches)
            self._results.clear()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def persistent(self, mode: bool = False) -> None:
        """Whether `state_dict` holds this rank's stored text. It never holds the encoder."""
        self._persistent["batches"] = mode

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the examples of another metric, or of its `metric_state`, after this one's."""
        state = (
            incoming_state.metric_state if isinstance(incoming_state, Metric) else incoming_state
        )
        if not isinstance(state, dict) or "batches" not in state:
            raise ValueError("incoming_state is neither a BERTScore nor the metric_state of one")
        self._store(self._gathered(list(state["batches"]), Ranks()), self._place_to_merge())

    def _place_to_merge(self) -> Place:
        return Place()

    def _saved(self) -> dict[str, Any]:
        """A subclass's plain values for a pickle."""
        raise NotImplementedError

    def _restore(self, saved: dict[str, Any]) -> None:
        """Take up what `_saved` gave."""
        raise NotImplementedError

    def _share_with(self, twin: Self) -> None:
        """Set up a copy as `_restore` would, but with this metric's encoder and cache."""
        raise NotImplementedError

    def _attributes(self, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes of `Metric` and of a user's subclass, without ours."""
        left_out = (*self._rebuilt, "update", "compute", "_update_signature", "_forward_cache")
        kept = {name: value for name, value in state.items() if name not in left_out}
        if kept.get("_dtype") == torch.float32:  # YAML, which loggers write, has no form for it
            del kept["_dtype"]
        for name in _REGISTRIES:
            kept[name] = {key: value for key, value in kept[name].items() if key not in left_out}
        if kept.get("distributed_available_fn") is jit_distributed_available:
            del kept["distributed_available_fn"]
        return kept

    def _take_up(self, kept: dict[str, Any]) -> None:
        Metric.__init__(self)
        vars(self).update(kept)
        if self.device.type == "cuda" and not gpu_count():
            self._device = torch.device("cpu")  # as `map_location` does for tensors
        self._start()

    def _pickled_values(self) -> dict[str, Any]:
        attributes = self._attributes(vars(self))
        # Lightning pickles a module's hyperparameters into each checkpoint, and into its logs.
        has_trainer = attributes.pop("_has_trainer", False) or join_trainer()
        if has_trainer and not self._persistent["batches"]:
            attributes |= {"batches": [], "_update_count": 0}
        return {"own": self._saved(), "attributes": attributes}

    def _restore_values(self, values: dict[str, Any]) -> None:
        self._take_up(self._attributes(values["attributes"]))
        self._restore(values["own"])
        self.batches = _restored(self.batches)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.process_group)] = self.process_group  # a live connection has no copy
        twin = memo[id(self)] = object.__new__(type(self))
        twin._take_up(copy.deepcopy(self._attributes(vars(self)), memo))
        self._share_with(twin)
        return twin


def _restored(batches: Sequence[Tensor]) -> list[Tensor]:
    return [replace(Batch.decode(batch), restored=True).encode() for batch in batches]


class MeasureView(PlainMetric):
    """One mean of a `BERTScore`, as the scalar metric that `self.log` needs. It has no state."""

    _parent: Any

    def __init__(self, parent: Metric, measure: str) -> None:
        super().__init__()
        vars(self)["_parent"] = parent  # not a submodule: the parent holds this one
        self._measure, self._device = measure, parent.device

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f".{self._measure} is a view for logging and cannot be updated. Update the BERTScore "
            f"itself, or use BERTScore(measure={self._measure!r}) where a scalar metric is needed"
        )

    def forward(self, *args: Any, **kwargs: Any) -> None:
        self.update()

    @uncompiled
    def compute(self) -> Tensor:
        return self._scalar(means_of(self._parent.gather_scores())[self._measure])

    def reset(self) -> None:
        self._parent.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._parent, self._measure)  # the parent makes its views anew

    # Lightning reads these two to log on each step, and to see that there is data. The base
    # class assigns them, so each needs a setter.
    _forward_cache: Any = property(
        lambda self: self._parent.step_means.get(self._measure), lambda self, value: None
    )
    _update_count: Any = property(lambda self: self._parent.update_count, lambda self, value: None)


def restored_states(module: torch.nn.Module) -> list[tuple[Metric, dict[str, Any]]]:
    """A copy of what the module's other metrics have collected in their persistent states."""
    found = []
    for metric in module.modules():
        if isinstance(metric, Metric) and not isinstance(metric, PlainMetric):
            states = {k: v for k, v in metric.metric_state.items() if metric._persistent[k]}
            if not all(_is_default(value, metric._defaults[k]) for k, value in states.items()):
                found.append((metric, copy.deepcopy(states)))
    return found


def _is_default(state: Any, default: Any) -> bool:
    if isinstance(default, list):
        return len(state) == 0
    return state.shape == default.shape and bool((state.cpu() == default.cpu()).all())
