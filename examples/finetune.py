"""Fine-tune a seq2seq model, with BERTScore curves: python examples/finetune.py [overrides]"""

from pathlib import Path

import hydra
import lightning as L
from curve import Curve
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

    curve = Curve(folder)
    checkpoints = folder / "checkpoints"
    best = ModelCheckpoint(
        checkpoints, "best", f"{config.metric.prefix}f1", mode="max", save_weights_only=True
    )
    last = ModelCheckpoint(checkpoints, "last", enable_version_counter=False)
    logger = instantiate(config.logger)
    callbacks = [BERTScoreCallback(), curve, best, last]
    trainer = instantiate(config.trainer, _partial_=True)(logger=logger, callbacks=callbacks)

    if config.resume is None:
        trainer.validate(module, data, verbose=False)  # where the curve starts
    trainer.fit(module, data, ckpt_path=config.resume)

    if trainer.is_global_zero:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()  # under --multirun, the next job gets a run of its own
        curve.draw(folder / "curve.png")
        print(f"\n{curve.table()}\n")
        print(f"Best checkpoint: {best.best_model_path}\nCurve: {folder / 'curve.png'}")
    return max(row["f1"] for row in curve.rows)


if __name__ == "__main__":
    main()
