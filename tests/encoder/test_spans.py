import random

import pytest
import torch

from tests.internals.encoder import Span, join


@pytest.mark.parametrize("count", [1, 12, 200])  # the last are too scattered for slices
def test_joined_spans_keep_their_rows_in_any_order(count):
    slabs = torch.randn(3, 400, 1, 2).unbind()
    every = [Span(slab, start, 1 + start % 3) for slab in slabs for start in range(0, 400, 4)]
    spans = random.Random(0).sample(every, count)
    slab, starts = join(spans, torch.device("cpu"))
    assert len(slab) == sum(span.length for span in spans)
    for span, start in zip(spans, starts, strict=True):
        assert torch.equal(slab[start : start + span.length], span.rows)
