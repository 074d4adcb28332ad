"""Tokenizing each distinct word once. The Rust tokenizer is several times slower than a lookup."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import normalizers, pre_tokenizers

Encode = Callable[[Sequence[str]], list[list[int]]]

_MOST_WORDS = 2**16  # about 10 MiB. Then the table starts afresh
_LONGEST_WORD = 40  # longer ones, such as links or Chinese clauses, seldom come again
_FIRST = "\n"  # marks the first word of a text, the only one that has no space before it


def splits_at_spaces(backend: Any) -> bool:
    """Whether a text's ids are those of its words, each tokenized alone with its leading space."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.BertPreTokenizer):
        is_local = normalizer is None or isinstance(normalizer, normalizers.BertNormalizer)
    else:
        is_bytes = isinstance(splitter, pre_tokenizers.ByteLevel)
        is_local = is_bytes and splitter.use_regex and normalizer is None
    added = backend.get_added_tokens_decoder().values()
    return bool(is_local) and not any(t.rstrip or t.content.split() != [t.content] for t in added)


class WordTable:
    """Gives what `encode` gives, for a tokenizer that `splits_at_spaces`."""

    def __init__(self, encode: Encode) -> None:
        self._encode = encode
        self._ids: dict[str, bytes] = {}  # as int64, which join faster than lists do

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        if len(self._ids) > _MOST_WORDS:
            self._ids = {}  # not cleared, since another thread may be reading it
        known = self._ids
        split = list(map(_words, texts))
        found = [_look_up(words, known) for words in split]
        missed = [row for row, ids in enumerate(found) if ids is None]
        new = list(set().union(*(split[row] for row in missed)).difference(known))
        encoded = self._encode([word[1:] if word[:1] == _FIRST else f" {word}" for word in new])
        fresh = {word: array("q", ids).tobytes() for word, ids in zip(new, encoded, strict=True)}
        known.update((word, ids) for word, ids in fresh.items() if len(word) <= _LONGEST_WORD)
        for row in missed:
            found[row] = b"".join([fresh[w] if w in fresh else known[w] for w in split[row]])
        return [array("q", ids or b"").tolist() for ids in found]


def _look_up(words: list[str], known: dict[str, bytes]) -> bytes | None:
    try:
        return b"".join(map(known.__getitem__, words))
    except KeyError:
        return None


def _words(text: str) -> list[str]:
    """A text with unusual whitespace stays whole."""
    if not text.isprintable() or "  " in text:
        return [_FIRST + text]
    return (_FIRST + text).split(" ")
