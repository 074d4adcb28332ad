from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import default_collate
from transformers import AutoTokenizer

from torchbertscore import BERTScoreWarning, collate
from torchbertscore.inputs import Examples, check_examples


@pytest.mark.parametrize(
    "make",
    [list, tuple, np.array, iter, OmegaConf.create, lambda x: pd.Series(x, index=[7, 3])],
)
def test_every_kind_of_sequence_gives_plain_text(make):
    found = check_examples(make(["a", "b"]), make(["c", "d"]), make([2, 1]), make(["x", "y"]))
    assert found == Examples(["a", "b"], [("c",), ("d",)], [2, 1], ["x", "y"])
    assert type(found.predictions[0]) is str and type(found.ids[0]) is int


def test_bare_strings_and_mixed_targets():
    assert check_examples("ab", "cd", 4, "g") == Examples(["ab"], [("cd",)], [4], ["g"])
    assert check_examples("ab", ["c", "d"]).references == [("c", "d")]
    mixed = OmegaConf.create(["c", ["d", "e"]])
    assert check_examples(["a", "b"], mixed).references == [("c",), ("d", "e")]
    frame = pd.DataFrame({"A": ["c", "e"], "B": ["d", "f"]})
    assert check_examples(["a", "b"], frame).references == [("c", "d"), ("e", "f")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], ["c"]), "preds has 2 examples and target has 1"),
        ((["a", None], ["c", "d"]), r"preds\[1\] is None"),
        ((["a", "b"], pd.Series(["c", np.nan])), r"target\[1\] is NaN"),
        ((["a"], [["c", None]]), r"target\[0\]\[1\] is None"),
        ((["a"], [[]]), r"target\[0\] is an empty list"),
        ((["a" * 1_000_001], ["c"]), r"preds\[0\] has 1,000,001 characters"),
        (({"a"}, ["c"]), "ordered sequence"),
        (([b"a"], ["c"]), r"preds\[0\] is b'a'"),
        ((None, ["c"]), "preds is None"),
        ((torch.tensor([[1, 2]]), ["c"]), "decode_with"),
        ((["a"], ["c"], [1, 2]), "ids has 2 entries"),
        ((["a"], ["c"], [0.5]), r"ids\[0\] is 0.5"),
        ((["a", "b", "c"], default_collate([["d", "e"]] * 3)), "looks transposed"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_examples(*arguments)


def test_a_square_batch_from_default_collate_warns():
    with pytest.warns(BERTScoreWarning, match="may be transposed"):
        check_examples(["a", "b"], default_collate([["c", "d"], ["e", "f"]]))


def test_token_ids_lose_their_padding_and_ignored_labels():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    texts = ["The bridge is closed.", "Yes"]
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    labels = ids.masked_fill(ids == 0, -100)
    several = torch.stack([labels, torch.full_like(labels, -100)], 1)
    for target in (labels, labels.numpy(), list(labels), several):
        found = check_examples(ids, target, decode_with=tokenizer)
        assert found == Examples(texts, [(text,) for text in texts])
    assert check_examples([[1, -100]], ["x"], decode_with=str).predictions == ["[1]"]


def test_collate_keeps_references_and_stacks_the_rest():
    rows = [
        {"x": torch.ones(2), "n": 1, "refs": ["a", "b"]},
        {"x": torch.ones(2), "n": 2, "refs": "c"},
    ]
    batch = collate(rows)
    assert (batch["x"].shape, batch["n"].tolist()) == ((2, 2), [1, 2])
    assert batch["refs"] == [["a", "b"], "c"]
    assert collate([("s", ("a", "b")), ("t", ("c", "d"))]) == [["s", "t"], [["a", "b"], ["c", "d"]]]
    assert collate([("s", "a"), ("t", "b")]) == [["s", "t"], ["a", "b"]]
    assert collate([["s", "a"], ["t", "b"]]) == [["s", "t"], ["a", "b"]]
    Row = namedtuple("Row", "source refs")
    assert collate([Row("s", ["a"]), Row("t", ["b"])]).refs == [["a"], ["b"]]
