import pytest

from tests.internals.text import sign_shares
from tests.support import SMALL, SMALL_NLI
from torchbertscore import Scorer

CLAIMS = [
    "The council closed the old bridge on Monday.",
    "Ferries run every hour.",
    "Tickets cost three euros.",
]
PROSE = " ".join(CLAIMS)
SOURCE = f"It rained for a week. {PROSE} The school stays open. Repairs begin in May."
LAYOUTS = [
    "1. {0}\n2. {1}\n3. {2}",
    "1. {0} 2. {1} 3. {2}",
    "1. {0}\n1. {1}\n1. {2}",
    "**1.** {0}\n**2.** {1}\n**3.** {2}",
    "(a) {0}\n(b) {1}\n(c) {2}",
    "- {0}\r\n- {1}\r\n  * {2}",
    "- {0} - {1} - {2}",
    "• {0} • {1} • {2}",
    "> {0}\n> {1}\n> {2}",
    "# Summary\n{0}\n### 2. What comes next\n{1} {2}",
    "Summary\n=======\n{0} {1} {2}",
    "**Summary:** {0} {1} {2}",
    "1. **Closure:** {0}\n2. **Crossing the river**: {1}\n3. {2}",
    "## {0}\n**{1}**\n*{2}*",
    "| # | Fact |\n|---|:--|\n| 1 | {0} |\n| 2 | {1} |\n\n{2}",
    "```markdown\n{0} {1} {2}\n```",
    "Sure! {0} {1} {2}",
    "Sure, here is a summary of the article. {0} {1} {2}",
    "Of course! Here it is: 1) {0} 2) {1} 3) {2}",
    "The main points of the article are as follows:\n{0}\n{1}\n{2}",
    "Certainly! Here's a short summary:\n\n**Key points:**\n\n1. {0}\n2. {1}\n3. {2}\n\n---\n"
    "I hope this helps! Let me know if you need more.",
]
TABLE = """Here are the ferries:

| Ferry | Monday | Tuesday | Wednesday | Thursday | Tickets |
|-------|--------|---------|-----------|----------|---------|
| North | yes    | yes     | yes       | yes      | sold on board |
| South | yes    | yes     | yes       | no       | sold on board |
| East  | no     | no      | yes       | yes      | sold on board |
| West  | yes    | yes     | yes       | yes      | sold on board |
"""


@pytest.fixture(scope="module")
def supporter():
    return Scorer(SMALL, support=SMALL_NLI)


def texts_of(claims):
    return [claim["text"] for claim in claims]


def test_a_layout_changes_neither_the_claims_nor_their_support(supporter):
    preds = [PROSE, *(layout.format(*CLAIMS) for layout in LAYOUTS)]
    scores = supporter.score(preds, [PROSE] * len(preds), sources=[SOURCE] * len(preds))
    for prediction, claims in zip(preds, scores.claims, strict=True):
        assert texts_of(claims) == CLAIMS, prediction
    assert scores.support[0] > 0.9 and (scores.support == scores.support[0]).all()
    assert not scores.is_repeating.any() and not scores.is_off_target.any()


def test_a_source_keeps_its_headings_and_loses_its_marks(supporter):
    sources = ["# Ferries run every hour\n\n1. {0}\n2. {2}".format(*CLAIMS), PROSE]
    scores = supporter.score([PROSE] * 2, [PROSE] * 2, sources=sources)
    evidence = {text for claim in scores.claims[0] for text in claim["evidence"]}
    assert evidence == {CLAIMS[0], "Ferries run every hour", CLAIMS[2]}
    assert scores.support.min() > 0.9


def test_what_only_looks_like_formatting_stays_a_claim(supporter):
    cases = {
        "42.": ["42."],
        "Yes.": ["Yes."],
        "Sure!": [],
        "- **Tickets:** three euros": ["Tickets: three euros"],
        "# Bridge closed": ["Bridge closed"],
        "Absolutely nothing happened.": ["Absolutely nothing happened."],
        "-5 degrees is cold, and 2 * 3 * 4 is 24.": ["-5 degrees is cold, and 2 * 3 * 4 is 24."],
        "The mayor was arrested on two charges:\n- fraud\n- theft": [
            "The mayor was arrested on two charges:",
            "fraud",
            "theft",
        ],
        "好的，以下是摘要：\n1、桥关了。\n2、渡轮每小时一班。": ["桥关了。", "渡轮每小时一班。"],
        "dr. lund said 2.5 metres. it rose.": ["dr. lund said 2.5 metres.", "it rose."],
        "Half a pair \ud83d here. And more": ["Half a pair ? here.", "And more"],
    }
    scores = supporter.score(list(cases), [PROSE] * len(cases), sources=[SOURCE] * len(cases))
    assert list(map(texts_of, scores.claims)) == list(cases.values())


def test_a_false_sentence_in_a_list_still_costs_its_share(supporter):
    listed = f"Sure!\n1. {CLAIMS[0]}\n2. The council opened a new airport."
    assert supporter.score(listed, PROSE, sources=SOURCE).support == pytest.approx(0.5, abs=0.05)


def test_sentences_are_split_by_the_rules_of_their_language():
    text = "Am 3. Oktober bleibt die Brücke zu."
    with pytest.warns(UserWarning):  # both models are English
        scores = Scorer(SMALL, lang="de", support=SMALL_NLI).score(text, text, sources=text)
    assert texts_of(scores.claims[0]) == [text]


def test_a_table_is_no_loop_unless_its_rows_repeat(scorer):
    cases = {
        TABLE: False,
        TABLE.replace("\n", "\r\n"): False,
        TABLE.replace("\n|", "\n").replace("|\n", "\n"): False,
        f"{PROSE}\n\n{'-' * 80}\n\n{'=' * 80}": False,
        TABLE + 6 * (TABLE.splitlines()[-1] + "\n"): True,
        TABLE + "| Night | " + "sold on board " * 30: True,
        "\n".join(f"{k}. {CLAIMS[1]}" for k in range(1, 5)): True,
        "-" * 500: True,
    }
    scores = scorer.score(list(cases), [PROSE] * len(cases))
    assert scores.is_repeating.tolist() == list(cases.values())
    assert not scores.is_off_target.any()


def test_a_loop_is_no_wrong_language_unless_its_words_are(scorer):
    english = ["the ", "de ", "is a ", "bridge ", "ha", "no, ", "Ferries run ", "euros euros "]
    loops = [30 * words for words in (*english, "Die Brücke bleibt bis Montag geschlossen. ")]
    scores = scorer.score(loops, [PROSE] * len(loops))
    assert scores.is_off_target.tolist() == [False] * len(english) + [True]


def test_a_sign_that_could_not_be_checked_is_left_out(scorer):
    assert sign_shares(scorer.score([PROSE], [PROSE])) == {"repeating": 0, "off_target": 0}
    assert sign_shares(scorer.score(["41"], ["42"], sources=[SOURCE])).keys() == {
        "repeating",
        "copies",
    }
    scores = scorer.score([SOURCE] * 2, [CLAIMS[1]] * 2, sources=[SOURCE, None])
    assert sign_shares(scores)["copies"] == 0.5
