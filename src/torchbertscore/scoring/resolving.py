"""From settings to models: the defaults, the files, the checks against them, and the embedders."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torchbertscore.catalog import models
from torchbertscore.encoder import Encoder, ModelFiles, Output, open_model
from torchbertscore.measures import measures_on
from torchbertscore.notices import Once, warn
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.nli import NliModel, label_columns
from torchbertscore.settings import Settings, default_model
from torchbertscore.text.idf import IdfTable
from torchbertscore.text.tokenizer import Tokenizer


def with_default_models(settings: Settings) -> Settings:
    """The encoder and the NLI models for the language, where none is named."""
    if settings.model is None:
        lang = settings.lang or "en"
        settings = replace(settings, model=default_model(lang), lang=lang)
    language = settings.lang or models.only_language_of(settings.known_as or str(settings.model))
    defaults: dict[str, Any] = {}
    for setting in (measure.setting for measure in measures_on(settings) if measure.nli_labels):
        name = getattr(settings, setting)
        if name is True:
            defaults[setting] = models.default_nli(setting, language)
        elif language and (reads := models.only_language_of(name)) and reads != language[:2]:
            warn(
                f"{name} reads only {reads!r}, and the language is {language!r}; set {setting} to "
                "True, or to an NLI model for that language"
            )
    return replace(settings, **defaults)


def catalog_entry(settings: Settings, files: ModelFiles) -> models.Entry | None:
    """By the model's name, or for a folder by its files."""
    if settings.known_as or not files.is_local:
        return models.find(settings.known_as or str(settings.model))
    return models.copy_of(
        files.weights, lambda: [files.checksum, files.config_digest, files.tokenizer_digest]
    )


def layer(settings: Settings, files: ModelFiles, entry: models.Entry | None) -> int:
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


def tokenizer(settings: Settings, files: ModelFiles) -> Tokenizer:
    max_length = settings.max_length or files.max_length
    if max_length > files.max_length:
        raise ValueError(
            f"max_length is {max_length}, but {settings.model} takes at most {files.max_length} "
            "tokens at a time; long_text='window' scores longer texts"
        )
    vocabulary = files.vocabulary.with_prefix_space(settings.prefix_space)
    return Tokenizer(vocabulary, max_length, settings.long_text)


def idf_table(settings: Settings, files: ModelFiles) -> IdfTable | None:
    if isinstance(settings.idf, bool):
        return None
    table = IdfTable.load(settings.idf) if isinstance(settings.idf, str) else settings.idf
    if table.tokenizer != files.vocabulary.fingerprint:
        raise ValueError(
            f"the idf table was made with the tokenizer of {table.model}, and {settings.model} "
            "has another; make a new one with `torchbertscore calibrate idf`"
        )
    return table


def open_models(settings: Settings, before: Mapping[str, ModelFiles]) -> dict[str, ModelFiles]:
    """By the setting that names each. A folder of `before` is found again after a `chdir`."""
    labels = {m.setting: m.nli_labels for m in measures_on(settings) if m.nli_labels}
    found = {}
    for setting in ("model", *labels):
        name, old = getattr(settings, setting), before.get(setting)
        where = str(old.folder) if old and old.is_local else name
        revision = settings.revision if setting == "model" else None
        found[setting] = open_model(replace(settings, model=where, revision=revision))
        if setting in labels:
            label_columns(found[setting], labels[setting], f"{setting} is {name!r}")
    return found


def embedders(
    settings: Settings,
    files: Mapping[str, ModelFiles],
    output: Output,
    device: tuple[torch.device, str],
    once: Once,
) -> dict[str, Embedder]:
    """The encoder's and the NLI models', which share one cache. It loads no weights."""
    how = settings.encoder_dtype, device, bool(settings.offload)
    encoder = Encoder.of(files["model"], settings.num_layers or 0, output, *how)
    cache = ReferenceCache(settings.cache_bytes, on_host=bool(settings.offload))
    shared = cache, settings.batch_tokens or encoder.plan.batch_tokens, once
    built = {"encoder": Embedder(tokenizer(settings, files["model"]), encoder, *shared)}
    for measure in measures_on(settings):
        if nli := files.get(setting := measure.setting):
            built[setting] = NliModel(
                # As transformers tokenizes, which is how the model was trained.
                Tokenizer(nli.vocabulary.with_prefix_space(False), nli.max_length, "window"),
                Encoder.of(nli, nli.depth, "labels", *how, f"the NLI model for {setting}"),
                *shared,
                name=getattr(settings, setting),
                files=nli,
                columns=label_columns(nli, measure.nli_labels, setting),
                windows=settings.long_text != "truncate",
            )
    return built
