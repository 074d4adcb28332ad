import pytest

from torchbertscore.results.scores import length_ratio, sign_shares

ANSWER = "The bridge is closed until Monday. "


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
