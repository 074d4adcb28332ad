import copy
import io
import pickle
import pickletools
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.internals import core
from tests.support import DISTILBERT, MEASURES, SMALL, assert_close, corpus, folder_of, sentences
from torchbertscore import BERTScoreReward, BERTScoreWarning, Scorer
from torchbertscore.calibrate import idf

TEXT = "the bridge is closed"


def chat(answer, **fields):
    return [{"role": "assistant", "content": answer, **fields}]


@pytest.fixture(scope="module")
def reward():
    return BERTScoreReward(SMALL)


@pytest.mark.parametrize("measure", MEASURES)
def test_rewards_equal_the_scorers_in_any_order_and_grouping(scorer, measure):
    preds, target = corpus(24)
    expected = getattr(scorer.score(preds, target), measure)
    reward, rng = BERTScoreReward(SMALL, column="gold", measure=measure), random.Random(0)
    for size in (1, 5, 24):
        rows = rng.choices(range(24), k=size)
        found = reward(
            prompts=["?"] * size,
            completions=[chat(preds[k]) if k % 2 else preds[k] for k in rows],
            gold=[target[k] for k in rows],
            trainer_state=object(),
        )
        assert {type(value) for value in found} == {float}
        assert_close(found, expected[rows])
    assert reward.__name__ == f"bertscore_{measure}_gold"


@pytest.mark.parametrize("is_one_bad", [False, True])
def test_calls_that_wait_are_scored_together_and_keep_their_errors(scorer, monkeypatch, is_one_bad):
    preds, target = corpus(16)
    expected, reward, passes = scorer.score(preds, target).f1, BERTScoreReward(SMALL), []

    def slow_at_first(texts, _):
        while not passes and core.waiting_calls(reward) < 15:
            time.sleep(0.01)
        passes.append(texts)
        if any(len(ids) == 102 for ids in texts):
            raise ZeroDivisionError

    core.before_embedding(monkeypatch, slow_at_first)
    with ThreadPoolExecutor(16) as pool:
        first = pool.submit(reward, preds[:1], reference=target[:1])
        while not core.is_scoring(reward):
            time.sleep(0.01)
        preds[15] = "a " * 100 if is_one_bad else preds[15]
        calls = [pool.submit(reward, [preds[k]], reference=[target[k]]) for k in range(1, 16)]
    assert_close([call.result()[0] for call in (first, *calls[:-1])], expected[:15])
    if is_one_bad:
        assert isinstance(calls[-1].exception(), ZeroDivisionError)
    else:
        assert_close(calls[-1].result(), expected[15:])
        assert len(passes) == 2


def test_sixteen_threads_get_their_own_rewards_and_their_own_errors(scorer):
    preds, target = corpus(96)
    reward = BERTScoreReward(SMALL)

    def call(k):
        if k % 7 == 0:
            with pytest.raises(TypeError, match=r"reference\[0\] is 7"):
                reward([preds[k]], reference=[7])
        return reward([preds[k]], reference=[target[k]])[0]

    with ThreadPoolExecutor(16) as pool:
        assert_close(list(pool.map(call, range(96))), scorer.score(preds, target).f1)


def test_a_failure_of_the_encoder_leaves_the_reward_usable(monkeypatch):
    reward = BERTScoreReward(SMALL)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        core.before_embedding(patch, lambda *_: 1 / 0)
        reward(["lost"], reference=[TEXT])
    assert_close(reward([TEXT], reference=[TEXT]), [1.0])


