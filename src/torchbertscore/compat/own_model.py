"""A user's own model, tokenizer and forward function, fitted to an `Engine`."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import (
    MAX_PADDING,
    Family,
    Span,
    family_of,
    find_final_norm,
    in_batches,
    length_limit,
    pad,
    padded_batches,
    unpad,
    vocabulary_of,
)
from torchbertscore.scoring.engine import Engine
from torchbertscore.settings import Settings
from torchbertscore.text.tokenizer import Ids, Tokenizer, Tokenizes, Tokens


class GivenTokens:
    """Tokens that the user's code made. As in torchmetrics, the first and last are CLS and SEP.

    Those two are marked by storing their id as `~id`, which is negative. A token may also be a
    vector, and then a digest of it serves as its id.
    """

    def __init__(self, tokenize: Any) -> None:
        self.max_length = 2**31  # the user's code does any cutting
        self._tokenize = tokenize
        self._vectors: dict[int, Tensor] = {}

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        batch = self._tokenize(list(texts))
        result = []
        for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            real = torch.as_tensor(row).detach().cpu()[torch.as_tensor(mask).cpu().bool()]
            ids = np.array([self._id(token) for token in real], dtype=np.int64)
            ids[:1], ids[1:][-1:] = ~ids[:1], ~ids[1:][-1:]
            result.append(Tokens(ids, 1, max(1, len(ids) - 1)))
        return result

    def _id(self, token: Tensor) -> int:
        if token.ndim == 0:
            return int(token)
        number = int.from_bytes(hashlib.sha256(token.double().numpy().tobytes()).digest()[:7])
        self._vectors[number] = token
        return number

    def is_marker(self, ids: Ids) -> NDArray[np.bool_]:
        return ids < 0

    def refusal(self, text: str) -> None:
        return None

    def inputs(self, texts: Sequence[Ids], device: torch.device) -> dict[str, Tensor]:
        batch = pad([np.where(ids < 0, ~ids, ids) for ids in texts], 0, device)
        if self._vectors:
            blank = torch.zeros_like(next(iter(self._vectors.values())))
            ids = batch["input_ids"]
            vectors = [self._vectors.get(number, blank) for number in ids.flatten().tolist()]
            batch["input_ids"] = torch.stack(vectors).unflatten(0, ids.shape).to(device)
        return batch


def given_rows(sides: Mapping[str, Mapping[str, Any]]) -> GivenTokens:
    """For input that is tokenized already. The text `"preds 3"` stands for that row."""

    def rows(texts: list[str]) -> dict[str, list[Any]]:
        places = [text.split() for text in texts]
        keys = ("input_ids", "attention_mask")
        return {key: [sides[side][key][int(row)] for side, row in places] for key in keys}

    return GivenTokens(rows)


def own_tokenizer(
    tokenizer: Any, model: Any, max_length: int, truncation: bool, prefix_space: bool | None = None
) -> Tokenizes:
    if not hasattr(tokenizer, "convert_tokens_to_ids"):  # not one of transformers'
        parameters = inspect.signature(tokenizer).parameters.values()
        if any(p.name == "padding" or p.kind is p.VAR_KEYWORD for p in parameters):
            options = {"padding": "max_length", "truncation": truncation, "return_tensors": "pt"}
            return GivenTokens(lambda texts: tokenizer(texts, max_length=max_length, **options))
        return GivenTokens(lambda texts: tokenizer(texts, max_length))
    family = _family(model)
    folder = Path(getattr(tokenizer, "vocab_file", None) or "/").parent
    if hasattr(getattr(model, "config", None), "model_type"):
        max_length = min(max_length, length_limit(tokenizer, model.config, family))
    vocabulary = vocabulary_of(tokenizer, family, folder).with_prefix_space(prefix_space)
    return Tokenizer(vocabulary, max_length, "truncate" if truncation else "error")


def _family(model: Any) -> Family:
    return family_of(getattr(getattr(model, "config", None), "model_type", ""))


@dataclass
class OwnEncoder:
    """Runs the model as it is, padded, and leaves its mode and its device as they were."""

    model: Any
    forward_fn: Any
    tokenizer: Tokenizes
    layer: int | None
    layers: int
    device: torch.device
    causal: bool = False
    _final_norm: torch.nn.Module | None = None

    def engine(self, idf: bool, verbose: bool) -> Engine:
        """It caches nothing, since the user's model may be in training."""
        settings = Settings(
            num_layers=self.layers - 1,
            idf=idf,
            device=str(self.device),
            cache_bytes=0,
            progress=bool(verbose),
        )
        return Engine.with_own_model(settings, self.tokenizer, self)

    def embed(self, texts: Sequence[Ids], batch_tokens: int) -> list[Span]:
        padding = MAX_PADDING if _family(self.model).pads else 0.0
        batches = padded_batches([len(text) for text in texts], batch_tokens, padding)
        return in_batches(texts, batches, self._run)

    def _run(self, texts: list[Ids]) -> list[Span]:
        if isinstance(self.tokenizer, GivenTokens):
            batch = self.tokenizer.inputs(texts, self.device)
        else:
            batch = pad(texts, 0, self.device)
        if self.forward_fn is not None:
            output = self.forward_fn(self.model, batch)
            if output.ndim != 3 or output.shape[:2] != batch["attention_mask"].shape:
                raise ValueError(
                    f"user_forward_fn gave shape {tuple(output.shape)} for a batch of "
                    f"{tuple(batch['attention_mask'].shape)}; expected [texts, tokens, width]"
                )
            return unpad([output], texts)
        is_seq2seq = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        model = self.model.get_encoder() if is_seq2seq else self.model
        ids, mask = batch["input_ids"], batch["attention_mask"]
        states = model(ids, attention_mask=mask, output_hidden_states=True).hidden_states
        if self.layers > 1:
            return unpad(states, texts)
        layer = len(states) - 1 if self.layer is None else self.layer
        if layer >= len(states):
            raise ValueError(f"num_layers is {layer}, but the model has {len(states) - 1} layers")
        if layer == len(states) - 1:
            return unpad(states[-1:], texts)
        if self._final_norm is None:
            first = {name: values[:1] for name, values in batch.items()}
            self._final_norm = find_final_norm(model, first) or torch.nn.Identity()
        return unpad([self._final_norm(states[layer])], texts)

    @contextmanager
    def resident(self, offload: bool) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        home = device_of(self.model)
        try:
            self.model.eval()
            if home != self.device:
                self.model.to(self.device)
            yield
        finally:
            if home != self.device:
                self.model.to(home)
            for module, training in modes:
                module.training = training


def device_of(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
