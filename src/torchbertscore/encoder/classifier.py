"""The head that turns an encoder into a classifier of text pairs."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchbertscore.encoder.isolation import OwnRandomNumbers
from torchbertscore.encoder.loading import Checkpoint, reading
from torchbertscore.encoder.model_files import ModelFiles


class Head(nn.Module):
    """From the first token's last hidden state to each label's probability, in float32."""

    def __init__(self, files: ModelFiles) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        names = files.family.head
        assert names is not None
        checkpoint = Checkpoint(files, files.config.model_type)
        tensors = {}
        for part, name in (("dense", names.dense), ("out", names.out)):
            for kind in ("weight", "bias"):
                if f"{name}.{kind}" not in checkpoint:
                    raise ValueError(
                        f"the weights in {files.folder} lack {name}.{kind}, so the model has no "
                        "trained classifier"
                    )
                tensors[f"{name}.{kind}"] = checkpoint.take(f"{name}.{kind}")
                self.register_buffer(f"{part}_{kind}", tensors[f"{name}.{kind}"])
        self._activation = ACT2FN[getattr(files.config, "pooler_hidden_act", names.activation)]
        self._check(files, tensors)

    def _check(self, files: ModelFiles, tensors: dict[str, Tensor]) -> None:
        """Compare with transformers' classifier, given these tensors and a small, random body."""
        from transformers import AutoModelForSequenceClassification

        config = deepcopy(files.config)
        config.pad_token_id, config.vocab_size, config.num_hidden_layers = 0, 2, 1
        options: dict[str, Any] = {"trust_remote_code": files.trust_remote_code}
        with OwnRandomNumbers():
            model = AutoModelForSequenceClassification.from_config(config, **options).float().eval()
        ids = torch.ones(1, 2, dtype=torch.int64)
        with reading(files.folder):
            model.load_state_dict(tensors, strict=False)
        error = self(model.base_model(ids)[0][:, 0]) - model(ids).logits.softmax(-1)
        if not error.abs().max() < 1e-5:
            raise ValueError(
                f"the classifier in {files.folder} is not the usual one of a "
                f"{config.model_type} model, so its probabilities would be wrong; use another model"
            )

    def forward(self, first: Tensor) -> Tensor:
        """`[texts, width]` to `[texts, labels]`."""
        get = self.get_buffer
        hidden = self._activation(F.linear(first.float(), get("dense_weight"), get("dense_bias")))
        return F.linear(hidden, get("out_weight"), get("out_bias")).softmax(-1)
