"""What the public functions and constructors share: the settings as keywords, and their `repr`."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypedDict, TypeVar, cast

import torch

from torchbertscore.io.files import PathLike
from torchbertscore.settings import SETTING_NAMES, EncoderDtype, LongText, Settings, keywords_of
from torchbertscore.text.idf import IdfTable

P = ParamSpec("P")
T = TypeVar("T")

# The types that public signatures take. `Settings` holds paths and devices as strings.
Model = PathLike | Settings | None
Idf = bool | PathLike | IdfTable
Device = str | int | torch.device

# What bert-score, torchmetrics and transformers call our arguments.
_OTHER_NAMES = {
    "model_type": "model",
    "model_name_or_path": "model",
    "model_name": "model",
    "predictions": "preds",
    "cands": "preds",
    "references": "target",
    "refs": "target",
    "verbose": "progress",
    "truncation": "long_text",
    "use_auth_token": "token",
}


class SettingKeywords(TypedDict, total=False):
    """Each of the `Settings` but `model`, for `**settings: Unpack[SettingKeywords]`."""

    lang: str | None
    num_layers: int | None
    known_as: str | None
    revision: str | None
    idf: Idf
    rescale_with_baseline: bool
    baseline_path: PathLike | None
    long_text: LongText
    max_length: int | None
    device: Device | None
    encoder_dtype: EncoderDtype
    batch_tokens: int | None
    cache_bytes: int | None
    offload: bool | None
    progress: bool | None
    trust_remote_code: bool
    prefix_space: bool | None
    token: str | bool | None
    cache_dir: PathLike | None
    local_files_only: bool
    entailment: bool | PathLike
    support: bool | PathLike


def takes_settings(**own_defaults: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a function take a `Settings` as `model`, and `None` for any keyword's default.

    An unknown keyword raises with a hint. A `**settings` parameter receives every setting, with
    `own_defaults` in place of those of `Settings`, and `help` and argument parsers see each one.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = _spelled_out(inspect.signature(function), own_defaults)
        names, parameters = list(signature.parameters), signature.parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        place = names.index("model")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> T:
            for name in kwargs.keys() - names:
                raise TypeError(f"unknown setting {name!r}; {_hint(name, names)}")
            kwargs = {k: v for k, v in kwargs.items() if v is not None or k not in defaults}
            model = args[place] if place < len(args) else kwargs.get("model")
            if isinstance(model, Settings):
                given = {k: v for k, v in keywords_of(model).items() if v is not None}
                kwargs = given | kwargs | {"model": model.model}
                if place < len(args):
                    args = (*args[:place], kwargs.pop("model"), *args[place + 1 :])
            return function(*args, **(defaults | kwargs))

        vars(call)["__signature__"] = signature
        return call

    return decorate


def _spelled_out(signature: inspect.Signature, own_defaults: dict[str, Any]) -> inspect.Signature:
    *named, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return signature
    defaults = keywords_of(Settings()) | own_defaults
    for name, annotation in SettingKeywords.__annotations__.items():
        keyword = inspect.Parameter(name, last.KEYWORD_ONLY, annotation=annotation)
        named.append(keyword.replace(default=defaults[name]))
    return signature.replace(parameters=named)


def _hint(name: str, known: Sequence[str]) -> str:
    if name == "batch_size":
        return (
            "leave it out, since texts are batched by their tokens. To use less memory, lower "
            "batch_tokens, which is 2,048 on a CPU and 16,384 on a GPU"
        )
    ours = _OTHER_NAMES.get(name)
    if ours and ours not in known:
        return "this takes only settings, so pass the texts when you score or update"
    close = ours or next(iter(difflib.get_close_matches(name, known, 1, 0.7)), "")
    return f"did you mean {close!r}?" if close else f"use one of {SETTING_NAMES}"


def settings_among(model: Model, arguments: Mapping[str, Any]) -> Settings:
    """The settings among a function's `locals()` or its `**settings`."""
    given: dict[str, Any] = {name: arguments[name] for name in SETTING_NAMES[1:]} | {"model": model}
    return Settings(**given)


def repr_of(instance: object, ours: type, arguments: Mapping[str, Any]) -> str:
    """The model, and the arguments that differ from the defaults of our class's constructor."""
    parameters = inspect.signature(ours).parameters
    changed = (
        repr(value) if name == "model" else f"{name}={value!r}"
        for name, value in arguments.items()
        if value != parameters[name].default
    )
    return f"{type(instance).__name__}({', '.join(changed)})"


def uncompiled(function: T) -> T:
    """Keep `torch.compile` out of a function. torch's own decorator would hide its types."""
    return cast(T, torch.compiler.disable(function))
