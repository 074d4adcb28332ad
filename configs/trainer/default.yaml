_target_: lightning.Trainer
accelerator: auto
devices: 1
strategy: auto
precision: 32-true
max_epochs: 6
limit_train_batches: 1.0
gradient_clip_val: 1.0
log_every_n_steps: 4
num_sanity_val_steps: 0 # the example validates in full before it trains
enable_model_summary: false
default_root_dir: ${hydra:runtime.output_dir}
