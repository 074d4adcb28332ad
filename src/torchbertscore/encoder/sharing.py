"""The encoders of a process. Each is proven on its device, built once, and shared."""

import threading
from dataclasses import replace
from functools import lru_cache
from weakref import WeakValueDictionary

from torch import Tensor

from torchbertscore.encoder import proof
from torchbertscore.encoder.building import Recipe, build, calibration_texts
from torchbertscore.encoder.device import Plan, release_memory
from torchbertscore.encoder.encoder import Encoder
from torchbertscore.encoder.isolation import undisturbed_loading
from torchbertscore.encoder.loading import CannotCutError
from torchbertscore.encoder.precision.dtypes import BOUNDS
from torchbertscore.notices import warn
from torchbertscore.text.tokenizer import Ids

_encoders: WeakValueDictionary[Recipe, Encoder] = WeakValueDictionary()
_lock = threading.Lock()


def shared_encoder(recipe: Recipe) -> Encoder:
    """One encoder for all who ask for the same, freed when the last of them drops it."""
    with _lock:
        encoder = _encoders.get(recipe)
        if encoder is None:
            with undisturbed_loading():
                encoder = _encoders[recipe] = build(replace(recipe, plan=_proven_plan(recipe)))
            _warn_of_dtype(recipe, encoder.plan)
        return encoder


def _proven_plan(recipe: Recipe) -> Plan:
    """The first plan, from the recipe's down, under which the first layers are right."""
    plan = recipe.plan
    if not plan.is_accelerated:
        return plan
    sample = replace(recipe, num_layers=min(max(1, recipe.num_layers), proof.LAYERS), plan=Plan())
    try:
        texts, expected = _on_the_cpu(sample)
    except CannotCutError:
        sample = replace(recipe, plan=Plan())
        texts, expected = _on_the_cpu(sample)
    while plan.is_accelerated and (
        fault := proof.fault_of(plan, lambda p: build(replace(sample, plan=p)), texts, expected)
    ):
        plan = plan.stepped_down(fault)
    release_memory(recipe.plan.device)
    if not plan.is_accelerated:  # the device was at fault, so the CPU may use the fast forward
        plan = plan.changed(recipe.plan.reasons["forward"], forward=recipe.plan.forward)
    return plan


@lru_cache(maxsize=2)
def _on_the_cpu(sample: Recipe) -> tuple[list[Ids], list[Tensor]]:
    """The proof's texts, and what transformers' own forward makes of them in float32."""
    files = sample.files
    texts = proof.probe_texts(calibration_texts(files), files.vocabulary, files.max_length)
    return texts, proof.outputs_of(build(sample), texts)


def _warn_of_dtype(recipe: Recipe, plan: Plan) -> None:
    dtype = plan.dtype
    if dtype != "float32" and not plan.native:
        warn(
            f"this {plan.device.type} has no {dtype} kernel, so it is emulated, which is "
            "slower than float32; encoder_dtype='fastest' picks by the hardware"
        )
    if dtype != "float32" and dtype not in recipe.files.family.measured:
        warn(
            f"{dtype} is not known to keep F1 within {BOUNDS[dtype]:g} for "
            f"{recipe.files.config.model_type} models; compare it with float32 on your data"
        )
