"""Finding, loading and running encoders: the only place that knows a model's insides."""

from torchbertscore.encoder.batching import MAX_PADDING, padded_batches
from torchbertscore.encoder.building import Output
from torchbertscore.encoder.device import (
    CPU,
    Plan,
    best_device,
    check_device,
    choose_device,
    default_device,
    gpu_count,
    host_bytes,
    is_out_of_memory,
    release_memory,
    to_host,
    upload,
    warn_of_idle_gpu,
)
from torchbertscore.encoder.encoder import Embeds, in_batches, pad, unpad
from torchbertscore.encoder.families import FAMILIES, Family, family_of
from torchbertscore.encoder.handle import Encoder
from torchbertscore.encoder.loading import find_final_norm, load_whole_model
from torchbertscore.encoder.location import is_folder
from torchbertscore.encoder.model_files import (
    ModelFiles,
    depth_of,
    length_limit,
    open_model,
    vocabulary_of,
)
from torchbertscore.encoder.precision.dtypes import BOUNDS, NLI_BOUNDS
from torchbertscore.encoder.spans import Span, join

__all__ = [
    "BOUNDS",
    "CPU",
    "FAMILIES",
    "MAX_PADDING",
    "NLI_BOUNDS",
    "Embeds",
    "Encoder",
    "Family",
    "ModelFiles",
    "Output",
    "Plan",
    "Span",
    "best_device",
    "check_device",
    "choose_device",
    "default_device",
    "depth_of",
    "family_of",
    "find_final_norm",
    "gpu_count",
    "host_bytes",
    "in_batches",
    "is_folder",
    "is_out_of_memory",
    "join",
    "length_limit",
    "load_whole_model",
    "open_model",
    "pad",
    "padded_batches",
    "release_memory",
    "to_host",
    "unpad",
    "upload",
    "vocabulary_of",
    "warn_of_idle_gpu",
]
