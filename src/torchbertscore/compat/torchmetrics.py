"""A drop-in for torchmetrics 1.9: `from torchbertscore.compat.torchmetrics import BERTScore`."""

import copy
import tempfile
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.catalog import models
from torchbertscore.catalog.baselines import find_baselines
from torchbertscore.compat import translation
from torchbertscore.compat.own_model import OwnEncoder, device_of, given_rows, own_tokenizer
from torchbertscore.compat.translation import ValueAndRuntimeError, raised_as
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import depth_of, load_whole_model, warn_of_idle_gpu
from torchbertscore.inputs import Examples
from torchbertscore.metric.base import TextMetric
from torchbertscore.metric.state import Batch
from torchbertscore.notices import warn
from torchbertscore.scoring.engine import Engine, TextTooLongError
from torchbertscore.scoring.keywords import uncompiled
from torchbertscore.settings import MEASURES, Settings
from torchbertscore.text.tokenizer import Tokenizes

__all__ = ["BERTScore", "bert_score"]

_DEFAULT_MODEL = "roberta-large"  # packages import it from torchmetrics by this name


@dataclass
class _Job:  # the pickles of 0.1.0 name it
    """torchmetrics' arguments, translated for an `Engine` on a named model or on the user's own."""

    model_name_or_path: Any
    num_layers: int | None
    all_layers: bool
    model: Any
    user_tokenizer: Any
    user_forward_fn: Any
    verbose: bool
    idf: bool
    device: Any
    max_length: int
    return_hash: bool
    lang: str
    rescale_with_baseline: bool
    baseline_path: Any
    baseline_url: str | None
    truncation: bool
    cache_bytes: int | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any], cache_bytes: int | None = None) -> "_Job":
        return cls(**{name: arguments[name] for name in _ARGUMENTS}, cache_bytes=cache_bytes)

    def check(self) -> None:
        """Fail now, and not at the first `compute`."""
        if not isinstance(self.idf, bool):
            raise ValueError(f"idf is {self.idf!r:.60}; expected True or False")
        if self.all_layers and self.user_forward_fn:
            raise ValueError("all_layers=True does not work with user_forward_fn")
        with raised_as(ValueAndRuntimeError):
            if self.model is None:
                self.engine  # noqa: B018
            self.baseline  # noqa: B018

    @property
    def name(self) -> str:
        return str(self.model_name_or_path or _DEFAULT_MODEL)

    @cached_property
    def engine(self) -> Engine:
        files = translation.model_files(Settings(self.name))
        settings = Settings(
            self.name,
            num_layers=files.depth if self.num_layers is None else self.num_layers,
            idf=self.idf,
            device=self.device,
            max_length=min(self.max_length, files.max_length),
            long_text="truncate" if self.truncation else "error",
            progress=bool(self.verbose),
            cache_bytes=Settings.cache_bytes if self.cache_bytes is None else self.cache_bytes,
            offload=True,
        )
        return Engine(settings, "hidden" if self.all_layers else "last")

    @property
    def depth(self) -> int:
        if self.model is None:
            return self.engine.files.depth
        if not hasattr(self.model, "config"):
            raise ValueError("this model has no config to tell its layers by; pass num_layers")
        return depth_of(self.model.config)

    @cached_property
    def baseline(self) -> NDArray[np.float64] | None:
        if not self.rescale_with_baseline:
            return None
        top = self.depth if self.all_layers or self.num_layers is None else self.num_layers
        layers = range(0 if self.all_layers else top, top + 1)
        entry = models.find(self.name)
        with tempfile.TemporaryDirectory() as folder:
            path = self.baseline_path
            if path is None and self.baseline_url:
                path = Path(folder, "baseline.csv")
                with urllib.request.urlopen(self.baseline_url, timeout=60) as response:
                    path.write_bytes(response.read())
            return find_baselines(entry.name if entry else self.name, self.lang, path, layers)

    def run(
        self, examples: Examples, ranks: Ranks, home: torch.device, given: Tokenizes | None = None
    ) -> dict[str, Any]:
        if not examples:
            warn("there are no predictions and references to score")
        with raised_as(ValueAndRuntimeError):
            if given or self.model is not None or self.user_tokenizer or self.user_forward_fn:
                engine = self._own_engine(given, home)
            else:
                engine = self.engine
                engine.default_device = home
            try:
                values = translation.as_tensor(engine.score_layers(examples, ranks), self.baseline)
            except TextTooLongError as error:
                raise ValueError(f"{error}. In this drop-in, pass truncation=True") from None
        result: dict[str, Any] = {
            measure: side.squeeze() for measure, side in zip(MEASURES, values, strict=True)
        }
        if self.return_hash:
            weights = "idf" if self.idf else "no-idf"
            result["hash"] = f"{self.model_name_or_path}_L{self.num_layers}_{weights}"
        return result

    def _own_engine(self, given: Tokenizes | None, home: torch.device) -> Engine:
        model = self.model
        if model is None:
            model = load_whole_model(self.engine.files)
        tokenizer = given
        if tokenizer is None and self.user_tokenizer is not None:
            tokenizer = own_tokenizer(self.user_tokenizer, model, self.max_length, self.truncation)
        elif tokenizer is None:
            tokenizer = replace(self, num_layers=0).engine.tokenizer
        device = torch.device(self.device or (device_of(model) if home.type == "cpu" else home))
        layers = self.depth + 1 if self.all_layers else 1
        encoder = OwnEncoder(
            model, self.user_forward_fn, tokenizer, self.num_layers, layers, device
        )
        return encoder.engine(self.idf, self.verbose)


_ARGUMENTS = tuple(field.name for field in fields(_Job) if field.name != "cache_bytes")
# The attribute of the metric that holds each argument. A metric's `device` is where it lives.
_ATTRIBUTES = {name: "embedding_device" if name == "device" else name for name in _ARGUMENTS}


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
        model_name_or_path = model_name_or_path or _DEFAULT_MODEL
        self.batch_size, self.num_threads = batch_size, num_threads
        self._job = _Job.of(locals())
        # Past `Module.__setattr__`, which would make the user's model a submodule.
        vars(self).update({ours: getattr(self._job, name) for name, ours in _ATTRIBUTES.items()})
        self._job.check()

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, attribute) for name, attribute in _ATTRIBUTES.items()}

    def update(self, preds: Any, target: Any) -> None:
        """Check a batch and store its text."""
        self._store(translation.checked(preds, target))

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
        job = _Job.of(self._arguments())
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
        baseline = self._job.baseline if self._job == _Job.of(self._arguments()) else None
        return {"baseline": None if baseline is None else baseline.tolist()}

    def _restore(self, saved: dict[str, Any]) -> None:
        self._job = _Job.of(self._arguments())
        if saved["baseline"] is not None:
            self._job.baseline = np.array(saved["baseline"])

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        job = state["_job"]  # it alone held the arguments
        arguments = {attribute: getattr(job, name) for name, attribute in _ATTRIBUTES.items()}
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
    job, given = _Job.of(locals(), cache_bytes=0), None
    job.check()
    if isinstance(preds, Mapping) and isinstance(target, Mapping):
        sides = {"preds": preds, "target": target}
        given = given_rows(sides)
        preds, target = (
            [f"{name} {row}" for row in range(len(side["input_ids"]))]
            for name, side in sides.items()
        )
    result = job.run(translation.checked(preds, target), Ranks(), torch.device("cpu"), given)
    if model is None:
        job.engine.keep_loaded()
    return result
