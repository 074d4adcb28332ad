"""Fine-tune a seq2seq model, with BERTScore curves: python examples/finetune.py [overrides]"""

import subprocess
import sys
from pathlib import Path

import hydra
import lightning as L
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from omegaconf import DictConfig

from torchbertscore.lightning import BERTScoreCallback


@hydra.main(version_base="1.3", config_path="../configs", config_name="finetune")
def main(config: DictConfig) -> float:
    folder = Path(HydraConfig.get().runtime.output_dir)
    L.seed_everything(config.seed)
    data = instantiate(config.data, _convert_="all")
    module = instantiate(config.model, bertscore=instantiate(config.metric), seed=config.seed)

    # A resumed run goes on with the scores that lie beside its checkpoint.
    earlier = Path(config.resume).resolve().parents[1] / "scores" if config.resume else None
    scores = earlier if earlier and earlier.is_dir() else folder / "scores"
    checkpoints = folder / "checkpoints"
    best = ModelCheckpoint(
        checkpoints, "best", f"{config.metric.prefix}f1", mode="max", save_weights_only=True
    )
    last = ModelCheckpoint(checkpoints, "last", enable_version_counter=False)
    logger = instantiate(config.logger)
    callbacks = [BERTScoreCallback(worst=5, followed=5, save_dir=scores), best, last]
    trainer = instantiate(config.trainer, _partial_=True)(logger=logger, callbacks=callbacks)

    if config.resume is None:
        trainer.validate(module, data, verbose=False)  # where the curve starts
    trainer.fit(module, data, ckpt_path=config.resume)

    if trainer.is_global_zero:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()  # under --multirun, the next job gets a run of its own
        report = folder / "report.html"
        print(f"\n$ torchbertscore compare {scores} --report {report}", flush=True)
        command = ["compare", scores, "--report", report, "--alone"]
        if subprocess.run([sys.executable, "-m", "torchbertscore", *command]).returncode == 0:
            print(f"\nBest checkpoint: {best.best_model_path}\nReport: {report}")
    return float(best.best_model_score or 0)  # for Hydra's sweepers


if __name__ == "__main__":
    main()
