import html
import re

import pytest
from matplotlib import pyplot

from tests.support import SMALL
from torchbertscore import BERTScoreWarning, Scorer, Scores

LONG = "the river and the bridge <b>beyond"


def test_align_warns_once_and_each_alignment_carries_the_warning():
    scorer = Scorer(SMALL)
    with pytest.warns(BERTScoreWarning, match="unknown to the model") as caught:
        alignments = [scorer.align("鲸鱼喜欢", "铁票昂贵") for _ in range(2)]
    assert len(caught) == 1
    assert all("unknown to the model" in alignment.to_html() for alignment in alignments)
    assert scorer.align("a", "b").warnings == ()


@pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")
def test_the_unscored_tail_is_known_to_alignments_and_saved_scores(tmp_path):
    scorer = Scorer(SMALL, max_length=7, long_text="truncate")
    alignment = scorer.align("a river", LONG)
    assert alignment.unscored == ("", "<b>beyond") and "&lt;b&gt;beyond" in alignment.to_html()
    scorer.score(["a river", "鲸鱼"], [["a", LONG], ["b"]]).save(tmp_path / "s")
    scores = Scores.load(tmp_path / "s")
    assert scores.scored_lengths == {LONG: LONG.index("<")}
    assert scores.is_unknown.tolist() == [False, True] and len(scores.warnings) == 2


def test_unknown_tokens_are_marked_however_few_they_are(scorer):
    alignment = scorer.align("the river 😀", "the 🔥 river")
    assert alignment.unknown == ((3,), (2,)) and alignment.warnings == ()
    assert re.findall("dotted[^>]*unknown to the model.>(.)", alignment.to_html()) == ["😀", "🔥"]
    pyplot.close(figure := alignment.plot())
    assert figure.axes[0].get_xticklabels()[1].get_text() == "(unknown)"
    assert "unknown" not in scorer.align("a", "b").to_html()


@pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")
@pytest.mark.parametrize("model", [SMALL, "google-t5/t5-small", "distilbert/distilgpt2"])
def test_colouring_keeps_every_character(model):
    scorer, short = Scorer(model, num_layers=1), Scorer(model, num_layers=1, max_length=4)
    for text in [
        "เขาไปที่นี่",
        "the end</s>",
        "می\u200cخواهم بروم",
        "\ufeffCafe\u0301  ﬁne…\n\nｶﾞ 한국어 soft\xadhyphen \ufffd\u200b",
    ]:
        shown = re.search('pre-wrap">(.*?)</div>', scorer.align(text, "a").to_html(), re.DOTALL)
        assert html.unescape(re.sub("<[^>]*>", "", shown[1])) == text
        cut = short.align(text, "a")
        scored = "".join(token.token for token in cut.prediction if not token.special)
        assert "".join((scored + cut.unscored[0]).split()) == "".join(text.split())
