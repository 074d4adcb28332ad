"""From settings to a definition, and from a definition to the pipeline on a device."""

from dataclasses import replace
from typing import Any

import torch

from torchbertscore.catalog import models
from torchbertscore.definition import Definition
from torchbertscore.encoder.building import Output, Recipe
from torchbertscore.encoder.device import Plan, check_device, plan_for
from torchbertscore.encoder.encoder import Embeds
from torchbertscore.encoder.model_files import ModelFiles, open_model
from torchbertscore.encoder.precision.dtypes import NLI_BOUNDS
from torchbertscore.matching.weights import Frequencies, weighting_for
from torchbertscore.notices import warn
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.nli import LABELS, NliModel, nli_tokenizer, open_nli
from torchbertscore.scoring.pipeline import Pipeline
from torchbertscore.scoring.support import Support
from torchbertscore.settings import Settings, default_model
from torchbertscore.text.tokenizer import Tokenizer, Tokenizes


def resolve(settings: Settings, output: Output = "last") -> tuple[Definition, ModelFiles]:
    """Find the model, and check the settings against it and against this machine."""
    if settings.model is None:
        lang = settings.lang or "en"
        settings = replace(settings, model=default_model(lang), lang=lang)
    defaults: dict[str, Any] = {
        k: models.default_nli(k) for k in LABELS if getattr(settings, k) is True
    }
    settings = replace(settings, **defaults)
    if settings.device is not None:
        check_device(settings.device, settings.encoder_dtype)
    files = open_model(settings)
    definition = Definition.resolve(settings, files, output)
    _tokenizer(definition.settings, files)
    _check_nli_models(definition)
    return definition, files


def _check_nli_models(definition: Definition) -> None:
    settings = definition.settings
    lang = settings.lang or models.language_of(definition.name)
    for setting in LABELS:
        if name := getattr(settings, setting):
            open_nli(settings, setting)
            reads = models.nli_models().get(name)
            if lang and reads and lang.partition("-")[0] != reads:
                warn(
                    f"{name} reads only {reads!r}, and the language is {lang!r}; set {setting} to "
                    "an NLI model for that language"
                )
    if settings.entailment and definition.unrelated_f1 is None:
        warn(
            f"{definition.name} has no baseline, so checked_f1 uses its raw F1, whose narrow range "
            "gives the NLI model more weight; make one with `torchbertscore calibrate baseline`"
        )


def build_pipeline(
    definition: Definition,
    files: ModelFiles | None,
    device: tuple[torch.device, str],
    tokenizer: Tokenizes | None = None,
    encoder: Embeds | None = None,
) -> Pipeline:
    """It loads no weights. With both a tokenizer and an encoder given, it needs no model files.

    `device` comes with the reason for which it was chosen.
    """
    settings = definition.settings
    batch_tokens = settings.batch_tokens or Plan(device[0]).batch_tokens

    def recipe(files: ModelFiles, layers: int, output: Output, dtype: str) -> Recipe:
        family = files.family
        if output == "labels":
            family = replace(family, measured=family.measured.intersection(NLI_BOUNDS))
        plan = plan_for(device, dtype, family, files.config, files.runs_own_code)
        return Recipe(files, layers, output, plan)

    def embedder(tokenizer: Tokenizes, model: Recipe | Embeds, cache_bytes: int) -> Embedder:
        cache = ReferenceCache(cache_bytes, on_host=bool(settings.offload))
        return Embedder(tokenizer, model, cache, batch_tokens, bool(settings.offload))

    model: Recipe | Embeds | None = encoder
    if files is not None:
        tokenizer = tokenizer or _tokenizer(settings, files)
        layers = settings.num_layers or 0
        model = model or recipe(files, layers, definition.output, settings.encoder_dtype)
    assert tokenizer is not None and model is not None
    main = embedder(tokenizer, model, settings.cache_bytes)

    def nli_model(setting: str) -> NliModel:
        nli = open_nli(settings, setting)
        # A dtype that is named is meant for the encoder, and may not suit a classifier.
        wanted = settings.encoder_dtype
        dtype = wanted if wanted in ("float32", "fastest") else "auto"
        reader = embedder(nli_tokenizer(nli), recipe(nli, nli.depth, "labels", dtype), 0)
        reader.name = f"the NLI model for {setting}"
        return NliModel(getattr(settings, setting), nli, LABELS[setting], reader, main.cache)

    checker, support = nli_model("entailment") if settings.entailment else None, None
    if settings.support:
        assert isinstance(tokenizer, Tokenizer)
        cutting, windowing = (replace(tokenizer, long_text=way) for way in ("truncate", "window"))
        support = Support(main, nli_model("support"), cutting, windowing)
    idf = definition.idf
    table = None if idf is None else Frequencies(idf.documents, idf.frequencies)
    weighting = None if settings.idf is True else weighting_for(tokenizer, table)
    return Pipeline(main, definition.layers, weighting, settings.progress, checker, support)


def _tokenizer(settings: Settings, files: ModelFiles) -> Tokenizer:
    vocabulary = files.vocabulary.with_prefix_space(settings.prefix_space)
    return Tokenizer(vocabulary, settings.max_length or 0, settings.long_text)
