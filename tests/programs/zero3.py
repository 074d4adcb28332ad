"""Run under torchrun. The example trains under DeepSpeed ZeRO-3, and is scored beside it."""

import gc
import shutil
import sys
import warnings
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled

from tests.support import ROOT, SMALL, assert_close, corpus, end_rank, folder_of
from torchbertscore import BERTScore, BERTScoreReward, BERTScoreWarning, Scorer

sys.path.insert(0, str(ROOT / "examples"))
from seq2seq import Seq2Seq
from weather import make_examples

warnings.simplefilter("error", BERTScoreWarning)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
deepspeed.init_distributed("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
FOLDER, T5 = Path(sys.argv[1], str(RANK)), Path(sys.argv[1], "t5")
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
}
PREDS, REFS = corpus(5)

# Both are made before DeepSpeed has any say.
ALONE = Scorer(SMALL, cache_bytes=0)
EXPECTED = ALONE.score(PREDS, REFS)
if RANK == 0:
    sizes = {"d_model": 32, "d_ff": 64, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 1}
    torch.manual_seed(0)
    t5_small = folder_of("t5-small")
    t5 = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(t5_small, **sizes))
    t5.save_pretrained(T5)
    AutoTokenizer.from_pretrained(t5_small).save_pretrained(T5)
dist.barrier()


def unloaded(name):
    """A metric on its own copy of the model, so that it has to load the weights."""
    return BERTScore(shutil.copytree(folder_of(SMALL), FOLDER / name), known_as=SMALL)


def batch_of(examples):
    return {key: [example[key] for example in examples] for key in ("source", "references")}


def the_example_trains_and_gets_the_one_process_value():
    module = Seq2Seq(str(T5), unloaded("example"), 0.05, 32, 8)
    assert module.model.shared.weight.numel() == 0  # partitioned
    module.log = module.log_dict = lambda *_, **__: None  # Lightning's strategy refuses a CPU
    module.forward = lambda batch: module.training_step(batch, 0)
    optimizer = module.configure_optimizers()
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=CONFIG)[0]
    validation, losses = make_examples(7, seed=1), []
    for epoch in range(2):
        engine.train()
        for step in range(3):
            loss = engine(batch_of(make_examples(4, seed=100 * RANK + 10 * epoch + step)))
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        engine.eval()
        with torch.no_grad():
            module.validation_step(batch_of(validation[RANK::SIZE]), 0)
        f1, scores = module.bertscore.compute()["bertscore_f1"], module.bertscore.scores()
        module.bertscore.reset()
        assert sorted(scores.references) == sorted(e["references"] for e in validation)
        assert_close(scores, ALONE.score(scores.predictions, scores.references))
        assert_close(f1, scores.mean())
        assert f1 > 0
    assert losses[-1] < losses[0], losses


def a_rank_with_no_share_leaves_nobody_waiting():
    metric = unloaded("no-share")
    if RANK == 0:
        metric.update(PREDS[:1], REFS[:1])
    assert_close(metric.scores(), EXPECTED.select([0]))


def zero_init_reaches_neither_loading_nor_scoring():
    with deepspeed.zero.Init(config_dict_or_path=CONFIG, dtype=torch.bfloat16):
        metric = unloaded("init")
        if RANK == 1:  # on one rank alone, so that any collective would hang
            assert_close(metric.scorer.score(PREDS, REFS), EXPECTED)
        else:
            metric.update(PREDS, REFS)
        assert_close(metric.compute()["bertscore_f1"], EXPECTED.mean())
        weight = torch.nn.Linear(4, 4).weight
        assert weight.numel() == 0 and weight.dtype == torch.bfloat16  # still in force
    assert torch.nn.Linear(4, 4).weight.numel() == 16


def a_reward_loads_and_scores_on_one_rank_alone():
    if RANK == 1:
        folder = shutil.copytree(folder_of(SMALL), FOLDER / "reward")
        assert_close(BERTScoreReward(folder, known_as=SMALL)(PREDS, reference=REFS), EXPECTED.f1)


def on_device_reaches_neither():
    with deepspeed.OnDevice(torch.float16, "meta"):
        scores = unloaded("on-device").scorer.score(PREDS, REFS)
        assert torch.zeros(1).is_meta
    assert_close(scores, EXPECTED)


zero3 = HfDeepSpeedConfig(CONFIG)  # while this lives, transformers partitions what it loads
for check in (
    the_example_trains_and_gets_the_one_process_value,
    a_rank_with_no_share_leaves_nobody_waiting,
    zero_init_reaches_neither_loading_nor_scoring,
    a_reward_loads_and_scores_on_one_rank_alone,
    on_device_reaches_neither,
):
    gc.collect()
    check()
    assert is_deepspeed_zero3_enabled()
    dist.barrier()
print(f"rank {RANK} of {SIZE} passed\n", end="")
end_rank()
