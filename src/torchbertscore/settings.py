"""The settings of a scorer, checked once."""

import difflib
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from torchbertscore import catalog
from torchbertscore.choices import ENCODER_DTYPES, LONG_TEXT, check_choice
from torchbertscore.idf import IdfTable


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `BERTScore`, `Scorer` and `bert_score`.

    Their `.settings` holds the values in force, with the model, layer and length filled in.

    Attributes:
        model: A hub name, short or with its organisation, or a folder. Default: the model for
            `lang`.
        lang: A language code, which picks the model and the baseline. Default: `"en"`, where
            `model` is absent too.
        num_layers: How many layers to keep. Default: the catalog's tuned layer, or else three
            quarters of the model's depth, with a warning.
        known_as: The catalog name that a folder is a copy of, so that its layer and baselines
            apply.
        revision: The hub revision.
        idf: `True` weighs tokens by their rarity among all references of all ranks. An
            `IdfTable`, or the path of one, fixes the weights.
        rescale_with_baseline: Rescale so that unrelated sentences score about 0.
        baseline_path: A baseline file to use in place of the catalog's.
        long_text: What to do with a text over `max_length`: `"truncate"`, `"window"` (up to
            32,768 tokens) or `"error"`.
        max_length: The most tokens in one pass of the encoder, special tokens included.
            Default: the model's limit.
        device: Where the encoder runs. Default: where the metric lives; for `Scorer`, CUDA, else
            MPS, else the CPU. Given explicitly, it outlasts `.to()`.
        encoder_dtype: The arithmetic of the linear layers: `"auto"`, `"float32"`, `"float16"`,
            `"float16-plain"`, `"bfloat16"`, `"int8"` or `"fastest"`.
        batch_tokens: The tokens in one pack, which bounds working memory. Default: 2,048 on a
            CPU and 16,384 on an accelerator.
        cache_bytes: The budget of the reference cache, on each rank. 0 turns it off.
        offload: Keep the encoder and the cache in host memory between calls. Default: on in
            `BERTScore`, off in `Scorer`.
        progress: Show a progress bar on rank 0. Default: only on a terminal or in a notebook,
            for work that takes over two seconds.
        trust_remote_code: Let a model run its own Python code.
    """

    model: str | None = None
    lang: str | None = None
    num_layers: int | None = None
    known_as: str | None = None
    revision: str | None = None
    idf: bool | str | IdfTable = False
    rescale_with_baseline: bool = False
    baseline_path: str | None = None
    long_text: str = "truncate"
    max_length: int | None = None
    device: str | None = None
    encoder_dtype: str = "auto"
    batch_tokens: int | None = None
    cache_bytes: int = 2**30
    offload: bool = False
    progress: bool | None = None
    trust_remote_code: bool = False


SETTING_NAMES = tuple(field.name for field in fields(Settings))


def check_settings(given: Mapping[str, Any]) -> Settings:
    """Settings from a user's arguments. `None` stands for the default, as YAML's `null` does."""
    for name in given:
        if name not in SETTING_NAMES:
            close = difflib.get_close_matches(name, SETTING_NAMES, n=1, cutoff=0.5)
            advice = f"did you mean {close[0]!r}?" if close else f"use one of {SETTING_NAMES}"
            raise TypeError(f"unknown setting {name!r}; {advice}")
    values = {name: _check(name, value) for name, value in given.items() if value is not None}
    if "model" not in values:
        if "known_as" in values:
            raise ValueError("known_as says what `model` is a copy of, but no model was given")
        values["model"] = catalog.model_for(values.setdefault("lang", "en"))
    if "baseline_path" in values and not values.get("rescale_with_baseline"):
        raise ValueError("baseline_path has no effect without rescale_with_baseline=True")
    return Settings(**values)


def _check(name: str, value: Any) -> Any:
    match name:
        case "lang":
            return _language(value)
        case "device":
            return _device(value)
        case "long_text":
            return check_choice(name, value, LONG_TEXT)
        case "encoder_dtype":
            return check_choice(name, str(value).removeprefix("torch."), ENCODER_DTYPES)
        case "num_layers" | "cache_bytes":
            return check_count(name, value, least=0)
        case "max_length" | "batch_tokens":
            return check_count(name, value, least=1)
        case "rescale_with_baseline" | "offload" | "progress" | "trust_remote_code":
            if not isinstance(value, bool):
                raise TypeError(f"{name} is {value!r}; expected True or False")
            return value
        case "idf" if isinstance(value, bool | IdfTable):
            return value
    if not isinstance(value, str | os.PathLike):
        expected = "True, False, an IdfTable or its path" if name == "idf" else "a name or a path"
        raise TypeError(f"{name} is of type {type(value).__name__}; expected {expected}")
    text = os.fspath(value)
    if not text.strip():
        raise ValueError(f"{name} is empty")
    if name == "known_as" and catalog.find(text) is None:
        raise ValueError(f"known_as is {text!r}, which is not in the catalog")
    return text


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, float) and value.is_integer():  # YAML's 2e9
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return operator.index(value)


def _language(value: Any) -> str:
    if value is False:  # YAML reads Norwegian's code, `no`, as a boolean
        return "no"
    code = value.lower().replace("_", "-") if isinstance(value, str) else ""
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z0-9]+)*", code):
        raise ValueError(f"lang is {value!r}; expected a language code such as 'en' or 'zh'")
    return code if code == "en-sci" else code.partition("-")[0]


def _device(value: Any) -> str:
    try:
        device = torch.device(f"cuda:{value}" if isinstance(value, int) else value)
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {value!r}; expected 'cpu', 'cuda', 'cuda:1' or such") from None
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if backend and hasattr(backend, "device_count") else 0
    if (device.index or 0) >= count:
        raise ValueError(f"device is {value!r}, but torch sees {count} {device.type} devices")
    return str(device)
