"""A text's sentences, in pieces that a model can read whole."""

from collections.abc import Callable, Sequence

import sentencex


def split_sentences(text: str, fit: Callable[[Sequence[str]], Sequence[bool]]) -> list[str]:
    """The sentences in order. One that does not `fit` is halved until its pieces do.

    The rules for English know the other scripts' marks too, and need no capitals.
    """
    readable = text.encode(errors="replace").decode()  # the library refuses lone surrogates
    pieces = [piece for found in sentencex.segment("en", readable) if (piece := found.strip())]
    fitting: set[str] = set()
    while untried := [piece for piece in dict.fromkeys(pieces) if piece not in fitting]:
        fitting.update(p for p, ok in zip(untried, fit(untried), strict=True) if ok or len(p) == 1)
        pieces = [part for p in pieces for part in ([p] if p in fitting else _halves(p))]
    return pieces


def _halves(text: str) -> tuple[str, str]:
    """Split at the last space before the middle, if one is near."""
    middle = len(text) // 2
    space = text.rfind(" ", middle // 2 + 1, middle + 1)
    cut = middle if space < 0 else space
    return text[:cut].rstrip(), text[cut:].lstrip()
