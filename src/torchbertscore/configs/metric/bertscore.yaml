# The standard: bert-score's encoder and layer, so that scores compare with those in papers.
# Every argument is listed, so that none needs a `+` on the command line. null is its default.
_target_: torchbertscore.BERTScore
model: null # the model for lang: roberta-large for English
lang: en
num_layers: null
known_as: null
revision: null
idf: false
rescale_with_baseline: false
baseline_path: null
long_text: window
max_length: null
device: null
encoder_dtype: auto
batch_tokens: null
cache_bytes: null
offload: null
progress: null
trust_remote_code: false
prefix_space: null
token: null # prefer the HF_TOKEN variable: Hydra saves the config beside the run
cache_dir: null
local_files_only: false
entailment: false
support: false
prefix: val/bertscore_
measure: null
