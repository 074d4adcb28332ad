"""Cutting a long text into overlapping windows, and choosing a window for each token."""

from typing import NamedTuple

import numpy as np

from torchbertscore.text.tokenizer import Ids, Tokens


class Window(NamedTuple):
    ids: Ids  # what the encoder reads, special tokens included
    start: int  # positions `start` to `stop` of it are taken for the text
    stop: int


def split_windows(text: Tokens, max_length: int, causal: bool) -> list[Window]:
    """Windows that overlap by half, whose chosen parts join up to `text.ids`.

    Each token is taken from the window where it has most context: on its shorter side, or on its
    left for a causal model. The text's special tokens come from the first and last window.
    """
    if len(text.ids) <= max_length:
        return [Window(text.ids, 0, len(text.ids))]
    prefix, content, suffix = np.split(text.ids, [text.start, text.stop])
    size = max_length - len(prefix) - len(suffix)
    last = len(content) - size
    starts = [*range(0, last, max(1, size // 2)), last]
    # Tokens come from the next window from where that gives them more context.
    handovers = [
        start + size if causal else (start + following + size + 1) // 2
        for start, following in zip(starts, starts[1:], strict=False)
    ]
    edges = [-len(prefix), *handovers, len(content) + len(suffix)]
    return [
        Window(
            np.concatenate([prefix, content[start : start + size], suffix]),
            len(prefix) + low - start,
            len(prefix) + high - start,
        )
        for start, low, high in zip(starts, edges, edges[1:], strict=False)
    ]
