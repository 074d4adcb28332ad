"""Loops as people write them: `update` in the step, `compute()` at the end, and little else."""

import pickle
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

from tests.loops import QUIET, Module, expected, fit, loader, logged
from tests.released.module import Saved
from tests.support import SMALL, assert_close
from torchbertscore import BERTScore, BERTScoreWarning, collate
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")


class ByHand(Module):
    """It computes at each end, and may reset there or at each start."""

    def __init__(self, trains=False, resets=None):
        super().__init__()
        self.trains, self.resets = trains, resets
        self.found = {"train": [], "val": [], "test": []}

    def training_step(self, batch, batch_idx):
        if self.trains:
            self.bertscore.update(batch["pred"], batch["refs"])
        return super().training_step(batch, batch_idx)

    def note(self, name):
        if not self.trainer.sanity_checking:
            self.found[name].append(self.bertscore.compute()["bertscore_f1"])
        if self.resets == "end":
            self.bertscore.reset()

    def on_validation_epoch_start(self):
        if self.resets == "start":
            self.bertscore.reset()

    def on_train_epoch_end(self):
        if self.trains:
            self.note("train")

    def on_validation_epoch_end(self):
        self.note("val")

    def on_test_epoch_end(self):
        self.note("test")


@pytest.mark.parametrize("resets", [None, "start", "end"])
@pytest.mark.parametrize(("trains", "sanity"), [(False, 2), (True, 2), (True, 0)])
def test_each_validation_test_and_epoch_scores_its_own_examples(scorer, trains, sanity, resets):
    module = ByHand(trains, resets)
    trainer = fit(module, val_check_interval=1, num_sanity_val_steps=sanity)
    trainer.test(module, loader(5, seed=1), verbose=False)
    assert_close(module.found["val"], [expected(scorer, 10, k // 2).mean() for k in range(6)])
    assert_close(module.found["train"], [expected(scorer, 8).mean()] * 3 * trains)
    assert_close(module.found["test"], [expected(scorer, 5, seed=1).mean()])


def test_after_its_run_a_metric_gives_the_last_run_that_updated_it(scorer):
    class Late(Module):
        def on_train_epoch_end(self):
            self.last = self.bertscore.compute()["bertscore_f1"]

        def test_step(self, batch, batch_idx):
            pass

    module, other = Late(), BERTScore(SMALL)
    module.bertscore.update("before", "training")
    fit(module).test(module, loader(4), verbose=False)
    assert_close(module.last, expected(scorer, 10, 2).mean())
    assert_close(module.bertscore.scores(), expected(scorer, 10, 2))
    other.update("merged", "in")
    module.bertscore.merge_state(other)
    assert len(module.bertscore.scores()) == 11
    module.bertscore.reset()
    module.bertscore.update("after", "training")
    assert module.bertscore.scores().predictions == ["after"]


def test_a_validation_without_updates_never_repeats_an_earlier_score(scorer):
    class Sometimes(ByHand):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch != 1:
                super().validation_step(batch, batch_idx)

    with pytest.warns(BERTScoreWarning, match="no examples"):
        fit(module := Sometimes(trains=True))
    assert [value.isnan() for value in module.found["val"]] == [False, True, False]


@pytest.mark.parametrize("validates", [False, True])
def test_training_may_be_scored_and_reset_as_each_validation_starts(scorer, validates):
    class Closing(ByHand):
        def validation_step(self, batch, batch_idx):
            if validates:
                super().validation_step(batch, batch_idx)

        def on_validation_epoch_start(self):
            self.note("train")

        on_train_epoch_end = on_validation_epoch_end = lambda self: None

    fit(module := Closing(trains=True, resets="end"), val_check_interval=1)
    assert_close(module.found["train"], expected(scorer, 8).f1.view(2, 4).mean(1).repeat(3))


def test_one_hook_may_read_the_validation_key_in_a_test_and_ids_may_restart(scorer):
    class Reading(Module):
        def test_step(self, batch, batch_idx, dataloader_idx):
            self.bertscore.update(batch["pred"], batch["refs"], ids=batch["x"].long())

        def on_test_epoch_end(self):
            self.log("f", self.bertscore.compute()["val/f1"])

    data = [loader(4), loader(4, seed=1)]
    found = L.Trainer(**QUIET).test(Reading(BERTScore(SMALL, prefix="val/")), data)
    assert_close(found[0]["f"], sum(expected(scorer, 4, seed=k).mean() for k in (0, 1)) / 2)


def test_a_resumed_validation_is_whole_also_for_a_metric_that_is_no_attribute(scorer, tmp_path):
    class Failing(Module):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, 1 // (batch_idx - 2))

    saver = OnExceptionCheckpoint(tmp_path, "broken")
    with pytest.raises(ZeroDivisionError):
        fit(Failing(SimpleNamespace(update=BERTScore(SMALL).update)), saver, num_sanity_val_steps=0)
    metric = BERTScore(SMALL)
    fit(Module(SimpleNamespace(update=metric.update)), epochs=1, resume=tmp_path / "broken.ckpt")
    assert_close(metric.scores(), expected(scorer, 10))


def test_a_logged_collection_gives_each_dataloader_its_own(scorer):
    collection = MetricCollection({"f1": BERTScore(SMALL, measure="f1")})
    found = fit(Module(collection, "dict"), validation=[loader(10), loader(5, seed=1)])
    for index, count in enumerate((10, 5)):
        alone = expected(scorer, count, 2, seed=index).mean()
        assert_close(found.callback_metrics[f"f1/dataloader_idx_{index}"], alone)


@pytest.mark.parametrize(("log", "callbacks"), [("dict", 0), ("dict", 1), (None, 1)])
def test_a_test_that_shares_the_validation_step_gets_its_own_curve(
    scorer, tmp_path, log, callbacks
):
    module, logger = Module(BERTScore(SMALL, prefix="val/retrieval_"), log), CSVLogger(tmp_path)
    trainer = fit(module, *[BERTScoreCallback()] * callbacks, epochs=1, logger=logger)
    trainer.test(module, loader(5, seed=1), verbose=False)
    trainer.validate(module, loader(4), verbose=False)
    assert_close(logged(logger, "test/retrieval_f1"), [expected(scorer, 5, 1, seed=1).mean()])
    assert len(logged(logger, "val/retrieval_f1")) == 2


def test_the_callback_finds_a_metric_in_a_plain_dict(scorer):
    class Keeping(Module):
        def validation_step(self, batch, batch_idx):
            self.kept["val"][0].update(batch["pred"], batch["refs"])

    (module := Keeping(torch.nn.Identity())).kept = {"val": [BERTScore(SMALL)]}
    found = fit(module, BERTScoreCallback()).callback_metrics
    assert_close(found["bertscore_f1_low"], expected(scorer, 10).interval()[0])


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_a_second_trainer_may_validate_in_mid_epoch(scorer, hook):
    class Both(Module):
        def training_step(self, batch, batch_idx):
            self.bertscore.update(batch["pred"], batch["refs"])
            self.log("train", self.bertscore.f1, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    second, results = L.Trainer(**QUIET), []

    def validate(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            other = Module(module.bertscore, "dict")
            results.extend(second.validate(other, loader(5, seed=1), verbose=False))

    callback = type("Nested", (L.Callback,), {hook: validate})()
    found = fit(Both(log="view"), callback, num_sanity_val_steps=0).callback_metrics
    assert_close([r["bertscore_f1"] for r in results], [expected(scorer, 5, seed=1).mean()] * 3)
    assert_close(found["train"], expected(scorer, 8).mean())
    assert_close(found["f"], expected(scorer, 10, 2).mean())


@pytest.mark.parametrize(
    ("batch_size", "count", "undone", "is_refused"),
    [(2, 4, False, True), (4, 2, False, True), (2, 4, True, False), (4, 6, True, False)],
)
def test_references_that_default_collate_transposed_are_refused_in_the_first_step(
    batch_size, count, undone, is_refused
):
    class Perfect(Module):
        def validation_step(self, batch, batch_idx):
            predictions, references = batch
            references = list(zip(*references, strict=True)) if undone else references
            shouted = [[text.upper() for text in column] for column in references]
            self.bertscore.update(predictions, references if undone else shouted)
            self.log_dict(self.bertscore)

    data = DataLoader([(f"{k} dogs", [f"{k} dogs", f"{k} cats"]) for k in range(count)], batch_size)
    if is_refused:
        with pytest.raises(ValueError, match="target looks transposed"):
            L.Trainer(**QUIET).validate(Perfect(), data, verbose=False)
    else:
        assert_close(L.Trainer(**QUIET).validate(Perfect(), data)[0]["bertscore_f1"], 1)


@pytest.mark.parametrize("undone", [False, True])
def test_transposed_references_that_are_collected_over_steps_are_refused_before_training(undone):
    class Collecting(Module):
        def on_validation_epoch_start(self):
            self.predictions, self.references = [], []

        def validation_step(self, batch, batch_idx):
            self.predictions += batch[0]
            self.references += zip(*batch[1], strict=True) if undone else batch[1]

        def on_validation_epoch_end(self):
            self.bertscore.update(self.predictions, self.references)

    module = Collecting()
    data = DataLoader([(f"{k} dogs", [f"{k} dogs", f"{k} cats"]) for k in range(6)], 2)
    if undone:
        fit(module, epochs=1, validation=data)
        assert_close(module.bertscore.scores().f1, [1] * 6)
    else:
        with pytest.raises(ValueError, match="target looks transposed"):
            fit(module, epochs=1, validation=data)
        assert module.global_step == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_no_checkpoint_and_no_file_of_wandb_holds_text_unless_asked(tmp_path, persistent):
    class Forgetful(Saved):
        def validation_step(self, batch, batch_idx):
            self.bertscore.update(*batch, sources=["Zollinger"] * len(batch[0]))

        def on_validation_epoch_end(self):
            self.log("f1", self.bertscore.compute()["bertscore_f1"])

    metric = BERTScore(SMALL, token="hf_Zollinger")
    metric.persistent(persistent)
    metric.update("Zollinger", "a baseline")
    rows = [(f"Zollinger has {k} ulcers", f"Zollinger had {k} of them") for k in range(5)]
    data, logger = (
        DataLoader(rows, 2, collate_fn=collate),
        WandbLogger(None, tmp_path, offline=True),
    )
    logger.experiment.config.update(metric.settings)
    savers = [ModelCheckpoint(tmp_path / f"{k}", save_weights_only=k) for k in (False, True)]
    savers[1].__class__ = type("Second", (ModelCheckpoint,), {})
    options = QUIET | {"enable_checkpointing": True, "logger": [logger, CSVLogger(tmp_path)]}
    trainer = L.Trainer(**options, max_epochs=2, callbacks=[BERTScoreCallback(), *savers])
    trainer.fit(Forgetful(metric), data, data)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    logger.experiment.finish()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    telling = {path.suffix for path in files if b"ollinger" in path.read_bytes()}
    assert {".wandb", ".ckpt", ".yaml"} <= {path.suffix for path in files}
    assert telling == ({".ckpt"} if persistent else set())
    (logged_settings,) = tmp_path.rglob("hparams.yaml")
    assert bool(yaml.unsafe_load(logged_settings.read_text())["bertscore"].batches) == persistent
    assert len(metric.scores()) == 5
    assert bool(pickle.loads(pickle.dumps(metric)).batches) == persistent
