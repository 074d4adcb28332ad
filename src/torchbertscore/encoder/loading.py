"""Loading the weights of an encoder, and cutting it after a layer."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbertscore.encoder.source import Source

_UNUSED = ("pooler", "decoder", "position_ids")


def load_model(source: Source, num_layers: int) -> Any:
    """transformers' own encoder, in float32 on the CPU, with its first `num_layers` layers."""
    import transformers

    is_t5 = source.family.sentencepiece == "t5"
    loader: Any = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    dtype = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    options: dict[str, Any] = {dtype: torch.float32, "trust_remote_code": source.trust_remote_code}
    if source.config.model_type == "big_bird":
        # It would switch to this for good at the first short text, so order would matter.
        options["attention_type"] = "original_full"
    try:
        model, report = loader.from_pretrained(
            source.folder, weights_only=True, output_loading_info=True, **options
        )
    except Exception as error:  # safetensors, pickle and torch each raise their own
        raise ValueError(f"the weights in {source.folder} do not load: {error}") from error
    if is_t5 or (hasattr(model, "encoder") and hasattr(model, "decoder")):
        model = model.encoder
    computed = ("embed_positions",) if source.config.model_type == "pegasus" else ()
    missing = [k for k in report["missing_keys"] if not any(p in k for p in _UNUSED + computed)]
    if missing:
        raise ValueError(
            f"the weights in {source.folder} lack {len(missing)} tensors of the encoder, such as "
            f"{min(missing)}, which would be random"
        )
    _cut(model, source, num_layers)
    model.config.use_cache = False
    return model.eval().requires_grad_(False)


def is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def find_final_norm(model: Any, inputs: dict[str, Tensor]) -> nn.Module | None:
    """The norm after the last layer, if there is one: its output is the model's."""
    outputs: dict[nn.Module, Tensor] = {}
    hooks = [
        module.register_forward_hook(lambda norm, _, output: outputs.update({norm: output}))
        for name, module in model.named_modules()
        if "Norm" in type(module).__name__ and _is_outside_layers(name)
    ]
    try:
        last = model(**inputs)[0].flatten()
    finally:
        for hook in hooks:
            hook.remove()
    return next((norm for norm, out in outputs.items() if torch.equal(out.flatten(), last)), None)


def _is_outside_layers(name: str) -> bool:
    return not any(part.isdigit() for part in name.split("."))


def _cut(model: Any, source: Source, num_layers: int) -> None:
    if source.config.model_type == "albert":  # one layer, run many times
        model.encoder.config.num_hidden_layers = num_layers
        return
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) == source.depth
        and _is_outside_layers(name)
    ]
    if source.config.model_type == "xlm":  # a list for each part of a layer
        model.n_layers = num_layers
    elif len(stacks) != 1 and num_layers < source.depth:
        raise ValueError(
            f"cannot tell the layers of a {source.config.model_type} model apart, so it can only "
            f"run whole: pass num_layers={source.depth}"
        )
    for stack in stacks:
        del stack[num_layers:]
