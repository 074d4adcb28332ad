# The standard, and checked_f1 beside it, which an NLI model lowers for a false sentence.
defaults:
  - bertscore
  - _self_

entailment: true
