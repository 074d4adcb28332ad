"""Settings resolved against a model: all that defines the score, checked before any work."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore import catalog
from torchbertscore.baselines import find_baselines
from torchbertscore.cache import ReferenceCache
from torchbertscore.encoder.building import Output, Recipe, shared_encoder
from torchbertscore.encoder.location import is_folder
from torchbertscore.encoder.precision import choose_dtype
from torchbertscore.encoder.source import Source, open_source
from torchbertscore.engine import Engine, default_batch_tokens
from torchbertscore.idf import IdfTable
from torchbertscore.notices import warn
from torchbertscore.pipeline import Pipeline
from torchbertscore.settings import Settings
from torchbertscore.signature import digest, make_signature
from torchbertscore.tokens import Tokenizer
from torchbertscore.version import __version__
from torchbertscore.weighting import Frequencies, weighting_for


@dataclass
class Definition:
    settings: Settings  # with the model, layer and length filled in
    name: str
    output: Output
    baseline: NDArray[np.float64] | None  # [layers, 3]
    idf: IdfTable | None

    @classmethod
    def resolve(cls, settings: Settings, output: Output = "last") -> "Definition":
        model = str(settings.model)
        source = open_source(model, settings.revision, settings.trust_remote_code)
        is_local = is_folder(model)
        entry = catalog.find(settings.known_as or ("" if is_local else model))
        name = entry.name if entry else source.folder.name if is_local else model
        layer = _layer(settings, source, entry) if output == "last" else source.depth
        max_length = settings.max_length or source.max_length
        if max_length > source.max_length:
            raise ValueError(
                f"max_length is {max_length}, but {name} takes at most {source.max_length} "
                "tokens; long_text='window' scores longer texts"
            )
        baseline = None
        if settings.rescale_with_baseline:
            layers = range(layer if output == "last" else 0, layer + 1)
            known_name = entry.name if entry else model
            baseline = find_baselines(known_name, settings.lang, settings.baseline_path, layers)
        settings = replace(settings, num_layers=layer, max_length=max_length)
        definition = cls(settings, name, output, baseline, _idf_table(settings, source))
        definition.source = source
        definition.tokenizer  # noqa: B018 (checks max_length)
        if settings.device is not None:
            definition.dtype(torch.device(settings.device))
        return definition

    def __getstate__(self) -> dict[str, object]:
        # A pickle may be opened on another machine, which finds its own copy of the model.
        return {k: v for k, v in vars(self).items() if k not in ("source", "tokenizer")}

    @cached_property
    def source(self) -> Source:
        settings = self.settings
        return open_source(str(settings.model), settings.revision, settings.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        settings = self.settings
        return Tokenizer(self.source.vocabulary, settings.max_length or 0, settings.long_text)

    def dtype(self, device: torch.device) -> str:
        width = getattr(self.source.config, "hidden_size", 0)
        return choose_dtype(self.settings.encoder_dtype, device, self.source.family, width)

    def _engine(self, device: torch.device, dtype: str, cache_bytes: int) -> Engine:
        recipe = Recipe(self.source, self.settings.num_layers or 0, self.output, dtype, device)
        return Engine(
            self.tokenizer,
            lambda: shared_encoder(recipe),
            ReferenceCache(cache_bytes, on_host=self.settings.offload),
            self.settings.batch_tokens or default_batch_tokens(device),
            self.settings.offload,
        )

    def pipeline(self, device: torch.device) -> Pipeline:
        settings = self.settings
        frequencies = Frequencies(self.idf.documents, self.idf.frequencies) if self.idf else None
        return Pipeline(
            self._engine(device, self.dtype(device), settings.cache_bytes),
            cache(lambda: self._engine(device, "float32", cache_bytes=0)),
            1 if self.output == "last" else self.source.depth + 1,
            None if settings.idf is True else weighting_for(self.tokenizer, frequencies),
            settings.progress,
        )

    def colour_floor(self) -> float:
        """About the similarity of unrelated tokens, on the scale of the scores."""
        if self.baseline is not None:
            return 0.0
        known = catalog.baselines(self.name)
        rows = known.get(self.settings.lang or "en") or next(iter(known.values()), [])
        layer = self.settings.num_layers or 0
        return rows[layer][2] if layer < len(rows) else 0.3

    def signature(self, device: torch.device) -> str:
        import transformers

        settings, source = self.settings, self.source
        idf = "references" if settings.idf else "no"
        if self.idf is not None:
            idf = digest([self.idf.documents, sorted(self.idf.frequencies.items())])
        baseline = "no"
        if self.baseline is not None:
            baseline = ",".join(f"{value:.8g}" for value in self.baseline[-1])
        return make_signature(
            {
                "model": self.name,
                "layer": settings.num_layers if self.output == "last" else self.output,
                "idf": idf,
                "baseline": baseline,
                "long_text": settings.long_text,
                "max_length": settings.max_length,
                "tokenizer": "fast" if source.lacks_sentencepiece else None,
                "weights": source.weights,
                "revision": settings.revision,
                "dtype": self.dtype(device),
                "transformers": transformers.__version__,
                "torchbertscore": __version__,
            }
        )


def _layer(settings: Settings, source: Source, entry: catalog.Entry | None) -> int:
    layer = settings.num_layers
    if layer is None and entry is not None:
        layer = entry.layer
    elif layer is None:
        layer = catalog.default_layer(source.depth)
        warn(
            f"{settings.model} has no tuned layer in the catalog, so layer {layer} of "
            f"{source.depth} is taken. Set num_layers or known_as, or find the best layer with "
            "`torchbertscore calibrate layer`"
        )
    if layer > source.depth:
        raise ValueError(
            f"num_layers is {layer}, but {settings.model} has {source.depth} layers; expected 0 "
            f"to {source.depth}"
        )
    return layer


def _idf_table(settings: Settings, source: Source) -> IdfTable | None:
    if isinstance(settings.idf, bool):
        return None
    table = IdfTable.load(settings.idf) if isinstance(settings.idf, str) else settings.idf
    if table.tokenizer != source.vocabulary.fingerprint:
        raise ValueError(
            f"the idf table was made with the tokenizer of {table.model}, and {settings.model} "
            "has another; make a new one with `torchbertscore calibrate idf`"
        )
    return table
