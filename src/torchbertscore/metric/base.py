"""Every private hook of torchmetrics that we lean on, in one place."""

import copy
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from torchbertscore.distributed import Ranks
from torchbertscore.metric.state import batch_bytes, decode_batch


class PlainMetric(Metric):
    """A metric whose `update` and `compute` run as they are written.

    The stock `update` counts a batch before checking it. The stock `compute` returns its cache
    before syncing, so a rank with no new data would leave the others waiting.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_upper_bound = 1.0

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return functools.wraps(update)(functools.partial(update))

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(compute)(functools.partial(compute))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them, as every torchmetrics metric does."""
        return self._plot(val, ax)

    def __hash__(self) -> int:
        return id(self)  # the stock hash walks the whole state, on every `named_modules()`


class TextMetric(PlainMetric):
    """A metric whose state is batches of text, which stay in host memory."""

    batches: list[Tensor]
    instance: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("batches", [], dist_reduce_fx=None)
        self._mark_instance()

    def _mark_instance(self) -> None:
        # A collection merges metrics whose states look equal, however they were set up.
        mark = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device="cpu")
        self.add_state("instance", mark, dist_reduce_fx=None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_instance()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.process_group)] = self.process_group  # a live connection has no copy
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _append(self, batches: Sequence[Tensor], updates: int = 1) -> None:
        if self._is_synced:
            raise TorchMetricsUserError("the metric is synced; call unsync() before adding to it")
        self.batches.extend(batches)
        self._update_count += updates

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

    def _collective_device(self) -> torch.device:
        return self.device

    def _ranks(self, wanted: bool) -> Ranks:
        if not (wanted and self.distributed_available_fn()):
            return Ranks()
        return Ranks.of(self._collective_device(), self.process_group, self.dist_sync_fn)

    def _compute_ranks(self) -> Ranks:
        return self._ranks(self.sync_on_compute and not self._is_synced)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        # The stock sync needs the same number of batches on each rank.
        is_stock = getattr(dist_sync_fn, "__name__", "") == "gather_all_tensors"
        gather_fn = self.dist_sync_fn if is_stock else dist_sync_fn
        ranks = Ranks.of(self._collective_device(), process_group or self.process_group, gather_fn)
        gathered = ranks.gather(lambda: [bytearray(batch_bytes(batch)) for batch in self.batches])
        self.batches = [torch.frombuffer(b, dtype=torch.uint8) for part in gathered for b in part]

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        return super()._apply(fn, exclude_state=("batches", "instance"))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (batches := state_dict.pop(prefix + "batches", None)) is not None:
            self.batches = _checked(batches)
            self._update_count = len(self.batches)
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
        batches = _checked(state["batches"])
        self._append(batches, len(batches))


def _checked(batches: Any) -> list[Tensor]:
    for batch in batches:
        decode_batch(batch)
    return [batch.cpu() for batch in batches]


class ViewMetric(PlainMetric):
    """A metric with no state of its own, which answers for a parent."""

    _parent: Any

    def __init__(self, parent: Metric) -> None:
        super().__init__()
        vars(self)["_parent"] = parent  # not a submodule: the parent holds this one

    def _last_step(self) -> Tensor | None:
        raise NotImplementedError

    # Lightning reads these two to log on each step, and to see that there is data. The base
    # class assigns them, so each needs a setter.
    _forward_cache: Any = property(lambda self: self._last_step(), lambda self, value: None)
    _update_count: Any = property(lambda self: self._parent.update_count, lambda self, value: None)
