"""The settings of a scorer, and their checks. The command line imports this without torch."""

import inspect
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, fields
from typing import Any, Literal, TypeVar, cast, get_args

from torchbertscore.catalog import models
from torchbertscore.io.formats import Record
from torchbertscore.measures import EXTRA_MEASURES, measure_names
from torchbertscore.notices import warn
from torchbertscore.text.idf import IdfTable

T = TypeVar("T")

Measure = Literal["precision", "recall", "f1", "checked_f1", "support"]
LongText = Literal["truncate", "window", "error"]
EncoderDtype = Literal["auto", "float32", "float16", "float16-plain", "bfloat16", "int8", "fastest"]

MEASURES: tuple[Measure, ...] = ("precision", "recall", "f1")  # those that every score has
LONG_TEXT: tuple[LongText, ...] = get_args(LongText)
ENCODER_DTYPES: tuple[EncoderDtype, ...] = get_args(EncoderDtype)

# The ISO 639-2 and 639-3 codes of the languages that have a model of their own.
_TWO_LETTER_CODES = {"eng": "en", "tur": "tr", "zho": "zh", "chi": "zh", "cmn": "zh"}


class _Token:
    """Reads the hub token from its slot, where `vars`, `asdict` and loggers do not look."""

    def __get__(self, settings: object, owner: type) -> Any:
        return getattr(settings, "_token", None)


_TOKEN: Any = _Token()


@dataclass(frozen=True)
class Settings(Record):
    """The keyword arguments that `BERTScore`, `Scorer` and `bert_score` share.

    Their `.settings` holds the values in force, with the model, layer and length filled in. Pass
    it in place of `model` to make another with the same settings. `None` stands for the default
    everywhere, as YAML's `null` does.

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
        long_text: What to do with a text over `max_length`: `"window"` scores all of it, up to
            32,768 tokens. `"truncate"` cuts it, as bert-score does, and `"error"` refuses it.
        max_length: The most tokens in one pass of the encoder, special tokens included.
            Default: the model's limit.
        device: Where the encoder runs. Default: the metric's or its trainer's device; for `Scorer`,
            CUDA, else MPS, else the CPU. Given explicitly, it outlasts `.to()`.
        encoder_dtype: The arithmetic of the linear layers.
        batch_tokens: The tokens in one pass of the encoder, which bounds working memory. Default:
            2,048 on a CPU and 16,384 on an accelerator.
        cache_bytes: The budget of the cache, on each rank: in host memory with `offload`, and
            else on the device. 0 turns it off.
        offload: Keep the encoder and the cache in host memory between calls. Default: on in
            `BERTScore` and `bert_score`, and off in `Scorer` and `BERTScoreReward`.
        progress: Show a progress bar on rank 0. Default: only on a terminal or in a notebook,
            for work that takes over two seconds.
        trust_remote_code: Let a model run its own Python code.
        prefix_space: Whether a byte-level tokenizer, such as RoBERTa's, gets a space before the
            text. Default: as in the paper's code for that family.
        token: A hub token, for a private or gated model. It is never shown or stored, and `vars`
            and `dataclasses.asdict` leave it out.
        cache_dir: Where the hub's files are cached. Default: where transformers caches them.
        local_files_only: Never ask the hub, and fail if the model is not in the cache.
        entailment: Also check each prediction against its best reference with an NLI model, for
            the measure `checked_f1`. `True` takes the default model, which reads English. Or name
            a model or a folder.
        support: Also score how far each prediction's source supports it, for the measure
            `support`. It takes an NLI model as `entailment` does, and needs `sources`.
    """

    __slots__ = ("_token",)

    model: str | None = None
    lang: str | None = None
    num_layers: int | None = None
    known_as: str | None = None
    revision: str | None = None
    idf: bool | str | IdfTable = False
    rescale_with_baseline: bool = False
    baseline_path: str | None = None
    long_text: LongText = "window"
    max_length: int | None = None
    device: str | None = None
    encoder_dtype: EncoderDtype = "auto"
    batch_tokens: int | None = None
    cache_bytes: int = 2**30
    offload: bool | None = None
    progress: bool | None = None
    trust_remote_code: bool = False
    prefix_space: bool | None = None
    token: InitVar[str | bool | None] = _TOKEN
    cache_dir: str | None = None
    local_files_only: bool = False
    entailment: bool | str = False
    support: bool | str = False

    def __post_init__(self, token: str | bool | None) -> None:
        object.__setattr__(self, "_token", None if token is None else _check("token", token))
        for setting in fields(self):
            value = getattr(self, setting.name)
            checked = setting.default if value is None else _check(setting.name, value)
            object.__setattr__(self, setting.name, checked)
        if self.known_as and not self.model:
            raise ValueError("known_as says what `model` is a copy of, but no model was given")
        if self.baseline_path and not self.rescale_with_baseline:
            raise ValueError("baseline_path has no effect without rescale_with_baseline=True")

    def _restore_values(self, values: dict[str, Any]) -> None:
        values.pop("token", None)  # older releases stored None under this name
        vars(self).update(values)


SETTING_NAMES = tuple(inspect.signature(Settings).parameters)


def keywords_of(settings: Settings) -> dict[str, Any]:
    """Every setting by its name. Unlike `vars`, it includes the hub token."""
    return {name: getattr(settings, name) for name in SETTING_NAMES}


def check_choice(name: str, value: object, choices: Sequence[T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def check_measure(measure: object, settings: Settings) -> Measure:
    name = check_choice("measure", measure, measure_names())
    if (extra := EXTRA_MEASURES.get(name)) and not extra.is_on(settings):
        raise ValueError(f"measure={name!r} needs the setting {extra.setting}=True")
    return cast(Measure, name)


def check_confidence(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"confidence is {value!r}; expected a number between 0 and 1")
    return value


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, float) and value.is_integer():  # YAML's 2e9
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return operator.index(value)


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
        case "model" | "known_as" | "revision" | "baseline_path" | "cache_dir":
            return _name(name, value, "a name or a path")
        case "idf" if isinstance(value, bool | IdfTable):
            return value
        case "idf":
            return _name(name, value, "True, False, an IdfTable or its path")
        case _ if any(name == measure.setting for measure in EXTRA_MEASURES.values()):
            return value if isinstance(value, bool) else _name(name, value, "a bool or a model")
        case "token":
            return value if isinstance(value, bool) else _name(name, value, "a string")
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return value


def _name(name: str, value: Any, expected: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected {expected}")
    text = str(os.fspath(value))
    if not text.strip():
        raise ValueError(f"{name} is empty")
    if name == "known_as" and models.find(text) is None:
        raise ValueError(f"known_as is {text!r}, which is not in the catalog")
    return text


def _language(value: Any) -> str:
    if value is False:  # YAML reads Norwegian's code, `no`, as a boolean
        return "no"
    code = value.lower().replace("_", "-") if isinstance(value, str) else ""
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z0-9]+)*", code):
        raise ValueError(f"lang is {value!r}; expected a language code such as 'en' or 'zh'")
    return code if code == "en-sci" else code.partition("-")[0]


def default_model(lang: str) -> str:
    model = models.model_for(lang)
    if short := _TWO_LETTER_CODES.get(lang):
        warn(
            f"lang={lang!r} picks the multilingual {model}. For {models.model_for(short)}, the "
            f"usual model for that language, pass lang={short!r}"
        )
    return model


def _device(value: Any) -> str:
    import torch

    try:
        return str(torch.device(f"cuda:{value}" if isinstance(value, int) else value))
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {value!r}; expected 'cpu', 'cuda', 'cuda:1' or such") from None
