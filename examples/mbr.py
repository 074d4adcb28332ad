"""Minimum-Bayes-risk decoding: of several samples, keep the one that agrees most with the rest."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from torchbertscore import Scorer, hf

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
prompt = (
    "summarize: The council voted on Monday to close the old bridge to cars, after engineers "
    "found cracks in two pillars. Cyclists may still cross. Repairs will take about a year."
)
samples = hf.generate(model, tokenizer, [prompt] * 12, do_sample=True, max_new_tokens=32)

# Each sample is embedded once, although it takes part in 23 pairs.
f1 = Scorer("distilbert-base-uncased").pairwise(samples, samples).f1
utility = (f1.sum(1) - f1.diagonal()) / (len(samples) - 1)
for index in utility.argsort(descending=True):
    print(f"{utility[index]:.4f}  {samples[index]}")
print("Chosen:", samples[utility.argmax()])
