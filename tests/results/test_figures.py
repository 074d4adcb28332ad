from itertools import pairwise

import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from tests.support import WORDS
from torchbertscore import Scorer


@pytest.mark.parametrize("size", [None, (9, 4.5)])
def test_labels_do_not_overlap_at_40_tokens(scorer, size):
    words = [word for word in 2 * WORDS if word != "unbelievably"]
    alignment = scorer.align(" ".join(words[:40]), " ".join(words[5:45]))
    figure = alignment.plot(size and Figure(figsize=size, layout="constrained").subplots())
    figure.draw_without_rendering()
    for labels in (figure.axes[0].get_xticklabels(), figure.axes[0].get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) == 40 and not any(a.overlaps(b) for a, b in pairwise(boxes))
    pyplot.close(figure)


@pytest.mark.browser  # which has Noto Sans CJK installed
@pytest.mark.filterwarnings("error:Glyph")
def test_chinese_labels_find_a_font():
    figure = Scorer("distilbert/distilgpt2", num_layers=1).align("今天下雨", "下雨了").plot()
    labels = {label.get_text(): label for label in figure.axes[0].get_yticklabels()}
    assert any("CJK" in name for name in labels["雨"].get_fontfamily())
