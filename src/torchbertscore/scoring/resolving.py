"""Filling in the settings that were left out, and checking them against a model's files."""

import re
from dataclasses import replace
from typing import Any

from torchbertscore.catalog import models
from torchbertscore.encoder import ModelFiles
from torchbertscore.inputs import Examples
from torchbertscore.measures import measures_on
from torchbertscore.notices import warn
from torchbertscore.settings import Settings, default_model
from torchbertscore.text.idf import IdfTable
from torchbertscore.text.language import language_instead_of
from torchbertscore.text.tokenizer import Tokenizer

_SAMPLE = 16  # references, at most
_ENGLISH = re.compile(r"\b(?:the|and|with|that|this)\b", re.IGNORECASE)


def with_default_models(settings: Settings) -> Settings:
    if settings.model is None:
        lang = settings.lang or "en"
        settings = replace(settings, model=default_model(lang), lang=lang)
    defaults: dict[str, Any] = {
        measure.setting: models.default_nli(measure.setting)
        for measure in measures_on(settings)
        if measure.nli_labels and getattr(settings, measure.setting) is True
    }
    return replace(settings, **defaults)


def warn_of_nli_language(settings: Settings, encoder: str) -> None:
    lang = settings.lang or models.language_of(encoder)
    for setting in (measure.setting for measure in measures_on(settings) if measure.nli_labels):
        reads = models.nli_models().get(name := getattr(settings, setting))
        if lang and reads and lang.partition("-")[0] != reads:
            warn(
                f"{name} reads only {reads!r}, and the language is {lang!r}; set {setting} to "
                "an NLI model for that language"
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


def language_warning(examples: Examples, name: str) -> dict[str, str]:
    """What to say, by topic, if a sample of references is in a language that the model lacks."""
    knows = models.only_language_of(name)
    sample = [texts[0] for texts in examples.references[:: len(examples) // _SAMPLE + 1]]
    # Plainly English text need not wait for the model that tells languages.
    is_english = knows == "en" and 2 * sum(bool(_ENGLISH.search(t)) for t in sample) >= len(sample)
    if knows is None or is_english or not (found := language_instead_of(knows, sample)):
        return {}
    return {
        "language": f"the references seem to be in {found!r}, and {name} knows only "
        f"{knows!r}, so its scores are high and mean little; pass lang={found!r} and no model"
    }
