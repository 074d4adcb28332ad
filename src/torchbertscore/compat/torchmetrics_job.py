"""torchmetrics' arguments in our terms."""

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
from torchbertscore.catalog.baselines import find_baselines
from torchbertscore.compat.own_model import OwnEncoder, device_of, own_tokenizer
from torchbertscore.compat.translation import (
    ValueAndOSError,
    ValueAndRuntimeError,
    as_tensor,
    raised_as,
)
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import depth_of, load_whole_model, open_model
from torchbertscore.inputs import Examples
from torchbertscore.notices import warn
from torchbertscore.scoring.engine import Engine, TextTooLongError
from torchbertscore.settings import MEASURES, Settings
from torchbertscore.text.tokenizer import Tokenizes

DEFAULT_MODEL = "roberta-large"


@dataclass
class Job:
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
    def of(cls, arguments: Mapping[str, Any], cache_bytes: int | None = None) -> "Job":
        return cls(**{name: arguments[name] for name in ARGUMENTS}, cache_bytes=cache_bytes)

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
        return str(self.model_name_or_path or DEFAULT_MODEL)

    @cached_property
    def engine(self) -> Engine:
        with raised_as(ValueAndOSError):
            files = open_model(Settings(self.name))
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
                values = as_tensor(engine.score_layers(examples, ranks), self.baseline)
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


ARGUMENTS = tuple(field.name for field in fields(Job) if field.name != "cache_bytes")
# The attribute of the metric that holds each argument. A metric's `device` is where it lives.
ATTRIBUTES = {name: "embedding_device" if name == "device" else name for name in ARGUMENTS}
