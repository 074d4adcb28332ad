"""What stands behind a `Scorer`: its definition, its model's files, and a pipeline per device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

from torchbertscore.catalog.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.distributed import Ranks
from torchbertscore.encoder.device import choose_device
from torchbertscore.encoder.encoder import Embeds
from torchbertscore.encoder.model_files import ModelFiles, open_model
from torchbertscore.inputs import Examples
from torchbertscore.matching.weights import Weighting
from torchbertscore.notices import collected_warnings
from torchbertscore.results.scores import Scores
from torchbertscore.scoring import entailment, support
from torchbertscore.scoring.assembly import build_pipeline, resolve
from torchbertscore.scoring.finishing import language_warning, scores_of
from torchbertscore.scoring.pipeline import LayerScores, Pipeline
from torchbertscore.text.tokenizer import Tokenizes

_last_used: list["Engine"] = []


class Engine:
    """Scores checked examples. A given tokenizer or encoder takes the place of the model's own.

    A shallow copy shares the pipelines, and so the cache, but may follow another device.
    """

    def __init__(
        self,
        definition: Definition,
        files: ModelFiles | None = None,
        *,
        tokenizer: Tokenizes | None = None,
        encoder: Embeds | None = None,
    ) -> None:
        self.definition = definition
        self.default_device: torch.device | None = None  # where an owning metric lives
        self._files, self._given = files, (tokenizer, encoder)
        self._pipelines: dict[tuple[torch.device, ModelFiles | None], Pipeline] = {}

    @property
    def device(self) -> torch.device:
        return choose_device(self.definition.settings.device, self.default_device)[0]

    @property
    def files(self) -> ModelFiles:
        """The model's files as they are now, or as they were when the weights loaded."""
        if self._files is None:  # a pickle finds this machine's copy of the model
            self._files = open_model(self.definition.settings)
        elif not self._is_loaded() and self._files.has_changed():
            self.definition, self._files = resolve(self.definition.settings, self.definition.output)
        return self._files

    def _is_loaded(self) -> bool:
        pipelines = list(self._pipelines.items())
        return any(files == self._files and p.embedder.is_loaded for (_, files), p in pipelines)

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline on the current device. Making one loads no weights."""
        device = choose_device(self.definition.settings.device, self.default_device)
        key = device[0], None if all(self._given) else self.files
        if key not in self._pipelines:
            built = build_pipeline(self.definition, key[1], device, *self._given)
            self._pipelines.setdefault(key, built)  # another thread may have been quicker
        return self._pipelines[key]

    def signature(self, dtype: str | None = None) -> str:
        """Of scores that were computed in `dtype`, which by default is the planned one."""
        pipeline, nli = self.pipeline, {}
        if pipeline.checker:
            formula = f"{entailment.FORMULA_VERSION},{self.definition.unrelated_f1 or 0:.8g}"
            nli = {"nli": pipeline.checker.identity, "formula": formula}
        if pipeline.support:
            nli["support"] = f"{pipeline.support.nli.identity},{support.FORMULA_VERSION}"
            nli["sentencex"] = version("sentencex")
        files = self.files
        return self.definition.signature(files, dtype or pipeline.dtype, nli)

    def score(self, examples: Examples, ranks: Ranks) -> Scores:
        """Score together with the other ranks. An id counts once."""
        notes = {"ids": message} if (message := examples.repeated_ids_warning()) else {}
        examples, pipeline = examples.by_id(), self.pipeline
        notes |= examples.leftover_warnings() | language_warning(examples, self.definition)
        with collected_warnings() as warned:
            found = pipeline.score_across(examples, ranks)
            for topic, message in notes.items():
                pipeline.once.warn(topic, message)
        signature = self.signature(found.dtype)
        scores = scores_of(examples, found, self.definition, pipeline.embedder, signature)
        return replace(scores, warnings=tuple(warned))

    def score_layers(
        self, examples: Examples, ranks: Ranks, weighting: Weighting | None = None
    ) -> LayerScores:
        """Precision, recall and F1 alone, at each scored layer."""
        weighting = weighting or self.pipeline.weighting
        pipeline = replace(self.pipeline, weighting=weighting, checker=None, support=None)
        raw = pipeline.score_across(examples, ranks)
        return raw._replace(values=rescale(raw.values, self.definition.baseline))

    def load(self) -> None:
        """Load and check the encoder and the NLI models now. No other rank takes part."""
        for embedder in self.pipeline.embedders:
            embedder.load()

    @contextmanager
    def keep_weights(self) -> Iterator[None]:
        """Offloaded weights are uploaded at most once in the block, and then freed."""
        with ExitStack() as stack:
            for embedder in self.pipeline.embedders:
                stack.enter_context(embedder.keep_weights())
            yield

    def keep_loaded(self) -> None:
        """Keep the encoder in memory until another engine's takes its place."""
        _last_used[:] = [self]

    def shown_settings(self) -> dict[str, Any]:
        """For a `repr`: without the token, and without a length that is the model's own limit."""
        settings = dict(vars(self.definition.settings))
        if self._files is not None and settings["max_length"] == self._files.max_length:
            del settings["max_length"]
        return settings
