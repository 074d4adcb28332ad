defaults:
  - t5_small
  - _self_

name: google/flan-t5-small
