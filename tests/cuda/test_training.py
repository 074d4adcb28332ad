"""The metric beside a Trainer on the GPU."""

import json

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import WandbLogger

from tests.cuda.devices import ON_GPU, PAIRED_GAINS, on
from tests.internals import encoder as internals
from tests.loops import QUIET, Module, expected, fit, loader
from tests.support import (
    DISTILBERT,
    ROOT,
    SHARED,
    assert_close,
    corpus,
    curve,
    read_wandb,
    run,
    sentences,
    with_cuda,
)
from torchbertscore import BERTScore, Scorer, Scores
from torchbertscore.compat import torchmetrics
from torchbertscore.lightning import BERTScoreCallback

pytestmark = ON_GPU

CUDA = {"accelerator": "cuda", "devices": 1}


@pytest.fixture
def metric(bert):
    return BERTScore(bert, num_layers=3, encoder_dtype="float32")


@pytest.fixture
def uploads(monkeypatch):
    return internals.record_uploads(monkeypatch)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_training_and_the_metric_leave_each_other_alone(bert, precision):
    def train(validation):
        L.seed_everything(0)
        module = Module(BERTScore(bert, num_layers=2, encoder_dtype="float32"), "dict")
        options = CUDA | {"precision": precision, "max_epochs": 3}
        trainer = L.Trainer(**QUIET | options, callbacks=[BERTScoreCallback()])
        module.validation_step = module.validation_step if validation else lambda *_: None
        trainer.fit(module, loader(8), loader(13))
        return module, trainer.callback_metrics, torch.cuda.get_rng_state()

    (scored, logged, state), (plain, _, plain_state) = train(True), train(False)
    assert all(map(torch.equal, scored.parameters(), plain.parameters()))
    assert torch.equal(state, plain_state)
    assert_close(logged["bertscore_f1"].cpu(), expected(on("cpu", bert), 13, 2).mean(), 1e-5)


class EachStep(Module):
    def validation_step(self, batch, batch_idx):
        self.bertscore([f"{pred} {self.current_epoch}" for pred in batch["pred"]], batch["refs"])
        self.log_dict(self.bertscore)

    def on_train_batch_start(self, batch, batch_idx):
        assert not any(weight.is_cuda for weight in internals.model_of(self.bertscore).buffers())


def test_a_validation_with_forward_and_wandb_tables_uploads_once(metric, uploads, tmp_path):
    logger, module = WandbLogger(save_dir=tmp_path, offline=True), EachStep(metric)
    options = CUDA | {"logger": logger, "num_sanity_val_steps": 0}
    try:
        fit(module, BERTScoreCallback(worst=5, followed=5), epochs=2, **options)
    finally:
        logger.experiment.finish()
    assert uploads.count(3) == 2
    history, scores = read_wandb(tmp_path)["history"], metric.last_scores
    assert sum("bertscore_worst._type" in row for row in history) == 2
    exact = Scorer(metric.settings, device="cpu").score(scores.predictions, scores.references)
    assert_close(curve(history, "bertscore_f1")[-1][1], exact.mean(), 1e-5)


class Holder(L.Callback):
    def __init__(self, metric):
        self.metrics = [metric]

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metrics[0].update(batch["pred"], batch["refs"])

    def on_validation_epoch_end(self, trainer, module):
        self.scores = self.metrics[0].scores()


@pytest.mark.parametrize("accelerator", ["cuda", "cpu"])
def test_a_metric_that_nobody_moves_scores_on_the_trainers_device(metric, uploads, accelerator):
    torch.zeros(1, device="cuda")
    holder, module = Holder(metric), Module(torch.nn.Identity())
    module.validation_step = lambda *_: None
    trainer = L.Trainer(**QUIET | CUDA | {"accelerator": accelerator}, callbacks=[holder])
    trainer.validate(module, loader(9), verbose=False)
    assert uploads.count(3) == (accelerator == "cuda") and holder.scores.warnings == ()
    assert_close(holder.scores, Scorer(metric.settings, device="cpu").score(*corpus(9)), 1e-5)


@pytest.mark.filterwarnings("always::torchbertscore.BERTScoreWarning")
@pytest.mark.parametrize(("device", "warnings"), [(None, 1), ("cpu", 0)])
@pytest.mark.parametrize("kind", [BERTScore, torchmetrics.BERTScore])
def test_outside_a_trainer_an_idle_gpu_gets_one_warning(bert, kind, device, warnings, recwarn):
    torch.zeros(1, device="cuda")
    metric = kind(str(bert), num_layers=2, device=device)
    for seed in range(2):
        metric(sentences(3, seed), sentences(3, 9))
        metric.compute()
    assert ["runs on the CPU, although" in str(w.message) for w in recwarn].count(True) == warnings


@pytest.mark.usefixtures("fresh")
def test_an_error_in_a_validation_gives_the_memory_back(metric, uploads):
    module = EachStep(metric)
    module.on_validation_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        L.Trainer(**QUIET | CUDA).validate(module, loader(9))
    assert uploads.count(3) == 1 and internals.count_weights_on_gpu() == 0


SPY = """
import atexit, runpy, sys
import pytest
from tests.internals.encoder import record_plans

plans = record_plans(pytest.MonkeyPatch())
atexit.register(lambda: print(*sorted(set(plans)), sep="\\n"))
sys.argv = sys.argv[1:]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.shared
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the E2E data")
def test_the_hydra_example_on_real_data_gives_the_cpus_score(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    rows = (SHARED / "data/e2e-validation.jsonl").read_text("utf-8").splitlines()[::40]
    (tmp_path / "validation.jsonl").write_text("\n".join(rows), "utf-8")
    overrides = [
        *("data=files", f"data.train.path={SHARED}/data/e2e-train.jsonl"),
        *(f"data.validation.path={tmp_path}/validation.jsonl", "data.validation.target=references"),
        *("trainer.accelerator=cuda", "trainer.max_epochs=2", "trainer.limit_train_batches=3"),
        *("model.max_target_length=32", f"hydra.run.dir={tmp_path}/run"),
    ]
    program = with_cuda(tmp_path / "spy.py", ROOT / "examples/finetune.py", *overrides)
    out = run(*program, cwd=tmp_path, cuda=True)
    dtype = "float16" if PAIRED_GAINS else "float32"
    assert f"the fused forward in {dtype} with variable-length attention on cuda:0" in out
    assert (tmp_path / "run/report.html").is_file()
    (index,) = tmp_path.glob("run/scores/*/run.json")
    last = Scores.load(index.with_name(json.loads(index.read_text())["scores"][-1]["file"]))
    exact = Scorer(DISTILBERT, device="cpu").score(last.predictions, last.references)
    print(
        f"{len(last)} examples, F1 {last.mean():.4f}, error {(last.f1 - exact.f1).abs().max():.1e}"
    )
    assert_close(last, exact, 1e-4)
    assert f"|dtype:{dtype}|" in last.signature and last.warnings == () and not last.empty
