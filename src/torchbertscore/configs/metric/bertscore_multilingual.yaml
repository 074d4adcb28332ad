# bert-score's model for languages without one of their own. Set lang to rescale.
defaults:
  - bertscore
  - _self_

model: bert-base-multilingual-cased
lang: null
