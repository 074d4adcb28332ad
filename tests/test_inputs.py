from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import default_collate
from transformers import AutoTokenizer

from tests.internals.metric import Examples, check_examples
from tests.support import SMALL
from torchbertscore import BERTScore, BERTScoreWarning, Scores, collate

QUESTION = {"role": "user", "content": "q"}


def chat(answer):
    return [QUESTION, {"role": "assistant", "content": answer}]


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
        ((["a", None, pd.NA], list("cde")), r"preds\[1\] is None, and 2 of 3 .*fillna"),
        ((["a", "b"], pd.Series(["c", np.nan])), r"target\[1\] is NaN"),
        ((["a"], [["c", 1.5]]), r"target\[0\]\[1\] is 1.5"),
        ((["a"], [[None, np.nan]]), r"target\[0\] holds only missing cells"),
        ((["a"], [[]]), r"target\[0\] is an empty list"),
        ((["a"], ["c" * 1_000_001]), r"target\[0\] has 1,000,001 characters"),
        (({"a"}, ["c"]), "ordered sequence"),
        (([b"a"], ["c"]), r"preds\[0\] is b'a'"),
        ((None, ["c"]), "preds is None"),
        ((torch.tensor([[1, 2]]), ["c"]), "decode_with"),
        ((["a"], ["c"], [1, 2]), "ids has 2 entries"),
        ((["a"], ["c"], [0.5]), r"ids\[0\] is 0.5"),
        ((["a", "b", "c"], default_collate([["d", "e"]] * 3)), "looks transposed"),
        (([chat("a"), [QUESTION]], ["c", "d"]), r"preds\[1\] is a chat with no assistant message"),
        ((["a"], [["c", [QUESTION]]]), r"target\[0\]\[1\] is a chat with no assistant message"),
        (([[QUESTION, "a"]], ["c"]), r"preds\[0\]\[1\] is 'a'; expected a message"),
        (([chat(3)], ["c"]), r"the content of preds\[0\]\[1\] is 3"),
        (([[{"role": "assistant", "text": "a"}]], ["c"]), r"preds\[0\]\[0\] has no content"),
        ((["a"], [chat("c" * 1_000_001)]), r"target\[0\] has 1,000,001 characters"),
        ((["a", "b"], default_collate([chat("c"), chat("d")])), "default_collate has taken apart"),
        ((["a"], ["c"], None, None, None, ["s", "t"]), "preds has 1 examples and sources has 2"),
        ((["a"], ["c"], None, None, None, [1.5]), r"sources\[0\] is 1.5"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_examples(*arguments)


SQUARE = [["c", "d"], ["e", "f"]]


@pytest.mark.parametrize("name", ["target", "sources"])
def test_a_square_batch_from_default_collate_is_refused(name):
    sides = {"target": ["c", "e"]} | {name: default_collate(SQUARE)}
    with pytest.raises(ValueError, match=f"{name} looks transposed.*torchbertscore.collate"):
        BERTScore(SMALL).update(["a", "b"], **sides)


def test_a_short_last_batch_is_never_taken_for_a_transposed_one():
    metric, references = BERTScore(SMALL), [[f"{k} a", f"{k} b"] for k in range(5)]
    for rows in (references[:3], references[3:]):
        metric.update([row[0] for row in rows], list(zip(*default_collate(rows), strict=True)))
    assert metric.scores().references == references


def test_missing_cells_are_no_references_groups_or_sources(scorer):
    frame = pd.DataFrame({"a": ["x", "y"], "b": [None, "z"], "group": [1, np.nan]})
    for table in (frame, frame.convert_dtypes()):
        found = scorer.score(table.a, table[["b", "a"]], groups=table.group, sources=table.b)
        assert found.references == [["x"], ["z", "y"]]
        assert (found.groups, found.sources) == ([1, None], [None, "z"])


def test_a_list_of_passages_is_one_source(scorer):
    found = scorer.score(["a", "b"], ["c", "d"], sources=[["One.", " ", "Two."], "Three."])
    assert found.sources == ["One.\n\nTwo.", "Three."]
    assert scorer.score("a", "c", sources=["One.", "Two."]).sources == ["One.\n\nTwo."]


def test_a_runaway_prediction_is_cut():
    for prediction in ("a" * 1_000_001, chat("a" * 1_000_001)):
        assert check_examples([prediction], ["c"]).predictions == ["a" * 1_000_000]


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


@pytest.mark.parametrize(
    "make", [list, tuple, OmegaConf.create, lambda x: np.array(x, dtype=object)]
)
def test_a_chat_is_taken_wherever_a_text_is(make):
    a, b, c, d = (make(chat(text)) for text in "abcd")
    found = check_examples([a, "b"], [c, [d, "e", chat("")]], sources=[make([QUESTION]), b])
    assert found == Examples(["a", "b"], [("c",), ("d", "e", "")], sources=["q", "q"])


def test_one_chat_alone_is_one_example():
    assert check_examples(chat("a"), chat("c"), sources=chat("x")) == Examples(
        ["a"], [("c",)], sources=["q"]
    )
    assert check_examples(chat("a"), [chat("c"), "d"]).references == [("c", "d")]


def test_chats_score_as_their_answers(scorer):
    preds, target = ["the bridge is open", "no"], ["the bridge is closed", "yes"]
    chats = [chat(text) for text in preds], [chat(text) for text in target]
    assert torch.equal(scorer.score(*chats).f1, scorer.score(preds, target).f1)
    assert torch.equal(scorer.pairwise(*chats).f1, scorer.pairwise(preds, target).f1)
    assert scorer.align(chats[0][0], chats[1][0]).f1 == scorer.align(preds[0], target[0]).f1


def test_a_prompt_left_in_is_scored_as_given_with_one_warning():
    metric, prompt = BERTScore(SMALL), [{"role": "user", "content": "Which river?"}]
    with pytest.warns(BERTScoreWarning, match="1 of 2 predictions begin with their") as caught:
        for answer in ("The Nile", "The Rhine"):
            metric.reset()
            metric.update([f"Which river? {answer}", answer], ["Nile"] * 2, sources=[prompt] * 2)
            assert metric.scores().predictions == [f"Which river? {answer}", answer]
    assert len(caught) == 1


def test_collate_keeps_chats_whole():
    short, long = [QUESTION], chat("a")
    rows = [{"prompt": short, "refs": "c", "n": 1}, {"prompt": long, "refs": ["c", long], "n": 2}]
    batch = collate(rows)
    assert (batch["prompt"], batch["refs"]) == ([short, long], ["c", ["c", long]])
    assert batch["n"].tolist() == [1, 2]
    assert collate([long, long]) == [long, long]
    assert collate([(short, "c"), (long, "d")]) == [[short, long], ["c", "d"]]
    from_pandas = collate([{"prompt": np.array(long, dtype=object)}] * 2)["prompt"]
    assert check_examples(from_pandas, ["c", "d"]).predictions == ["a", "a"]


def test_sources_follow_their_examples_and_are_never_scored(scorer, tmp_path):
    preds, target = ["the bridge", "a train", "green"], ["the bridge", "winter", "green apples"]
    scores = scorer.score(preds, target, ids=[2, 0, 1], sources=["é\n=1", [QUESTION], None])
    assert scores.sources == ["é\n=1", "q", None]
    plain = scorer.score(preds, target, ids=[2, 0, 1])
    assert torch.equal(scores.f1, plain.f1)
    assert scores.select([1, 0]).sources == ["q", "é\n=1"]
    assert scores.to_dataframe()["source"][0] == "é\n=1"
    assert "source" not in plain.to_dataframe()
    for original in (scores, plain):
        original.save(tmp_path / "scores.jsonl")
        assert Scores.load(tmp_path / "scores.jsonl").sources == original.sources
