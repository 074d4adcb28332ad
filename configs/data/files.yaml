# Your JSONL, CSV, TSV, Parquet or .xlsx files: data=files data.train.path=... data.validation.path=...
_target_: text_data.TextData
batch_size: 8
validation_batch_size: 64
train:
  _target_: text_data.from_file
  path: ???
  source: source
  target: target # a string, or a list of references
  encoding: null # such as cp1252; UTF-8, UTF-16 and UTF-32 need none
validation:
  _target_: text_data.from_file
  path: ???
  source: ${..train.source}
  target: ${..train.target}
  encoding: ${..train.encoding}
  group: null # a column to break the scores down by
