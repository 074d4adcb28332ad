import pytest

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
    scorer = Scorer(SMALL, max_length=7)
    alignment = scorer.align("a river", LONG)
    assert alignment.unscored == ("", "<b>beyond") and "&lt;b&gt;beyond" in alignment.to_html()
    scorer.score(["a river", "鲸鱼"], [["a", LONG], ["b"]]).save(tmp_path / "s")
    scores = Scores.load(tmp_path / "s")
    assert scores.scored_lengths == {LONG: LONG.index("<")}
    assert scores.is_unknown.tolist() == [False, True] and len(scores.warnings) == 2
