"""What the tests of the metric and its trainers need from behind the public names."""

import inspect
import re
from contextlib import contextmanager

from torchbertscore import Settings
from torchbertscore.catalog import models
from torchbertscore.cli.arguments import build_parser
from torchbertscore.cli.main import main
from torchbertscore.distributed import Ranks, share
from torchbertscore.encoder import open_model
from torchbertscore.inputs import Examples, check_examples
from torchbertscore.metric.state import Batch
from torchbertscore.scoring.engine import Engine

__all__ = ["Examples", "Ranks", "build_parser", "check_examples", "main", "models", "share"]


def drop_private_name_of_lightning(monkeypatch, name):
    """For our code, reading a name that Lightning lacks is the same as Lightning renaming it."""
    from torchbertscore.lightning import internals

    source = inspect.getsource(internals)
    renamed = re.sub(rf"\.{name}\b", f".{name}_gone", source)
    assert renamed != source
    exec(renamed, changed := {"__name__": internals.__name__})
    for key, value in changed.items():
        if inspect.isfunction(value):
            monkeypatch.setattr(internals, key, value)


def count_held_weights(monkeypatch):
    """A list with an entry for each hold on an encoder's weights that is open."""
    held, keep = [], Engine.keep_weights

    @contextmanager
    def counted(self):
        with keep(self):
            held.append(id(self))
            try:
                yield
            finally:
                held.remove(id(self))

    monkeypatch.setattr(Engine, "keep_weights", counted)
    return held


def model_folder(model):
    return open_model(Settings(model)).folder


def use_small_default_encoder(monkeypatch):
    monkeypatch.setattr(models, "model_for", lambda lang: "distilbert-base-uncased")


def count_decoded_batches(monkeypatch):
    decoded, decode = [], Batch.decode
    monkeypatch.setattr(Batch, "decode", lambda batch: decoded.append(1) or decode(batch))
    return decoded
