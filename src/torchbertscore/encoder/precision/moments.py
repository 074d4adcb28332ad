"""What a linear layer's inputs look like, on a fixed text."""

import torch
from torch import Tensor, nn


class Moments:
    """The mean and spread of each input channel of a layer, gathered by a forward hook."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = self.squares = torch.zeros((), dtype=torch.float64)

    def __call__(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2).double()
        self.count += len(rows)
        self.sum = self.sum + rows.sum(0)
        self.squares = self.squares + rows.square().sum(0)

    @property
    def mean(self) -> Tensor:
        return (self.sum / self.count).float()

    @property
    def deviation(self) -> Tensor:
        variance = self.squares / self.count - (self.sum / self.count).square()
        return variance.clamp(min=0).sqrt().float()
