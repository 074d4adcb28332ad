import pickle
import warnings

import pytest

from tests.internals.text import length_ratio, reload_languages_at_each_use, sign_shares
from tests.loops import Module, fit
from tests.support import SMALL, run
from torchbertscore import BERTScore, BERTScoreReward, BERTScoreWarning, Scorer

ANSWER = "The bridge is closed until Monday. "
GERMAN = "Die Brücke bleibt bis Montag geschlossen, weil das Wasser zu hoch steht."
DUTCH = "De brug blijft tot maandag gesloten, omdat het water te hoog staat."
ENGLISH = "The bridge stays closed until Monday, because the water is too high."
CHINESE = "由于水位太高，这座桥将关闭到星期一。"


@pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")
def test_loops_are_found_in_any_script_unless_the_reference_has_them_too(scorer):
    cases = [
        (8 * ANSWER, ANSWER, True),
        (2 * ANSWER, ANSWER, True),
        ("It is the the the the the the the", ANSWER, True),
        ("!!!!!!!!", ANSWER, True),
        (4 * "今天下雨", "今天下雨", True),
        ("The bridge is closed, and the bridge is old, so take the ferry.", ANSWER, False),
        (4 * "Row your boat. ", 3 * "Row the boat. ", False),
        ("", ANSWER, False),
    ]
    preds, refs, loops = map(list, zip(*cases, strict=True))
    scores = scorer.score(preds, refs)
    assert scores.is_repeating.tolist() == loops and sign_shares(scores)["repeating"] == 5 / 8


def test_the_length_ratio_counts_each_example_by_the_mean_of_its_references(scorer):
    assert length_ratio(scorer.score(["a" * 12, ""], [["bb", "cccc"], ["ddd"]])) == 2
    assert length_ratio(scorer.score("", "")) == 0


def test_a_copy_is_mostly_the_source_where_the_reference_is_not(scorer):
    chat = [{"role": "system", "content": "You translate."}, {"role": "user", "content": GERMAN}]
    article = f"{ENGLISH} Ferries run every hour. Tickets cost three euros. {GERMAN} {DUTCH}"
    cases = [
        (GERMAN, ENGLISH, GERMAN, True),
        (f"Sure! Here is the translation: {GERMAN}", ENGLISH, f"Translate: {GERMAN}", True),
        (GERMAN, ENGLISH, chat, True),
        (CHINESE, ENGLISH, CHINESE, True),
        (ENGLISH, ENGLISH, ENGLISH.replace("stays", "stay"), False),  # correcting grammar
        (ENGLISH, ANSWER, article, False),  # a summary that quotes
        (ENGLISH, ENGLISH, GERMAN, False),
        (GERMAN, ENGLISH, None, False),
    ]
    preds, refs, sources, copies = map(list, zip(*cases, strict=True))
    assert scorer.score(preds, refs, sources=sources).is_copy.tolist() == copies
    assert not scorer.score(preds, refs).is_copy.any()


def test_another_language_is_marked_but_not_short_texts_names_numbers_or_code(scorer):
    cases = [
        (DUTCH, [GERMAN], True),
        (CHINESE, [ENGLISH], True),
        (ENGLISH, [GERMAN, DUTCH], True),
        (DUTCH, [GERMAN, DUTCH.replace("brug", "weg")], False),
        (ANSWER, [ENGLISH], False),
        ("Ja.", [ENGLISH], False),
        ("Johann Wolfgang von Goethe", [ENGLISH], False),
        (ENGLISH, ["Universidad Nacional Autónoma de México"], False),
        ("12 345,67 + 89 000,10 = 101 345,77", [GERMAN], False),
        ("for item in items: total += price(item) if item else 0", [GERMAN], False),
        ("```python\nimport the module that you want here\n```", [GERMAN], False),
    ]
    preds, refs, marked = map(list, zip(*cases, strict=True))
    scores = scorer.score(preds, refs)
    assert scores.is_off_target.tolist() == marked
    assert scores.select([4, 0]).is_off_target.tolist() == [False, True]
    assert pickle.loads(pickle.dumps(scores)).is_off_target.tolist() == marked


@pytest.mark.parametrize(
    ("failed", "message"), [("", "are empty"), (GERMAN, "are copies"), (DUTCH, "another language")]
)
def test_the_metric_warns_once_when_most_predictions_fail(failed, message):
    metric, found = BERTScore(SMALL), []
    for bad in (2, 3, 4):
        metric.reset()
        metric.update([failed] * bad + [ANSWER] * (5 - bad), [ENGLISH] * 5, sources=[GERMAN] * 5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            metric.compute()
        found.append(sum(f"{message}" in str(w.message) for w in caught))
    assert found == [0, 1, 0]


def test_the_sanity_check_does_not_use_up_the_warning():
    class Silent(Module):
        def validation_step(self, batch, batch_idx):
            self.bertscore.update([""] * len(batch["refs"]), batch["refs"])
            self.log_dict(self.bertscore)

        def on_train_start(self):
            assert not [w for w in caught if "most predictions" in str(w.message)]

    with pytest.warns(BERTScoreWarning, match="most predictions are empty") as caught:
        fit(Silent(), epochs=1)


@pytest.mark.slow
def test_the_plain_metric_does_not_load_the_model_for_languages():
    program = f"""
import sys, torchbertscore
metric = torchbertscore.BERTScore({SMALL!r})
metric.update([{ANSWER!r}], [{ENGLISH!r}])
metric.compute()
print("py3langid" in sys.modules)"""
    assert run("-c", program).strip() == "False"


def test_a_reward_floors_failures_only_when_asked():
    completions = [ANSWER, 8 * ANSWER, GERMAN, DUTCH]
    columns = {"reference": [ENGLISH] * 4, "prompts": [GERMAN] * 4}
    plain, strict = (BERTScoreReward(SMALL, floor_failures=on) for on in (False, True))
    rewards = plain(completions, **columns)
    assert min(rewards) > plain.floor
    assert strict(completions, **columns) == [rewards[0], *[plain.floor] * 3]


def test_the_users_own_use_of_py3langid_changes_nothing(scorer, monkeypatch):
    import py3langid

    monkeypatch.setattr(py3langid.langid, "IDENTIFIER", None)
    py3langid.set_languages(["de", "fr"])
    assert scorer.score([DUTCH, ANSWER], [ENGLISH] * 2).is_off_target.tolist() == [True, False]


def test_a_model_of_languages_that_does_not_load_costs_only_a_warning(monkeypatch):
    monkeypatch.setattr("py3langid.langid.MODEL_FILE", "missing")
    reload_languages_at_each_use(monkeypatch)
    with pytest.warns(BERTScoreWarning, match="no text's language is checked"):
        assert Scorer(SMALL).score([GERMAN], [GERMAN]).mean() == pytest.approx(1)
