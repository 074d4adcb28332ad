"""Settings resolved against a model: a plain value that holds all that defines the score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbertscore.catalog import models
from torchbertscore.catalog.baselines import find_baselines
from torchbertscore.encoder.building import Output
from torchbertscore.encoder.location import checksum, is_folder
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.io.formats import digest
from torchbertscore.notices import warn
from torchbertscore.results.signature import make_signature
from torchbertscore.settings import Settings
from torchbertscore.text.idf import IdfTable
from torchbertscore.version import __version__


@dataclass(frozen=True)
class Definition:
    settings: Settings  # with the model, layer and length filled in
    name: str  # the model's, as the catalog spells it
    output: Output
    baseline: NDArray[np.float64] | None  # [layers, 3]
    idf: IdfTable | None

    @classmethod
    def resolve(cls, settings: Settings, files: ModelFiles, output: Output) -> "Definition":
        model = str(settings.model)
        is_local = is_folder(model)
        entry = models.find(settings.known_as or ("" if is_local else model))
        name = entry.name if entry else files.folder.name if is_local else model
        layer = _layer(settings, files, entry) if output == "last" else files.depth
        max_length = settings.max_length or files.max_length
        if max_length > files.max_length:
            raise ValueError(
                f"max_length is {max_length}, but {name} takes at most {files.max_length} "
                "tokens; long_text='window' scores longer texts"
            )
        baseline = None
        if settings.rescale_with_baseline:
            layers = range(layer if output == "last" else 0, layer + 1)
            known_name = entry.name if entry else model
            baseline = find_baselines(known_name, settings.lang, settings.baseline_path, layers)
        settings = replace(settings, num_layers=layer, max_length=max_length)
        return cls(settings, name, output, baseline, _idf_table(settings, files))

    @property
    def layers(self) -> int:
        """How many layers are scored."""
        return 1 if self.output == "last" else (self.settings.num_layers or 0) + 1

    @property
    def is_known(self) -> bool:
        """Whether `name` stands for the model of that name, and not for a folder's."""
        return bool(self.settings.known_as) or not is_folder(str(self.settings.model))

    @property
    def unrelated_f1(self) -> float | None:
        """The raw F1 of unrelated sentences, by the baseline in use or else the catalog's."""
        if self.baseline is not None:
            return float(self.baseline[-1, 2])
        known = self.catalog_baselines()
        row = known.get(self.settings.lang or "en") or next(iter(known.values()), None)
        return row[2] if row else None

    def catalog_baselines(self) -> dict[str, Sequence[float]]:
        """By language, the precision, recall and F1 of unrelated sentences at the scored layer."""
        tables = models.baselines(self.name) if self.is_known else {}
        layer = self.settings.num_layers or 0
        return {lang: rows[layer] for lang, rows in tables.items() if layer < len(rows)}

    def signature(self, files: ModelFiles, dtype: str, check: Mapping[str, str]) -> str:
        import transformers

        settings = self.settings
        idf = "references" if settings.idf else "no"
        if self.idf is not None:
            idf = digest([self.idf.documents, sorted(self.idf.frequencies.items())])
        baseline = "no"
        if self.baseline is not None:
            baseline = ",".join(f"{value:.8g}" for value in self.baseline[-1])
        prefix_space = None
        if files.vocabulary.changed_by(settings.prefix_space):
            prefix_space = "yes" if settings.prefix_space else "no"
        return make_signature(
            {
                "model": self.name,
                "layer": settings.num_layers if self.output == "last" else self.output,
                "idf": idf,
                "baseline": baseline,
                "long_text": settings.long_text,
                "max_length": settings.max_length,
                "tokenizer": "fast" if files.lacks_sentencepiece else None,
                "prefix_space": prefix_space,
                "weights": files.weights,
                "checksum": checksum(files.states),
                "config": files.config_digest,
                "tokenization": files.tokenizer_digest,
                **check,
                "revision": settings.revision,
                "dtype": dtype,
                "transformers": transformers.__version__,
                "torchbertscore": __version__,
            }
        )

    def to_plain(self) -> dict[str, Any]:
        """The values that a pickle holds, which `torch.load(weights_only=True)` can read.

        `trust_remote_code` must not be readable in that way, or a checkpoint could run code. It
        is stored as a `Settings` object, a class that `weights_only` refuses.
        """
        settings = vars(self.settings) | {"token": None, "trust_remote_code": False}
        return {
            "settings": settings | ({"idf": None} if self.settings.idf is self.idf else {}),
            "trust": Settings(trust_remote_code=True) if self.settings.trust_remote_code else None,
            "name": self.name,
            "output": self.output,
            "baseline": None if self.baseline is None else self.baseline.tolist(),
            "idf": self.idf and vars(self.idf) | {"frequencies": dict(self.idf.frequencies)},
        }

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Definition":
        table = IdfTable(**values["idf"]) if values["idf"] else None
        settings = values["settings"] | {
            "idf": values["settings"]["idf"] or table,
            "trust_remote_code": isinstance(values["trust"], Settings),
        }
        baseline = None if values["baseline"] is None else np.array(values["baseline"])
        return cls(Settings(**settings), values["name"], values["output"], baseline, table)


def _layer(settings: Settings, files: ModelFiles, entry: models.Entry | None) -> int:
    layer = settings.num_layers
    if layer is None and entry is not None:
        layer = entry.layer
    elif layer is None:
        layer = models.default_layer(files.depth)
        warn(
            f"{settings.model} has no tuned layer in the catalog, so layer {layer} of "
            f"{files.depth} is taken. Set num_layers or known_as, or find the best layer with "
            "`torchbertscore calibrate layer`"
        )
    if layer > files.depth:
        raise ValueError(
            f"num_layers is {layer}, but {settings.model} has {files.depth} layers; expected 0 "
            f"to {files.depth}"
        )
    return layer


def _idf_table(settings: Settings, files: ModelFiles) -> IdfTable | None:
    if isinstance(settings.idf, bool):
        return None
    table = IdfTable.load(settings.idf) if isinstance(settings.idf, str) else settings.idf
    if table.tokenizer != files.vocabulary.fingerprint:
        raise ValueError(
            f"the idf table was made with the tokenizer of {table.model}, and {settings.model} "
            "has another; make a new one with `torchbertscore calibrate idf`"
        )
    return table