def test_a_row_without_a_reference_gets_none(reward):
    assert reward([TEXT] * 3, reference=[None, TEXT, []]) == [None, pytest.approx(1), None]
    assert reward([TEXT], reference=[None]) == [None]
    assert reward([], reference=[]) == []


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompts": ["p"], "answer": ["a"]}, r"column 'reference'.*\['prompts', 'answer'\]"),
        ({"reference": ["a", "b"]}, "reference has 2 rows for 1 completions"),
        ({"reference": [[{"role": "user", "content": "a"}]]}, r"reference\[0\] is a chat with no"),
    ],
)
def test_a_bad_data_set_names_its_cause(reward, columns, message):
    with pytest.raises(ValueError, match=message):
        reward(completions=[TEXT], **columns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"idf": True}, "table"),
        ({"long_text": "error"}, "end the run"),
        ({"measure": "F"}, "measure is 'F'"),
        ({"column": 0}, "column is 0"),
        ({"name": ""}, "name is ''"),
        ({"colum": "a"}, "did you mean 'column'"),
    ],
)
def test_bad_settings_fail_at_construction(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BERTScoreReward(SMALL, **settings)


@pytest.mark.parametrize(
    ("settings", "floor"),
    [
        ({"model": SMALL}, 0),
        ({"model": DISTILBERT}, 2 * 0.6662 - 1),
        ({"model": DISTILBERT, "lang": "en", "rescale_with_baseline": True}, -1),
    ],
)
def test_an_empty_completion_gets_the_lowest_reward_and_no_outlier(settings, floor):
    reward = BERTScoreReward(**settings)
    empty = ["", " \n", None, [], chat(None), [{"role": "tool", "content": TEXT}], "<think>so"]
    poor = ["!", "\ud800\x00 x", "a " * 40]
    with pytest.warns(BERTScoreWarning) as warned:
        found = reward(empty + poor, reference=[TEXT] * 10)
    assert any("lowest reward; its roles are ['tool']" in str(w.message) for w in warned)
    assert reward.floor == pytest.approx(floor, abs=1e-3)
    assert found[:7] == [reward.floor] * 7
    assert min(found[7:]) > reward.floor
    assert_close(found[7:], Scorer(**settings).score(poor, [TEXT] * 3).f1)


def test_a_completion_past_the_limit_is_cut(monkeypatch):
    long = "river " * 200_000
    with pytest.warns(BERTScoreWarning, match="were cut at 16 tokens"):
        found = BERTScoreReward(SMALL, max_length=16, long_text="truncate")(
            [long, "river " * 14], reference=[TEXT] * 2
        )
    assert_close(found[0], found[1])
    monkeypatch.setattr("torchbertscore.text.tokenizer.MAX_WINDOWED_TOKENS", 64)
    windowed = BERTScoreReward(SMALL, max_length=16, long_text="window")
    late = "river " * 30 + TEXT + " river" * 100
    assert windowed([late], reference=[TEXT])[0] > found[0] + 0.05


def test_reasoning_is_scored_only_when_asked_for(reward, scorer):
    thought = f"<think>a green train</think>\n{TEXT}"
    completions = [thought, chat(TEXT, reasoning_content="a green train")]
    assert_close(reward(completions, reference=[TEXT, thought]), [1.0, 1.0])
    expected = scorer.score([thought, f"a green train\n{TEXT}"], [thought] * 2).f1
    asked = BERTScoreReward(SMALL, score_reasoning=True)
    assert_close(asked(completions, reference=[thought] * 2), expected)


@pytest.mark.parametrize("role", ["model", "Assistant", "gpt"])
def test_the_assistant_has_other_names(reward, role):
    answer = [{"role": role, "content": TEXT}]
    assert_close(reward([answer, TEXT], reference=[TEXT, answer]), [1.0, 1.0])


@pytest.mark.parametrize("text", ["close the block with </think>", "<think> opens a block"])
def test_a_reference_that_looks_like_reasoning_alone_is_text(reward, text):
    completions = [text, f"<think>so</think>{text}", text, text]
    found = reward(completions, reference=[text, text, [TEXT, text], TEXT])
    assert_close(found, [1.0, 1.0, 1.0, reward.floor])


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_a_message_of_reasoning_alone_is_an_empty_answer(reward, field):
    completions = [[{"role": "assistant", field: TEXT}], [{"role": "assistant"}]]
    assert reward(completions, reference=[TEXT] * 2) == [reward.floor] * 2
    asked = BERTScoreReward(SMALL, score_reasoning=True)
    assert_close(asked(completions, reference=[TEXT] * 2), [1.0, reward.floor])


def test_a_name_is_what_trainers_see_and_outlives_a_pickle():
    named = pickle.loads(pickle.dumps(BERTScoreReward(SMALL, column="gold", name="small")))
    assert named.__name__ == "small" and repr(named).endswith("column='gold', name='small')")


def test_a_pickle_holds_plain_values_and_no_token():
    preds, target = corpus(4)
    table = idf(SMALL, sentences(20, 0))
    reward = BERTScoreReward(SMALL, column="gold", measure="recall", idf=table)
    expected = Scorer(SMALL, idf=table).score(preds, target).recall
    assert_close(reward(preds, gold=target), expected)
    data = pickle.dumps(reward, protocol=2)
    classes = [name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"]
    assert classes == ["torchbertscore.reward BERTScoreReward"]
    for twin in (pickle.load(io.BytesIO(data)), copy.deepcopy(reward)):
        assert (twin.__name__, twin.settings) == ("bertscore_recall_gold", reward.settings)
        assert_close(twin(preds, gold=target), expected)
    secret = BERTScoreReward(SMALL, token="hf_secret", local_files_only=True)
    assert b"hf_secret" not in pickle.dumps(secret) and "hf_secret" not in repr(secret)
    assert not isinstance(reward, torch.nn.Module)


def test_a_stream_of_new_references_keeps_to_the_caches_budget():
    reward = BERTScoreReward(SMALL, cache_bytes=50_000)
    sizes = []
    for step in range(12):
        reward(sentences(4, step), reference=sentences(4, 100 + step))
        cache = core.cache_of(reward)
        sizes.append(cache.used)
    assert 45_000 < sizes[-1] <= 50_000 and len(cache.spans) < 24


def test_a_folder_has_a_models_floor_by_its_files_and_not_by_its_name(tmp_path):
    named = shutil.copytree(folder_of(SMALL), tmp_path / DISTILBERT)
    assert BERTScoreReward(named).floor == 0
    copied = shutil.copytree(folder_of(DISTILBERT), tmp_path / "copy")
    stored = pickle.loads(pickle.dumps(BERTScoreReward(copied)))
    assert stored.floor == BERTScoreReward(DISTILBERT).floor > 0
