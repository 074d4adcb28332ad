defaults:
  - model: t5_small
  - data: weather
  - metric: bertscore_fast
  - trainer: default
  - logger: wandb
  - experiment: null
  - _self_

seed: 0
resume: null # a checkpoint to go on from, such as outputs/.../checkpoints/last.ckpt

hydra:
  job_logging:
    loggers: # or each request to the hub is printed
      httpx: { level: WARNING }
      httpx2: { level: WARNING }
  job:
    env_set:
      WANDB_ERROR_REPORTING: "false"
