"""The real Whisper and SmolVLM under `attach`, on any number of ranks. Run by test_media.py."""

import sys

import torch.distributed as dist

from tests import trainers
from tests.hf import media
from tests.support import SMALL, end_rank
from torchbertscore import BERTScore
from torchbertscore.hf import attach


def answers(trainer):
    metric = attach(trainer, BERTScore(SMALL), max_new_tokens=6)
    trainer.evaluate()
    return metric.scores().predictions


model, processor = media.whisper()
rows = media.speech_rows(processor, ["en"] * 3)
found = answers(media.feature_trainer(sys.argv[1], model, processor, rows))
options = {"language": "en", "max_new_tokens": 6}
assert found == media.from_features(model, processor, rows, "input_features", **options), found
assert all(found)

model, processor = media.smolvlm()
rows = media.picture_rows([1] * 3)
trainer = trainers.trl_trainer("SFT", sys.argv[1], rows, model, processor)
trainer.prediction_step = lambda *_, **__: (None, None, None)  # the loss would only take time
found = answers(trainer)
assert found == media.from_pictures(model, processor, rows, max_new_tokens=6), found
assert len(set(found)) > 1

print("the answers agree\n", end="")
if dist.is_initialized():
    end_rank()
