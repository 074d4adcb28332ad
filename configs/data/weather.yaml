# Weather reports that examples/weather.py makes up. It needs no download.
_target_: text_data.TextData
batch_size: 8
validation_batch_size: 64
train:
  _target_: weather.make_examples
  count: 96
  seed: 1
validation:
  _target_: weather.make_examples
  count: 64
  seed: 2
