import json
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torchmetrics import MetricCollection
from torchmetrics.text import ROUGEScore

from tests.loops import QUIET, Module, Steps, expected, fit, loader, logged
from tests.support import MEASURES, SMALL, assert_close, curve, read_wandb
from torchbertscore import BERTScore, BERTScoreWarning, compare, compare_runs
from torchbertscore.lightning import BERTScoreCallback

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")


@pytest.mark.parametrize(
    ("how", "key", "with_callback"),
    [("dict", "bertscore_f1", False), ("view", "f", False), (None, "bertscore_f1", True)],
)
def test_checkpoints_and_early_stopping_follow_f1(scorer, tmp_path, how, key, with_callback):
    best, logger = ModelCheckpoint(tmp_path, monitor=key, mode="max"), CSVLogger(tmp_path)
    callbacks = [EarlyStopping(key, mode="max", patience=1), best]
    fit(
        Module(log=how), *callbacks, *[BERTScoreCallback()] * with_callback, epochs=9, logger=logger
    )
    assert_close(logged(logger, key), [expected(scorer, 10, epoch).mean() for epoch in range(3)])
    assert "epoch=1" in best.best_model_path
    assert all(name.startswith("net.") for name in torch.load(best.best_model_path)["state_dict"])


def test_a_collection_logs(scorer):
    collection = MetricCollection({m: BERTScore(SMALL, measure=m) for m in MEASURES}, prefix="val/")
    metrics = fit(Module(collection, "dict"), BERTScoreCallback(), epochs=1).callback_metrics
    for measure in MEASURES:
        assert_close(metrics[f"val/{measure}"], expected(scorer, 10).mean(measure))
    assert [key for key in metrics if key.endswith("f1_low")] == ["val/f1_low"]


@pytest.mark.parametrize(
    ("member", "beside"),
    [("bertscore_f1", "bertscore_f1_low"), ("f1", "f1_low"), ("text", "text_f1_low")],
)
def test_the_callbacks_keys_stand_beside_a_collections(scorer, tmp_path, member, beside):
    class Cloning(Module):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.bertscore[dataloader_idx].update(batch["pred"], batch["refs"])
            self.log_dict(self.bertscore[dataloader_idx], add_dataloader_idx=False)

    collection = MetricCollection({member: BERTScore(SMALL, prefix="val/bertscore_", measure="f1")})
    clones = torch.nn.ModuleList(collection.clone(prefix=p) for p in ("val/short/", "val/long/"))
    logger, alone = CSVLogger(tmp_path), expected(scorer, 5, seed=1)
    stopping = EarlyStopping(f"val/long/{beside}", mode="max")
    callbacks = BERTScoreCallback(save_dir=tmp_path / "kept"), stopping
    data = [loader(10), loader(5, seed=1)]
    fit(Cloning(clones), *callbacks, epochs=1, validation=data, logger=logger)
    assert_close(logged(logger, f"val/long/{member}"), [alone.mean()])
    assert_close(logged(logger, f"val/long/{beside}"), [alone.interval()[0]])
    assert_close(callbacks[1].best_score, alone.interval()[0])
    assert "dataloader_idx" not in Path(logger.log_dir, "metrics.csv").read_text()
    ((saved,),) = compare_runs(tmp_path / "kept", key=f"val/long/{member}").scores.values()
    assert_close(saved, alone)


def test_the_callback_takes_no_name_of_another_member(scorer):
    members = {"f1": BERTScore(SMALL, measure="f1"), "recall": ROUGEScore(rouge_keys="rouge1")}

    class Unlogged(Module):
        def validation_step(self, batch, batch_idx):
            self.bertscore.update(batch["pred"], batch["refs"])

    metrics = fit(Unlogged(MetricCollection(members)), BERTScoreCallback(), epochs=1).logged_metrics
    assert "recall" not in metrics
    assert_close(metrics["f1_recall"], expected(scorer, 10).mean("recall"))


