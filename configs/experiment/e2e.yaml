# @package _global_
# The E2E restaurant data, on two CPU ranks. Pass the two files' paths.
defaults:
  - override /data: files
  - override /trainer: ddp_cpu

model:
  learning_rate: 2e-4

data:
  validation:
    target: references

trainer:
  max_epochs: 3
  limit_train_batches: 20
