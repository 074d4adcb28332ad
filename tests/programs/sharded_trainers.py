"""`attach` under the Trainer's FSDP 2 and ZeRO-3, and `generate` on sharded models, on two CPU
ranks. Run by tests/hf/test_attachment.py."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from accelerate import DistributedType, PartialState
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from tests import trainers
from tests.hf import media
from tests.support import SMALL, assert_close, end_rank
from tests.trainers import LABELS, PROMPTS, SOURCES, llama, one_at_a_time, t5
from torchbertscore import BERTScore, Scorer
from torchbertscore.hf import attach, generate

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
deepspeed.init_distributed("gloo")
RANK, FOLDER, SCORER = dist.get_rank(), Path(sys.argv[1]), Scorer(SMALL)
ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def is_sharded(model):
    return all(isinstance(p, DTensor) or hasattr(p, "ds_id") for p in model.parameters())


def lora():
    return peft.get_peft_model(
        llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )


def generate_steps_together_and_leaves_the_weights_sharded():
    mesh = init_device_mesh("cpu", (2,))
    for make, prompts in ((llama, PROMPTS), (t5, SOURCES), (lora, PROMPTS)):
        expected = one_at_a_time(make(), prompts)
        for version in (1, 2):
            model = make()
            layers = [m for m in model.modules() if type(m).__name__.endswith(("Block", "rLayer"))]
            if version == 1:
                policy, cpu = ModuleWrapPolicy({type(layers[0])}), torch.device("cpu")
                model = FullyShardedDataParallel(
                    model, auto_wrap_policy=policy, device_id=cpu, use_orig_params=True
                )
            for module in (*layers, model) if version == 2 else ():
                fully_shard(module, mesh=mesh)
            for cut in (9, 0):  # a rank with fewer batches, then one with no prompt
                mine = slice(cut) if RANK else slice(cut, None)
                options = {"batch_size": 4, "max_new_tokens": 6}
                found = generate(model, trainers.tokenizer(), prompts[mine], **options)
                assert found == expected[mine], (make, version)
            assert version == 1 or all(isinstance(p, DTensor) for p in model.parameters())


def media_are_refused_on_a_sharded_model():
    model = fully_shard(media.captioner(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="not supported under FSDP"):
        generate(model, trainers.tokenizer(), [media.caption_row(0)][:RANK])


def train(name, make, rows, wanted, **options):
    options |= {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.02}
    options |= {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
    options |= {"use_cpu": False, "generation_max_length": None, "optim": "adamw_torch"}
    trainer = hf.Trainer(
        make(),
        trainers.arguments(FOLDER / name, **options | {"per_device_eval_batch_size": 5}),
        data_collator=trainers.pad,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=trainers.tokenizer(),
    )
    if wanted:  # one rank has two batches, and the other has one
        attach(trainer, BERTScore(SMALL), max_new_tokens=6)
    trainer.train()
    assert is_sharded(trainer.model)
    dist.barrier()
    return {row["step"]: row.get("eval_bertscore_f1") for row in trainer.state.log_history[:-1]}


def checkpoints_give_the_logged_value(name, kind, makers, **options):
    for make in makers:
        rows = trainers.dataset() if make is t5 else trainers.chat_dataset()
        prompts = SOURCES if make is t5 else PROMPTS
        plain, ours = (f"{name}-{make.__name__}-{wanted}" for wanted in (False, True))
        # Accelerate shards only on accelerators, so it is told that these ranks are such.
        with patch.object(PartialState, "_prepare_backend", lambda *_: ("gloo", kind)):
            train(plain, make, rows, False, **options)
            curve = train(ours, make, rows, True, **options)
        hf.integrations.deepspeed.unset_hf_deepspeed_config()
        assert list(curve) == [1, 2]
        for step, f1 in curve.items():
            load = type(make()).from_pretrained
            model, twin = (load(FOLDER / run / f"checkpoint-{step}") for run in (ours, plain))
            assert_close(f1, SCORER.score(one_at_a_time(model, prompts), LABELS).mean())
            assert all(map(torch.equal, model.parameters(), twin.parameters()))


def batches_do_not_grow_on_a_sharded_model(kind, **options):
    """With this vocabulary, the memory of the evaluation's logits would allow one batch a rank."""
    with patch.object(PartialState, "_prepare_backend", lambda *_: ("gloo", kind)):
        options |= {"use_cpu": False, "optim": "adamw_torch", "max_steps": 1}
        options |= {"eval_strategy": "steps", "eval_steps": 1}
        rows = [{"input_ids": [2, 3] * 20, "labels": [-100] * 4 + [2, 3] * 18}] * 12
        trainer = trainers.causal_trainer(FOLDER / "sizes", llama(vocab_size=4000), rows, **options)
        sizes = []
        count = hf.LogitsProcessorList([lambda ids, scores: sizes.append(len(ids)) or scores])
        attach(trainer, BERTScore(SMALL), max_new_tokens=1, logits_processor=count)
        trainer.train()
    assert is_sharded(trainer.model) and sizes == [4, 2], sizes


def sft_with_lora_starts_at_the_one_process_value(kind, **options):
    with patch.object(PartialState, "_prepare_backend", lambda *_: ("gloo", kind)):
        rows = Dataset.from_list(trainers.ROWS)
        options |= {"bf16": False, "report_to": "none", "optim": "adamw_torch"}
        options |= {"max_steps": 1, "eval_on_start": True, "eval_strategy": "steps"}
        args = trl.SFTConfig(str(FOLDER / "sft"), save_strategy="no", **options)
        words = trainers.tokenizer()
        trainer = trl.SFTTrainer(lora(), args, None, rows, rows, processing_class=words)
        metric = attach(trainer, BERTScore(SMALL), max_new_tokens=6)
        if "deepspeed" in options:  # it prepares another engine for an evaluation alone
            trainer.evaluate()
        else:
            trainer.train()
    hf.integrations.deepspeed.unset_hf_deepspeed_config()
    expected = SCORER.score(one_at_a_time(lora()), LABELS)
    assert is_sharded(trainer.model) and len(metric.scores()) == len(LABELS)
    assert_close(trainer.state.log_history[0]["eval_bertscore_f1"], expected.mean())


generate_steps_together_and_leaves_the_weights_sharded()
media_are_refused_on_a_sharded_model()
sft_with_lora_starts_at_the_one_process_value(DistributedType.MULTI_GPU, fsdp=True)
batches_do_not_grow_on_a_sharded_model(DistributedType.MULTI_GPU, fsdp=True)
# Accelerate itself cannot shard T5's tied embeddings with FSDP 2.
checkpoints_give_the_logged_value("fsdp", DistributedType.MULTI_GPU, [llama], fsdp=True)
os.environ.pop("ACCELERATE_USE_FSDP")
sft_with_lora_starts_at_the_one_process_value(DistributedType.MULTI_CPU, deepspeed=ZERO3)
checkpoints_give_the_logged_value("zero", DistributedType.MULTI_CPU, [llama, t5], deepspeed=ZERO3)
print(f"rank {RANK} of {dist.get_world_size()} agrees\n", end="")
end_rank()