def test_forward_logs_on_each_step(scorer, tmp_path):
    class Stepwise(Module):
        def training_step(self, batch, batch_idx):
            self.bertscore(batch["pred"], batch["refs"])
            self.log("f", self.bertscore.f1, on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    logger = CSVLogger(tmp_path)
    fit(Stepwise(), epochs=1, logger=logger, log_every_n_steps=1, limit_val_batches=0)
    f1 = expected(scorer, 8).f1
    assert_close(logged(logger, "f_step"), f1.view(2, 4).mean(1))
    assert_close(logged(logger, "f_epoch"), [f1.mean()])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_training_is_bit_identical_and_scores_exact_in_any_precision(scorer, precision):
    class Unscored(Module):
        def validation_step(self, batch, batch_idx):
            pass

    weights = []
    for kind, callbacks in ((Unscored, []), (Module, [BERTScoreCallback()])):
        torch.manual_seed(0)
        module = kind(log="dict")
        L.Trainer(**QUIET, precision=precision).validate(module, loader(10), verbose=False)
        trainer = fit(module, *callbacks, precision=precision)
        weights.append(list(module.parameters()))
    assert all(map(torch.equal, *weights))
    assert_close(trainer.callback_metrics["bertscore_f1"], expected(scorer, 10, 2).mean())


def test_the_callback_logs_each_dataloader(scorer):
    validation = [loader(10), loader(5, seed=1)]
    trainer = fit(Module(), BERTScoreCallback(), epochs=1, validation=validation)
    for index, count in enumerate((10, 5)):
        found = trainer.callback_metrics[f"bertscore_f1/dataloader_idx_{index}"]
        assert_close(found, expected(scorer, count, seed=index).mean())


class Tested(Module):
    __test__ = False

    def __init__(self, metric, for_test):
        super().__init__(metric)
        self.for_test = for_test

    def test_step(self, batch, batch_idx):
        self.for_test.update(batch["pred"], batch["refs"])


def test_a_collections_prefix_keeps_the_test_score_off_the_validation_curve(scorer, tmp_path):
    collection = MetricCollection([BERTScore(SMALL)], prefix="val/")
    module, logger = Tested(collection, collection.clone(prefix="test/")), CSVLogger(tmp_path)
    fit(module, BERTScoreCallback(), epochs=1, logger=logger).test(module, loader(5, seed=1))
    assert_close(logged(logger, "val/bertscore_f1"), [expected(scorer, 10).mean()])
    assert_close(logged(logger, "test/bertscore_f1"), [expected(scorer, 5, seed=1).mean()])
    assert logged(logger, "bertscore_f1") == []


def test_a_test_run_warns_before_it_writes_to_the_validation_curve(tmp_path):
    trainer = fit(module := Module(), BERTScoreCallback(), epochs=1, logger=CSVLogger(tmp_path))
    with pytest.warns(BERTScoreWarning, match="lands on the validation curve"):
        trainer.test(module, loader(4), verbose=False)


def test_the_callback_works_without_the_entry_point(scorer):
    trainer = L.Trainer(**QUIET, callbacks=[BERTScoreCallback()])
    trainer.callbacks = trainer.callbacks[:1]
    (result,) = trainer.validate(Module(), loader(10), verbose=False)
    assert_close(result["bertscore_f1"], expected(scorer, 10).mean())


def test_mlflow_gets_every_group_under_a_name_that_it_can_store(scorer, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    labels = ["news", "新闻", "体育", "a/b", "..", "é" * 99]

    class Grouped(Module):
        def validation_step(self, batch, batch_idx):
            self.bertscore.update(batch["pred"], batch["refs"], groups=labels)
            self.log_dict(self.bertscore)

    logger = MLFlowLogger(tracking_uri=(tmp_path / "runs").as_uri())
    trainer = L.Trainer(**QUIET | {"logger": logger}, callbacks=[BERTScoreCallback()])
    (result,) = trainer.validate(Grouped(), loader(6, batch_size=6), verbose=False)
    stored, f1 = logger.experiment.get_run(logger.run_id).data.metrics, expected(scorer, 6).f1
    groups = [value for name, value in stored.items() if name.startswith("bertscore_f1_by_group/")]
    assert_close(sorted(groups), f1.sort().values)
    assert_close([stored["bertscore_f1"], result["bertscore_f1/新闻"]], [f1.mean(), f1[1]])
    assert_close(stored["bertscore_f1_by_group/_u65b0_u95fb"], f1[1])


def test_wandbs_prefix_reaches_the_curves_and_the_config_and_tables_show_sources(tmp_path):
    class Prompted(Module):
        def validation_step(self, batch, batch_idx):
            sources = [f"Q: {group}" for group in batch["group"]]
            self.bertscore.update(batch["pred"], batch["refs"], sources=sources)

    logger = WandbLogger(save_dir=tmp_path, offline=True, prefix="run")
    fit(Prompted(), BERTScoreCallback(worst=5), epochs=1, logger=logger)
    logger.experiment.finish()
    run = read_wandb(tmp_path)
    assert "run-bertscore_signature" in run["config"]
    assert all(curve(run["history"], f"run-bertscore_{name}") for name in MEASURES)
    ((_, path),) = curve(run["history"], "run-bertscore_worst.path")
    table = json.loads((run["files"] / path).read_text())
    assert {row[table["columns"].index("source")] for row in table["data"]} == {"Q: a", "Q: b"}


def test_runs_without_data_are_skipped_and_nothing_is_logged_twice(scorer, tmp_path, recwarn):
    class Sometimes(Module):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch % 2 == 0:
                super().validation_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            if self.current_epoch % 2 == 0:
                self.log_dict(self.bertscore.compute(), prog_bar=True)

    logger = CSVLogger(tmp_path)
    fit(Sometimes(), BERTScoreCallback(), logger=logger)
    assert_close(logged(logger, "bertscore_f1"), [expected(scorer, 10, e).mean() for e in (0, 2)])
    assert len(logged(logger, "bertscore_f1_low")) == 2
    assert not [warning for warning in recwarn if warning.category is BERTScoreWarning]


def test_the_best_epoch_survives_a_resume_and_a_shuffle(scorer, tmp_path):
    saver = ModelCheckpoint(tmp_path)
    fit(Module(), BERTScoreCallback(), saver, epochs=2)
    state = torch.load(saver.best_model_path, weights_only=True)["callbacks"]["BERTScoreCallback"]
    assert set(state["best"]["bertscore_f1"]) == {"epoch", "digest", "signature", "f1", "figures"}
    shuffled = loader(10, shuffle=True)
    trainer = fit(Module(), BERTScoreCallback(), validation=shuffled, resume=saver.best_model_path)
    test = compare(expected(scorer, 10, 2), expected(scorer, 10, 1))
    assert_close(trainer.callback_metrics["bertscore_f1_vs_best"], test.difference)
    assert_close(trainer.callback_metrics["bertscore_f1_vs_best_p"], test.p_value)


def test_test_returns_the_means_under_either_import(scorer):
    class Legacy(Steps, pl.LightningModule):
        pass

    for package, module in ((L, Module()), (pl, Legacy())):
        trainer = package.Trainer(**QUIET, callbacks=[BERTScoreCallback()])
        (result,) = trainer.test(module, loader(10), verbose=False)
        assert_close(result["bertscore_f1/b"], expected(scorer, 10).f1[1::2].mean())


def test_a_failing_logger_never_ends_a_run(tmp_path):
    class Broken(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("gone")

    working = CSVLogger(tmp_path, name="working")
    with pytest.warns(BERTScoreWarning, match="could not log to Broken"):
        trainer = fit(Module(), BERTScoreCallback(), logger=[Broken(tmp_path), working])
    assert "bertscore_f1" in trainer.validate(Module(), loader(4), verbose=False)[0]
    assert len(logged(working, "bertscore_f1")) == 4


def test_tensorboard_gets_scalars_a_histogram_and_text(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = TensorBoardLogger(tmp_path)
    fit(Module(), BERTScoreCallback(worst=5), epochs=1, logger=logger)
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    assert "bertscore_f1_high" in tags["scalars"]
    assert tags["histograms"] == ["bertscore_f1_histogram"]
    assert "bertscore_worst/text_summary" in tags["tensors"]


def test_wandb_holds_the_curves_and_tables_at_the_scalars_step(scorer, tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    fit(Module(log="dict"), BERTScoreCallback(worst=3, followed=2), logger=logger)
    summary = dict(logger.experiment.summary)
    logger.experiment.finish()
    run = read_wandb(tmp_path)
    steps, values = zip(*curve(run["history"], "bertscore_f1"), strict=True)
    assert_close(values, [expected(scorer, 10, epoch).mean() for epoch in range(3)])
    for key in ("f1_low", "f1/a", "empty", "truncated", "f1_histogram.bins", "worst.path"):
        assert tuple(step for step, _ in curve(run["history"], f"bertscore_{key}")) == steps

    def tables(name):
        paths = curve(run["history"], f"bertscore_{name}.path")
        return [json.loads((run["files"] / path).read_text())["data"] for _, path in paths]

    assert [row[3] for row in tables("worst")[0]] == expected(scorer, 10).worst(3).predictions
    assert [len(table) for table in tables("followed")] == [2, 4, 6]
    assert run["config"]["bertscore_signature"] == scorer.signature

    best, last = expected(scorer, 10, 1), expected(scorer, 10, 2)
    now, before = compare(last, best).regressions(3)
    (table,) = tables("regressions")  # the epoch before it lost nowhere
    assert [(row[3], row[5]) for row in table] == [
        *zip(now.predictions, before.predictions, strict=True)
    ]
    assert_close([row[9] for row in table], now.f1 - before.f1)
    assert_close(
        [
            summary[f"bertscore_best_{name}"]
            for name in ("f1", "f1_low", "f1_high", "epoch", "step")
        ],
        [best.mean(), *best.interval(), 1, 4],
    )
    assert curve(run["history"], "bertscore_length_ratio")[2][1] > 1
    assert len(curve(run["history"], "bertscore_repeating")) == 3
