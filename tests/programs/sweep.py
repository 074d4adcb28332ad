"""A Hydra app that trains a very small model to recite sentences, and saves its scores."""

import hydra
import lightning as L
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from torch.utils.data import DataLoader

from tests.loops import QUIET
from tests.support import SMALL, WORDS
from torchbertscore import BERTScore
from torchbertscore.lightning import BERTScoreCallback

TARGETS = torch.randint(len(WORDS), (16, 6), generator=torch.Generator().manual_seed(0))


def texts(ids):
    return [" ".join(WORDS[word] for word in row) for row in ids]


class Reciter(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.randn(*TARGETS.shape, len(WORDS)))
        self.bertscore, self.lr = BERTScore(SMALL), lr

    def training_step(self, rows, batch_idx):
        return torch.nn.functional.cross_entropy(self.logits[rows].mT, TARGETS[rows])

    def validation_step(self, rows, batch_idx):
        self.bertscore.update(texts(self.logits[rows].argmax(-1)), texts(TARGETS[rows]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


ConfigStore.instance().store("sweep", {"model": {"lr": 0.1}, "seed": 0, "epochs": 2})


@hydra.main(version_base="1.3", config_name="sweep")
def main(config):
    L.seed_everything(config.seed)
    callback = BERTScoreCallback(save_dir=f"{HydraConfig.get().runtime.output_dir}/scores")
    trainer = L.Trainer(**QUIET, max_epochs=config.epochs, callbacks=[callback])
    rows = DataLoader(range(len(TARGETS)), batch_size=8)
    trainer.fit(Reciter(config.model.lr), rows, rows)


if __name__ == "__main__":
    main()
