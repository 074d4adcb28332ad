"""Laying a tokenizer's pieces over the text, of which they may have lost or changed characters."""

import unicodedata
from functools import cache
from itertools import pairwise

_REACH = 16  # letters that a tokenizer may have left out before a piece


def stretches_of(text: str, pieces: list[str]) -> list[str]:
    """For each piece, the stretch of `text` that it stands for. Together they are all of it."""
    if not pieces or "".join(pieces).strip() == text:
        return pieces
    # Both are compared by their letters alone. `places` leads from a letter back into the text.
    places = [*(place for place, c in enumerate(text) for _ in _letters(c)), len(text)]
    letters, done, stops = "".join(map(_letters, text)), 0, [0]
    for piece in pieces[:-1]:
        own = "".join(map(_letters, piece))
        if (found := letters.find(own, done, done + len(own) + _REACH)) >= 0:
            done = found + len(own)
        stops.append(stops[-1] + len(text[stops[-1] : places[done]].rstrip()))
    return [text[start:stop] for start, stop in pairwise([*stops, len(text)])]


@cache
def _letters(character: str) -> str:
    """What any tokenizer keeps of a character: no case, accent, space or control."""
    parts = unicodedata.normalize("NFKD", character).casefold()
    return "".join(
        c for c in parts if unicodedata.category(c)[0] not in "CZ" and not unicodedata.combining(c)
    )
