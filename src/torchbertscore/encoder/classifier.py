"""The head that turns an encoder into a classifier of text pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder.checkpoint import Checkpoint
from torchbertscore.encoder.source import Source


class Head(nn.Module):
    """From the first token's last hidden state to each label's probability, in float32."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        names = source.family.head
        assert names is not None
        checkpoint = Checkpoint(source.folder, source.config.model_type)
        for part, name in (("dense", names.dense), ("out", names.out)):
            for kind in ("weight", "bias"):
                if f"{name}.{kind}" not in checkpoint:
                    raise ValueError(
                        f"the weights in {source.folder} lack {name}.{kind}, so the model has no "
                        "trained classifier"
                    )
                self.register_buffer(f"{part}_{kind}", checkpoint.take(f"{name}.{kind}"))
        source.confirm()
        kinds = {"tanh": torch.nn.Tanh, "gelu": torch.nn.GELU, "relu": torch.nn.ReLU}
        self._activation = kinds[names.activation]()

    def forward(self, first: Tensor) -> Tensor:
        """`[texts, width]` to `[texts, labels]`."""
        get = self.get_buffer
        hidden = self._activation(F.linear(first.float(), get("dense_weight"), get("dense_bias")))
        return F.linear(hidden, get("out_weight"), get("out_bias")).softmax(-1)
