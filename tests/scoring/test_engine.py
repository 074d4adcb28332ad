"""How far a batch travels, and what ranks do when a device is full."""

import sys
from pathlib import Path

import lightning as L
import pytest
import torch

import torchbertscore
from tests.loops import QUIET, Module, loader
from tests.support import ROOT, run, torchrun

SOURCE = str(Path(torchbertscore.__file__).parent)


def test_a_validation_passes_few_files_and_attention_lies_few_frames_deep():
    files, depths = set(), []

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            files.add(frame.f_code.co_filename.removeprefix(SOURCE))
        elif event == "c_call" and argument is torch.nn.functional.scaled_dot_product_attention:
            stack = []
            while frame:
                if frame.f_code.co_filename.startswith(SOURCE):
                    stack.append(frame.f_code.co_qualname)
                frame = frame.f_back
            depths.append(stack)

    trainer, module = L.Trainer(**QUIET), Module(log="dict")
    trainer.validate(module, loader(4), verbose=False)  # loads the encoder
    batches = loader(4, seed=1)
    sys.setprofile(watch)
    try:
        trainer.validate(module, batches, verbose=False)
    finally:
        sys.setprofile(None)
    assert len(files) <= 35, sorted(files)
    assert len(max(depths, key=len)) <= 16, max(depths, key=len)


@pytest.mark.slow
def test_ranks_with_room_score_the_share_of_those_without():
    assert run(*torchrun(3), ROOT / "tests" / "programs" / "full_ranks.py").count("passed") == 3
