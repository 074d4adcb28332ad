"""What the `cuda` tests share. They use random weights, so that they run with no network."""

import pytest
import torch

from tests.support import IS_SIMULATED
from torchbertscore import Scorer

# A step down would still give the right score, so here its warning is an error.
ON_GPU = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning"),
    pytest.mark.filterwarnings("error:the encoder"),
    pytest.mark.filterwarnings("error:the NLI model"),
]
SIMULATED = pytest.mark.skipif(not IS_SIMULATED, reason="only the simulated device counts this")

_CARD = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
IS_AMPERE = _CARD >= (8, 0)
PAIRED_GAINS = _CARD in ((8, 0), (9, 0), (10, 0), (10, 3)) and not torch.version.hip


def on(device, folder, **settings):
    defaults = {"num_layers": 2, "encoder_dtype": "float32"}
    return Scorer(folder, device=device, **defaults | settings)
