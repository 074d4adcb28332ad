"""A drop-in for torchmetrics 1.9: `from torchbertscore.compat.torchmetrics import BERTScore`."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from torchbertscore.compat.own_model import given_rows
from torchbertscore.compat.torchmetrics_job import ATTRIBUTES, DEFAULT_MODEL, Job
from torchbertscore.compat.translation import checked
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import warn_of_idle_gpu
from torchbertscore.metric.base import TextMetric
from torchbertscore.metric.state import Batch
from torchbertscore.scoring.keywords import uncompiled

__all__ = ["BERTScore", "bert_score"]

_DEFAULT_MODEL = DEFAULT_MODEL  # packages import it from torchmetrics by this name
_Job = Job  # the name in the pickles of 0.1.0


class BERTScore(TextMetric):
    """torchmetrics' `BERTScore`: `compute` gives the precision, recall and F1 of each sentence.

    As there, the default is the model's last layer, and a text over `max_length` is an error
    unless `truncation=True`. `batch_size` and `num_threads` have no effect. The arguments are
    kept as attributes, which are read each time that it scores.
    """

    _rebuilt = (*TextMetric._rebuilt, "_job", "_in_forward")  # noqa: SLF001 (our base class)
    _in_forward = False

    def __init__(
        self,
        model_name_or_path: Any = None,
        num_layers: int | None = None,
        all_layers: bool = False,
        model: torch.nn.Module | None = None,
        user_tokenizer: Any = None,
        user_forward_fn: Any = None,
        verbose: bool = False,
        idf: bool = False,
        device: Any = None,
        max_length: int = 512,
        batch_size: int = 64,
        num_threads: int = 0,
        return_hash: bool = False,
        lang: str = "en",
        rescale_with_baseline: bool = False,
        baseline_path: Any = None,
        baseline_url: str | None = None,
        truncation: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        model_name_or_path = model_name_or_path or DEFAULT_MODEL
        self.batch_size, self.num_threads = batch_size, num_threads
        self._job = Job.of(locals())
        # Past `Module.__setattr__`, which would make the user's model a submodule.
        vars(self).update({ours: getattr(self._job, name) for name, ours in ATTRIBUTES.items()})
        self._job.check()

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, attribute) for name, attribute in ATTRIBUTES.items()}

    def update(self, preds: Any, target: Any) -> None:
        """Check a batch and store its text."""
        self._store(checked(preds, target))

    @uncompiled
    def forward(self, preds: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        """Store a batch, and return what `compute` gives for it alone."""
        # torchmetrics' `forward` serves subclasses and their own states. But it would copy all the
        # stored text at each step, and it loses every state if `compute` raises.
        text = {"batches": self.batches, "instance": self.instance, "_index": self._index}
        others = {name: state for name, state in self.metric_state.items() if name not in text}
        before = vars(self) | copy.deepcopy(others)
        self.batches, self._in_forward = [], True
        try:
            result = super().forward(preds, target, *args, **kwargs)
        except BaseException:
            vars(self).update(before)
            raise
        finally:
            self._in_forward = False
        added = [Batch.decode(batch) for batch in self.batches]
        vars(self).update(text)
        self._append(added, 0)
        return result

    @uncompiled
    def compute(self) -> dict[str, Any]:
        """The scores of all ranks' sentences, by rank and then in the order given."""
        ranks = self._ranks(self.dist_sync_on_step) if self._in_forward else self._compute_ranks()
        job = Job.of(self._arguments())
        if job == self._job:
            job = self._job  # it has the cache
        else:
            job.check()
        if job.model is None:  # a user's own model stays where it is
            warn_of_idle_gpu(job.device, self.device, self._once)
        result = job.run(self._gathered(self.batches, ranks), ranks, self.device)
        self._job = job
        return result

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot the given results, or the means of this metric's."""
        if val is None:
            val = {name: side.mean() for name, side in self.compute().items() if name != "hash"}
        return super().plot(val, ax)

    def _saved(self) -> dict[str, Any]:
        # The baseline's file or URL may be out of reach where the pickle is loaded.
        baseline = self._job.baseline if self._job == Job.of(self._arguments()) else None
        return {"baseline": None if baseline is None else baseline.tolist()}

    def _restore(self, saved: dict[str, Any]) -> None:
        self._job = Job.of(self._arguments())
        if saved["baseline"] is not None:
            self._job.baseline = np.array(saved["baseline"])

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        job = state["_job"]  # it alone held the arguments
        arguments = {attribute: getattr(job, name) for name, attribute in ATTRIBUTES.items()}
        return {
            "own": {"baseline": None if job.baseline is None else job.baseline.tolist()},
            "attributes": state | arguments | {"batch_size": 64, "num_threads": 0},
        }

    def _share_with(self, twin: Self) -> None:
        vars(twin)["_job"] = self._job


@uncompiled
def bert_score(
    preds: Any,
    target: Any,
    model_name_or_path: Any = None,
    num_layers: int | None = None,
    all_layers: bool = False,
    model: torch.nn.Module | None = None,
    user_tokenizer: Any = None,
    user_forward_fn: Any = None,
    verbose: bool = False,
    idf: bool = False,
    device: Any = None,
    max_length: int = 512,
    batch_size: int = 64,
    num_threads: int = 0,
    return_hash: bool = False,
    lang: str = "en",
    rescale_with_baseline: bool = False,
    baseline_path: Any = None,
    baseline_url: str | None = None,
    truncation: bool = False,
) -> dict[str, Any]:
    """torchmetrics' `bert_score`. Both sides may be dicts of `input_ids` and `attention_mask`."""
    job, given = Job.of(locals(), cache_bytes=0), None
    job.check()
    if isinstance(preds, Mapping) and isinstance(target, Mapping):
        sides = {"preds": preds, "target": target}
        given = given_rows(sides)
        preds, target = (
            [f"{name} {row}" for row in range(len(side["input_ids"]))]
            for name, side in sides.items()
        )
    result = job.run(checked(preds, target), Ranks(), torch.device("cpu"), given)
    if model is None:
        job.engine.keep_loaded()
    return result
