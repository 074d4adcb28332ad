"""The head that turns an encoder into a classifier of text pairs."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from torchbertscore.encoder.isolation import OwnRandomNumbers
from torchbertscore.encoder.loading import Checkpoint, reading
from torchbertscore.encoder.model_files import ModelFiles


class Head(nn.Module):
    """transformers' own classifier in float32, with its encoder taken out."""

    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoModelForSequenceClassification as Classifier

        super().__init__()
        config = deepcopy(files.config)  # with the smallest encoder, since that is thrown away
        config.pad_token_id, config.vocab_size, config.num_hidden_layers = 0, 2, 0
        with OwnRandomNumbers():
            model = Classifier.from_config(config, trust_remote_code=files.trust_remote_code)
        setattr(model, model.base_model_prefix, _NoEncoder())
        self.model = model.float().eval().requires_grad_(False)
        checkpoint, names = Checkpoint(files, model.base_model_prefix), list(model.state_dict())
        if missing := [name for name in names if name not in checkpoint]:
            raise ValueError(
                f"the weights in {files.folder} lack {missing[0]}, so the model has no trained "
                "classifier"
            )
        with reading(files.folder):
            model.load_state_dict({name: checkpoint.take(name) for name in names})
        states = torch.arange(2.0 * config.hidden_size).sin().view(1, 2, -1)
        if not (self(states) - self(states[:, :1])).abs().max() < 1e-5:
            raise ValueError(
                f"the classifier in {files.folder} reads more than the first token, so its "
                "probabilities would be wrong; use another model"
            )

    def forward(self, states: Tensor) -> Tensor:
        """From last hidden states `[texts, tokens, width]` to probabilities `[texts, labels]`."""
        logits: Tensor = self.model(inputs_embeds=states.float(), return_dict=True).logits
        return logits.softmax(-1)


class _NoEncoder(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        return BaseModelOutput(last_hidden_state=inputs_embeds)
