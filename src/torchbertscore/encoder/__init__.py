"""Finding, loading and running encoders: the only place that knows a model's insides.

The other layers import from here, and never from a module of this package.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

from torchbertscore.encoder.batching import (
    MAX_PADDING,
    Span,
    in_batches,
    join,
    pad,
    padded_batches,
    unpad,
)
from torchbertscore.encoder.building import Output
from torchbertscore.encoder.device import (
    CPU,
    best_device,
    check_device,
    choose_device,
    gpu_count,
    is_out_of_memory,
    release_memory,
    upload,
    warn_of_idle_gpu,
)
from torchbertscore.encoder.encoder import Encoder
from torchbertscore.encoder.families import BOUNDS, FAMILIES, NLI_BOUNDS, Family, family_of
from torchbertscore.encoder.loading import find_final_norm, load_whole_model
from torchbertscore.encoder.location import is_folder
from torchbertscore.encoder.model_files import (
    ModelFiles,
    depth_of,
    length_limit,
    open_model,
    vocabulary_of,
)
from torchbertscore.encoder.plan import Plan, has_kernel
