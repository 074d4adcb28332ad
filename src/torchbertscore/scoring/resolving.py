"""Filling in the settings that were left out, and checking them against a model's files."""

from dataclasses import replace
from typing import Any

from torchbertscore.catalog import models
from torchbertscore.encoder import ModelFiles
from torchbertscore.measures import measures_on
from torchbertscore.notices import warn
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
