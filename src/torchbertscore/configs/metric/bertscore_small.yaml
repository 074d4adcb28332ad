# English, with a twelfth of the standard's arithmetic. It agrees with people better than distilbert.
defaults:
  - bertscore
  - _self_

model: cross-encoder/nli-deberta-v3-xsmall
