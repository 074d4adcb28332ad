# English, with a sixth of the standard's arithmetic.
defaults:
  - bertscore
  - _self_

model: distilbert-base-uncased
