# A data set from the hub. Copy this file for another.
_target_: text_data.TextData
batch_size: 8
validation_batch_size: 32
train:
  _target_: text_data.from_hub
  path: EdinburghNLP/xsum
  split: train[:2000]
  source: document
  target: summary
validation:
  _target_: text_data.from_hub
  path: ${..train.path}
  split: validation[:200]
  source: ${..train.source}
  target: ${..train.target}
