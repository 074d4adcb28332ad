"""A plain PyTorch loop: torchrun --nproc-per-node 2 examples/plain_loop.py"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from weather import make_examples

from torchbertscore import BERTScore, collate, hf

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device)
parallel = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
bertscore = BERTScore("distilbert-base-uncased").to(device)


def batches(count: int, seed: int) -> DataLoader:
    examples = make_examples(count, seed)
    return DataLoader(examples, 4, sampler=DistributedSampler(examples), collate_fn=collate)


model.train()
for batch in batches(16, seed=1):
    targets = [references[0] for references in batch["references"]]
    inputs = tokenizer(batch["source"], text_target=targets, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    parallel(**inputs.to(device)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

for batch in batches(7, seed=2):  # the sampler repeats one of the 7, and the metric drops it
    answers = hf.generate(parallel, tokenizer, batch["source"], max_new_tokens=32)
    bertscore.update(answers, batch["references"])
means = bertscore.compute()  # on every rank
if dist.get_rank() == 0:
    print(f"F1: {means['bertscore_f1']:.6f} on {len(bertscore.scores())} examples")
bertscore.reset()
dist.destroy_process_group()
