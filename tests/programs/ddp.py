"""python ddp.py STRATEGY DEVICES. Each rank checks every run against the one-process result."""

import sys
import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.loops import QUIET, Module, Summarizer, expected, loader
from tests.programs import random_runs, samplers
from tests.support import SMALL, SMALL_NLI, assert_close
from torchbertscore import BERTScore, BERTScoreWarning, Scorer

COUNTS = (13, 1)  # neither divides by 2 or 3, and the second has fewer examples than ranks


class Checked(Module):
    def __init__(self):
        super().__init__(BERTScore(SMALL, idf=True), "dict")
        self.on_train = BERTScore(SMALL)

    def training_step(self, batch, batch_idx):
        self.on_train.update(batch["pred"], batch["refs"])
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        assert_close(self.on_train.compute()["bertscore_f1"], expected(Scorer(SMALL), 7).mean())
        self.on_train.reset()

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            if self.trainer.is_global_zero:  # still there, and local
                assert len(self.bertscore.scores(0)) == COUNTS[0]
            for index, count in enumerate(COUNTS):
                alone = expected(Scorer(SMALL, idf=True), count, self.current_epoch, index)
                logged = self.trainer.callback_metrics[f"bertscore_f1/dataloader_idx_{index}"]
                assert_close(logged, alone.mean())

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            alone = expected(Scorer(SMALL, idf=True), COUNTS[0], self.current_epoch)
            assert_close(self.bertscore.scores(0), alone)

    on_test_end, on_test_epoch_end = on_validation_end, on_validation_epoch_end


class Unscored(Module):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass


def select_by_support(devices):
    """F1 would choose the first epoch, whose summaries are close to the references, but false."""
    best = ModelCheckpoint("best", "{epoch}", "bertscore_support", mode="max")
    module = Summarizer(BERTScore(SMALL, support=SMALL_NLI), "dict")
    options = QUIET | {"enable_checkpointing": True, "callbacks": [best], "max_epochs": 3}
    L.Trainer(**options, strategy="ddp", devices=devices).fit(module, loader(4), loader(5))
    one_process = Scorer(SMALL, support=SMALL_NLI)
    alone = [one_process.score(**Summarizer.texts(range(5), epoch)) for epoch in (0, 1)]
    assert "epoch=1" in best.best_model_path and alone[0].mean() > alone[1].mean()
    assert_close(best.best_model_score, alone[1].mean("support"))


def main(strategy, devices):
    warnings.simplefilter("error", BERTScoreWarning)
    warnings.filterwarnings("ignore", "texts in")

    def trainer(**options):
        options = {"max_epochs": 2} | options
        return L.Trainer(**QUIET, strategy=strategy, devices=devices, **options)

    def loaders():
        return [loader(count, seed) for seed, count in enumerate(COUNTS)]

    L.seed_everything(0)
    scored = Checked()
    trainer().fit(scored, loader(7), loaders())
    if strategy == "ddp_spawn":
        return
    L.seed_everything(0)
    plain = Unscored()
    trainer().fit(plain, loader(7), loaders())
    assert list(scored.state_dict()) == list(plain.state_dict())
    assert all(map(torch.equal, scored.parameters(), plain.parameters()))

    trainer().validate(scored, loaders(), verbose=False)
    trainer().test(scored, loaders(), verbose=False)
    if devices == 2:
        select_by_support(devices)
    samplers.check_all(trainer, devices)
    random_runs.check_all(trainer, devices)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    print("passed\n", end="")
