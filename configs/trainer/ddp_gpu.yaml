defaults:
  - default
  - _self_

accelerator: gpu
devices: auto
strategy: ddp
precision: bf16-mixed
