"""The lower dtypes, and how far each may move a score."""

import torch

# The largest error of a raw F1 against float32. Only float16 keeps to it on very short texts too.
BOUNDS = {"float16": 1e-4, "float16-plain": 2e-3, "bfloat16": 2e-3, "int8": 4e-3}
# The dtypes that an NLI model may take, and the largest error of a probability in each.
NLI_BOUNDS = {"float32": 1e-3, "float16": 1e-3, "float16-plain": 2e-2}

HALF_DTYPES = {"float16-plain": torch.float16, "bfloat16": torch.bfloat16}
