"""A drop-in for torchmetrics 1.9: `from torchbertscore.compat.torchmetrics import BERTScore`."""

import tempfile
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.catalog import models
from torchbertscore.catalog.baselines import find_baselines, rescale
from torchbertscore.compat.own_model import OwnEncoder, device_of, given_rows, own_tokenizer
from torchbertscore.definition import Definition
from torchbertscore.distributed import Ranks
from torchbertscore.encoder.isolation import undisturbed_loading
from torchbertscore.encoder.loading import load_model
from torchbertscore.encoder.source import depth_of, open_source
from torchbertscore.inputs import Examples, check_examples
from torchbertscore.metric.base import TextMetric
from torchbertscore.notices import warn
from torchbertscore.results.scores import host_tensor
from torchbertscore.scorer import Scorer, keep_loaded, resolve
from torchbertscore.settings import MEASURES, Settings
from torchbertscore.text.tokenizer import Tokenizes

__all__ = ["BERTScore", "bert_score"]

_DEFAULT_MODEL = "roberta-large"


@dataclass
class _Job:
    """torchmetrics' arguments, translated for a `Scorer`, or for a pipeline on a user's model."""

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
        given = {**arguments, "cache_bytes": cache_bytes}
        job = cls(**{field.name: given[field.name] for field in fields(cls)})
        if not isinstance(job.idf, bool):
            raise ValueError(f"idf is {job.idf!r:.60}; expected True or False")
        if job.all_layers and job.user_forward_fn:
            raise ValueError("all_layers=True does not work with user_forward_fn")
        if job.model is None:
            job.scorer  # noqa: B018 (fails now, not at the first compute)
        job.baseline  # noqa: B018
        return job

    @property
    def name(self) -> str:
        return str(self.model_name_or_path or _DEFAULT_MODEL)

    @cached_property
    def scorer(self) -> Scorer:
        source = open_source(Settings(self.name))
        settings = Settings(
            self.name,
            num_layers=source.depth if self.num_layers is None else self.num_layers,
            idf=self.idf,
            device=self.device,
            max_length=min(self.max_length, source.max_length),
            long_text="truncate" if self.truncation else "error",
            progress=bool(self.verbose),
            cache_bytes=self.cache_bytes,
            offload=True,
        )
        return Scorer.from_parts(*resolve(settings, "hidden" if self.all_layers else "last"))

    @property
    def depth(self) -> int:
        if self.model is None:
            return self.scorer.source.depth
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
        if given or self.model is not None or self.user_tokenizer or self.user_forward_fn:
            scorer = self._own_scorer(given, home)
        else:
            scorer = self.scorer
            scorer.default_device = home
        raw = scorer.score_layers(examples, ranks)
        values = host_tensor(rescale(raw.values, self.baseline).T)  # [3, layers, examples]
        result: dict[str, Any] = {
            measure: side.squeeze() for measure, side in zip(MEASURES, values, strict=True)
        }
        if self.return_hash:
            weights = "idf" if self.idf else "no-idf"
            result["hash"] = f"{self.model_name_or_path}_L{self.num_layers}_{weights}"
        return result

    def _own_scorer(self, given: Tokenizes | None, home: torch.device) -> Scorer:
        model = self.model
        if model is None:
            with undisturbed_loading():
                model = load_model(self.scorer.source, self.depth)
        tokenizer = given
        if tokenizer is None and self.user_tokenizer is not None:
            tokenizer = own_tokenizer(self.user_tokenizer, model, self.max_length, self.truncation)
        elif tokenizer is None:
            tokenizer = replace(self, num_layers=0).scorer.pipeline.embedder.tokenizer
        device = torch.device(self.device or (device_of(model) if home.type == "cpu" else home))
        layers = self.depth + 1 if self.all_layers else 1
        encoder = OwnEncoder(
            model, self.user_forward_fn, tokenizer, self.num_layers, layers, device
        )
        settings = Settings(
            num_layers=layers - 1,
            idf=self.idf,
            device=str(device),
            cache_bytes=0,  # the user's model may be in training
            progress=bool(self.verbose),
        )
        definition = Definition(settings, self.name, "hidden", None, None)
        return Scorer.from_parts(definition, tokenizer=tokenizer, encoder=encoder)


class BERTScore(TextMetric):
    """torchmetrics' `BERTScore`: `compute` gives the precision, recall and F1 of each sentence.

    As there, the default is the model's last layer, and a text over `max_length` is an error
    unless `truncation=True`. `batch_size` and `num_threads` are accepted and change no score.
    """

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
        self._job = _Job.of(locals())

    def update(self, preds: Any, target: Any) -> None:
        """Check a batch and store its text."""
        examples = check_examples(preds, target)
        self._store(examples)

    def forward(self, preds: Any, target: Any) -> dict[str, Any]:
        """Store a batch, and return its own scores."""
        with self._tentatively(preds, target) as batch:
            return self._run(batch, self._ranks(self.dist_sync_on_step))

    def compute(self) -> dict[str, Any]:
        """The scores of all ranks' sentences, by rank and then in the order given."""
        return self._run(self.batches, self._compute_ranks())

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot the given results, or the means of this metric's."""
        if val is None:
            val = {name: side.mean() for name, side in self.compute().items() if name != "hash"}
        return super().plot(val, ax)

    def _run(self, batches: list[torch.Tensor], ranks: Ranks) -> dict[str, Any]:
        examples = self._gathered(batches, ranks)
        return self._job.run(examples, ranks, self.device)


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
    if isinstance(preds, Mapping) and isinstance(target, Mapping):
        sides = {"preds": preds, "target": target}
        given = given_rows(sides)
        preds, target = (
            [f"{name} {row}" for row in range(len(side["input_ids"]))]
            for name, side in sides.items()
        )
    result = job.run(check_examples(preds, target), Ranks(), torch.device("cpu"), given)
    if model is None:
        keep_loaded(job.scorer)
    return result
