_target_: lightning.pytorch.loggers.WandbLogger
project: torchbertscore
save_dir: ${hydra:runtime.output_dir}
offline: true # false needs `wandb login`
