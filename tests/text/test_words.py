import random
from functools import partial

import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from transformers import AutoTokenizer

from tests.internals.text import WordTable, limit_word_table, size_of, splits_at_spaces
from tests.support import SMALL, folder_of, sentences

PIECES = [
    *("the", "River", "'s", "n't", "12", "3.5", ",", "...", "-", "é", "e\u0301", "\u0301", "ΟΔΟΣ"),
    *("中文", "\U0001f389", "<mask>", "<s>", "[SEP]", "x" * 45, "\t", "\n", "\u00a0", "\u200b"),
    *[" "] * 12,
]


def byte_level(add_prefix_space):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts(300, seed=0), trainer)
    backend.add_special_tokens(["<s>", AddedToken("<mask>", lstrip=True)])
    return backend


def encode(backend, texts):
    return [backend.encode(text, add_special_tokens=False).ids for text in texts]


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 9))) for _ in range(count)]


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "bytes with a prefix space"])
def test_word_by_word_gives_the_ids_of_the_whole_text(kind, monkeypatch):
    if kind == "wordpiece":
        backend = AutoTokenizer.from_pretrained(folder_of(SMALL)).backend_tokenizer
    else:
        backend = byte_level(kind != "bytes")
    assert splits_at_spaces(backend)
    limit_word_table(monkeypatch, 500)
    table = WordTable(partial(encode, backend))
    for seed in range(30):
        some = texts(100, seed)
        assert table(some) == encode(backend, some)
        assert size_of(table) < 1000


def test_a_known_word_is_not_tokenized_again():
    backend, seen = byte_level(False), []
    table = WordTable(lambda some: seen.extend(some) or encode(backend, some))
    for seed in range(3):
        table(sentences(20, seed))
    assert len(seen) == len(set(seen)) > 20


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["new york"]),
        lambda backend: backend.add_tokens([" york"]),
        lambda backend: backend.add_tokens([AddedToken("<r>", rstrip=True)]),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda backend: setattr(backend.pre_tokenizer, "use_regex", False),
    ],
)
def test_a_tokenizer_that_looks_across_spaces_gets_whole_texts(change):
    backend = byte_level(False)
    change(backend)
    assert not splits_at_spaces(backend)
