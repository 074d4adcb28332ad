"""What the tests need of the encoder's insides: its choices, its kernels, and faults to plant."""

# ruff: noqa: F401 (tests import these names from here)

import gc
from types import SimpleNamespace

import torch

from tests.internals.core import engine_of
from torchbertscore.catalog import models
from torchbertscore.cli.check.checks import KNOWN_ANSWERS
from torchbertscore.cli.main import main as run_command
from torchbertscore.encoder import (
    BOUNDS,
    FAMILIES,
    Family,
    Plan,
    Span,
    building,
    device,
    encoder,
    isolation,
    join,
    kernels,
    loading,
    location,
    plan,
    proof,
)
from torchbertscore.encoder.building import convert
from torchbertscore.encoder.device import best_device
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.kernels import cpu_has
from torchbertscore.encoder.linear import Linear
from torchbertscore.encoder.lower_dtypes import HalfLinear, Int8Linear, Moments, PairedLinear
from torchbertscore.encoder.network import Network
from torchbertscore.encoder.packed import attention, bert, model
from torchbertscore.encoder.plan import has_kernel, kernel_fault
from torchbertscore.scoring import matching, pairs

CALIBRATION_TEXT = models.data_file("calibration.txt")


# Looking at a scorer's encoder


def encoder_of(scorer):
    return engine_of(scorer).embedder.encoder


def plan_of(scorer):
    return encoder_of(scorer).plan


def model_of(scorer):
    """The module that holds the weights. Asking for it loads them."""
    return encoder_of(scorer).network.model


def load(scorer):
    engine_of(scorer).load()


def token_ids(scorer, texts):
    return [tokens.ids.tolist() for tokens in engine_of(scorer).tokenizer(texts)]


def cached_embeddings(scorer):
    return [span.rows for span in engine_of(scorer).embedder.cache.spans.values()]


def count_open_models():
    gc.collect()
    return sum(type(thing).__name__ == "ModelFiles" for thing in gc.get_objects())


def count_weights_on_gpu():
    """Of all encoders in this process."""
    networks = list(encoder._networks.values())
    return sum(weight.is_cuda for network in networks for weight in network.model.buffers())


def planned_dtype(wanted, on, family, width):
    config = SimpleNamespace(hidden_size=width, num_attention_heads=4)
    return plan.plan_for((on, ""), wanted, family, config, own_code=False).dtype


def cpu_has_instructions_for(dtype):
    return any(map(cpu_has, plan._CPU_FLAGS[dtype]))


# Watching


def _record(patch, owner, name, describe):
    seen, function = [], getattr(owner, name)

    def recorded(*arguments, **options):
        seen.append(describe(*arguments))
        return function(*arguments, **options)

    patch.setattr(owner, name, recorded)
    return seen


def record_prepacking(patch):
    return _record(patch, kernels, "prepack", lambda weight: weight.shape)


def record_tensors_read(patch):
    return _record(patch, loading.Checkpoint, "take", lambda _, name: name)


def record_model_loads(patch):
    return _record(patch, building, "load_model", lambda files, layers: layers)


def record_checksums(patch):
    return _record(patch, location, "checksum", lambda weights, _: weights)


def record_uploads(patch):
    """How many layers the encoder had, for each upload of weights. The proof's has two."""
    return _record(patch, Network, "_upload", lambda network: len(network.model.layers))


def record_plans(patch):
    return _record(patch, Network, "embed", lambda network, *_: network.plan.summary)


def before_reading_a_tensor(patch, hook):
    _record(patch, loading.Checkpoint, "take", lambda *_: hook())


# Standing in for other machines


def as_in_a_new_process(patch):
    """No encoder is loaded, and no kernel has been tried."""
    patch.setattr(encoder, "_networks", type(encoder._networks)())
    patch.setattr(plan, "kernel_is_correct", plan.kernel_is_correct.__wrapped__)
    gc.collect()


def use_the_gpu_by_default(patch):
    patch.setattr(device, "best_device", best_device)


def pretend_cpu(patch, flags, kernels_are_correct=None):
    patch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    for module in (plan, building):
        patch.setattr(module, "cpu_has", flags.__contains__)
    if kernels_are_correct is not None:
        patch.setattr(plan, "kernel_is_correct", lambda *_: kernels_are_correct)


def attend_as_on_a_gpu(scorer):
    network = encoder_of(scorer).network
    network.plan = network.plan.changed("a test asks for it", attention="padded")


# Faults


def spoil_cpu_kernel(patch, change):
    """Pass the results of oneDNN's linear layer through `change`."""
    linear = kernels.linear
    patch.setattr(kernels, "linear", lambda *given, **options: change(linear(*given, **options)))


def spoil_fused_layer(patch):
    patch.setattr(bert.BertLayer, "forward", lambda self, hidden, pack: hidden)


def spoil_packing(patch):
    patch.setattr(model.PackedModel, "forward", None)


def spoil_on_gpu(patch, owner, name, change):
    """Pass a function's results on the GPU through `change`, which also gets its arguments."""
    right = getattr(owner, name)

    def spoiled(*arguments, **options):
        result = right(*arguments, **options)
        return change(result, *arguments) if result.is_cuda else result

    patch.setattr(owner, name, spoiled)


def spoil_variable_length_attention(patch, change):
    spoil_on_gpu(patch, attention, "by_varlen", change)


def spoil_packed_attention(patch, change):
    for module in (bert, model):
        spoil_on_gpu(patch, module, "attend", change)


def skip_the_proof(patch):
    patch.setattr(proof, "fault_of", lambda *_: None)


def refuse_to_cut(patch):
    def cut(model, files, depth, num_layers):
        if num_layers < depth:
            raise loading.CannotCutError

    patch.setattr(loading, "_cut", cut)


def ignore_the_trainers_precision(patch):
    patch.setattr(isolation, "_exact_products", lambda *_: None)


def never_offload(patch):
    _record(patch, Network, "offload", lambda network: [tensor.data for tensor, _ in network._host])


def replace_upload_in_matching(patch, upload):
    for module in (matching, pairs):
        patch.setattr(module, "upload", upload)
