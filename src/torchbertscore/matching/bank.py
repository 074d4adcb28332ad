"""The bank: the embeddings and weights of some texts, in one tensor each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder.device import upload
from torchbertscore.encoder.spans import Span, join
from torchbertscore.text.tokenizer import Ids


@dataclass(frozen=True)
class Bank:
    """Some texts' embeddings and weights, ready to be matched by the texts' numbers."""

    embeddings: Tensor  # [tokens, layers, width]
    weights: Tensor  # [tokens], text after text
    places: Tensor  # [texts, 3]: first embedding, first weight, length
    starts: Ids  # [texts], on the host
    lengths: Ids  # [texts], on the host

    @classmethod
    def of(
        cls, spans: Sequence[Span], weights: NDArray[np.float32], device: torch.device
    ) -> "Bank":
        slab, starts = join(spans, device)
        lengths = np.array([span.length for span in spans])
        places = np.stack([starts, lengths.cumsum() - lengths, lengths], 1)
        return cls(slab, upload(weights, device), upload(places, device), starts, lengths)

    def text(self, number: int) -> tuple[Tensor, Tensor]:
        """One text's embeddings `[tokens, layers, width]` and weights `[tokens]`."""
        length, first_weight = int(self.lengths[number]), int(self.lengths[:number].sum())
        embeddings = self.embeddings.narrow(0, int(self.starts[number]), length)
        return embeddings, self.weights.narrow(0, first_weight, length)

    def padded(self, texts: Ids) -> tuple[Tensor, Tensor]:
        """Embeddings `[texts, longest, layers, width]` and weights `[texts, longest]`.

        A text is padded with its own last token at weight 0. A repeat changes no maximum, so
        padding never competes and needs no mask.
        """
        device = self.embeddings.device
        rows, weights, lengths = self.places[upload(texts, device), :, None].unbind(1)
        steps = torch.arange(int(self.lengths[texts].max()), device=device)
        within = torch.minimum(steps, lengths - 1)
        embeddings = self.embeddings.index_select(0, (rows + within).flatten())
        return (
            embeddings.unflatten(0, within.shape),
            self.weights[weights + within] * (steps < lengths),
        )
