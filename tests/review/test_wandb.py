"""What an offline W&B run's own records hold after training with the callback."""

from warnings import catch_warnings

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from tests.loops import QUIET, Module, expected, fit, loader
from tests.support import MEASURES, SMALL, assert_close, curve, read_wandb
from tests.trainers import causal_trainer
from torchbertscore import BERTScore
from torchbertscore.hf import attach
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")

STEPS = [1, 3, 5]  # at which Lightning logs the three validations


class Logging(Module):
    """It may log its loss through Lightning, and rows of its own at `global_step`."""

    def __init__(self, log=None, loss=False, own_rows=True):
        super().__init__(log=log)
        self.logs_loss, self.own_rows = loss, own_rows

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.logs_loss:
            self.log("loss", loss)
        if self.own_rows:
            self.logger.experiment.log({"mine": self.global_step}, step=self.global_step)
        return loss


@pytest.fixture
def logger(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    yield logger
    logger.experiment.finish()


def finished(logger):
    logger.experiment.finish()
    return read_wandb(logger.save_dir)


def visible_keys(run):
    keys = {key.partition(".")[0] for row in run["history"] for key in row if "bertscore" in key}
    return keys - {metric.name for metric in run["metrics"] if metric.options.hidden}


@pytest.mark.parametrize(
    ("module", "steps"),
    [
        ({"log": "dict"}, STEPS),
        ({}, STEPS),
        ({"loss": True}, [2, 4, 5]),  # a commit would drop all later rows, so ours wait one step
    ],
)
def test_wandb_shows_three_keys_and_plain_numbers_and_drops_no_row(scorer, logger, module, steps):
    fit(Logging(**module), BERTScoreCallback(), logger=logger, log_every_n_steps=1)
    logger.experiment.log({})  # ends an open row, as `finish` does
    summary = {k: v for k, v in dict(logger.experiment.summary).items() if "bertscore" in k}
    run = finished(logger)
    assert [row["mine"] for row in run["history"] if "mine" in row] == list(range(6))

    assert visible_keys(run) == {f"bertscore_{measure}" for measure in MEASURES}
    keys = {key for row in run["history"] for key in row}
    assert {"bertscore_f1_low", "bertscore_f1/a", "bertscore_f1_histogram.bins"} <= keys
    assert "bertscore_copies" not in keys  # with no sources, it could not be checked

    means = [expected(scorer, 10, epoch).mean() for epoch in range(3)]
    assert_close(curve(run["history"], "bertscore_f1"), list(zip(steps, means, strict=True)))
    assert [step for step, _ in curve(run["history"], "bertscore_f1_low")] == steps
    assert not any(metric.summary.max for metric in run["metrics"])
    assert all(isinstance(value, int | float) for value in summary.values())
    assert_close([summary["bertscore_f1"], summary["bertscore_best_f1"]], [means[2], means[1]])


def test_wandb_shows_three_keys_of_a_transformers_trainer(tmp_path):
    import wandb

    options = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2, "report_to": "wandb"}
    trainer = causal_trainer(tmp_path / "out", **options)
    attach(trainer, BERTScore(SMALL), max_new_tokens=4)
    with wandb.init(dir=tmp_path, mode="offline"), catch_warnings(action="ignore"):
        trainer.train()
    run = read_wandb(tmp_path)
    assert visible_keys(run) == {f"eval/bertscore_{measure}" for measure in MEASURES}
    rows = [row for row in run["history"] if "eval/bertscore_f1_histogram.bins" in row]
    assert [row["train/global_step"] for row in rows if "eval/loss" in row] == [1, 2]


def test_wandb_keeps_each_validations_step_where_the_module_logs_only_its_loss(logger):
    module = Logging(loss=True, own_rows=False)
    L.Trainer(**QUIET | {"logger": logger}, callbacks=[BERTScoreCallback()]).validate(
        module, loader(10), verbose=False
    )
    fit(module, BERTScoreCallback(), logger=logger, log_every_n_steps=5)
    assert [step for step, _ in curve(finished(logger)["history"], "bertscore_f1")] == [0, *STEPS]


def test_wandb_loses_no_validation_where_nothing_else_commits(logger):
    logger.experiment.log({"once": 1})  # so that W&B's step meets `global_step` by chance
    fit(Module(), BERTScoreCallback(), logger=logger, limit_train_batches=1)
    assert [step for step, _ in curve(finished(logger)["history"], "bertscore_f1")] == [0, 1, 2]


@pytest.mark.parametrize("worst", [None, 1])
def test_no_word_of_the_data_reaches_wandb_or_a_checkpoint_unasked(logger, tmp_path, worst):
    class Secretive(Module):
        def validation_step(self, batch, batch_idx):
            texts = [f"zyxwvu {text}" for text in batch["pred"]]
            self.bertscore.update(texts, texts[::-1], sources=["a zyxwvu source"] * len(texts))

    callback = BERTScoreCallback() if worst is None else BERTScoreCallback(worst=worst)
    fit(Secretive(), callback, ModelCheckpoint(tmp_path / "checkpoints"), logger=logger)
    finished(logger)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".wandb", ".ckpt"} <= {path.suffix for path in files}
    assert any(b"zyxwvu" in path.read_bytes() for path in files) == (worst is not None)
