"""The module in the frozen checkpoint, and its data."""

import lightning as L
import torch
from torch.utils.data import DataLoader

from tests.support import corpus
from torchbertscore import collate

PREDS, REFS = corpus(5)
LOADER = DataLoader(list(zip(PREDS, REFS, strict=True)), 2, collate_fn=collate)


class Saved(L.LightningModule):
    def __init__(self, bertscore):
        super().__init__()
        self.save_hyperparameters()
        self.bertscore, self.net = bertscore, torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return self.net(torch.ones(1)).sum()

    def validation_step(self, batch, batch_idx):
        self.bertscore.update(*batch)
        self.log_dict(self.bertscore)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
