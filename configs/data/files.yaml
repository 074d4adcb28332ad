# Your JSONL, CSV, TSV or Parquet files: data=files data.train.path=... data.validation.path=...
_target_: text_data.TextData
batch_size: 8
validation_batch_size: 64
train:
  _target_: text_data.from_file
  path: ???
  source: source
  target: target # a string, or a list of references
validation:
  _target_: text_data.from_file
  path: ???
  source: ${..train.source}
  target: ${..train.target}
  group: null # a column to break the scores down by
