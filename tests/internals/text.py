"""What the tests of text and of the catalog cannot reach through public names."""

from torchbertscore.catalog import models
from torchbertscore.results.scores import length_ratio, sign_shares
from torchbertscore.text import language, splitters
from torchbertscore.text.splitters import WordTable, splits_at_spaces
from torchbertscore.text.tokenizer import Tokens, split_windows, stretches_of

__all__ = [
    "Tokens",
    "WordTable",
    "length_ratio",
    "sign_shares",
    "split_windows",
    "splits_at_spaces",
    "stretches_of",
]


def use_as_default(monkeypatch, lang, model):
    """A small model in place of a default of 1.4 GB."""
    monkeypatch.setitem(models._data("models")["languages"], lang, model)


def would_refuse(model, references):
    """What a first `update` decides, without the cost of a metric for each batch."""
    return models.language_warning(model, [[text] for text in references]) is not None


def reload_languages_at_each_use(monkeypatch):
    monkeypatch.setattr(language, "_identifier", language._identifier.__wrapped__)


def limit_word_table(monkeypatch, words):
    monkeypatch.setattr(splitters, "_MOST_WORDS", words)


def size_of(table):
    return len(table._ids)
