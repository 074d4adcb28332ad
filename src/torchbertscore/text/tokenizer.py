"""From text to the ids that the encoder reads: special tokens, the length limit and windows."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from torchbertscore.io.formats import digest
from torchbertscore.text.splitters import FastSplitter, Splitter

MAX_WINDOWED_TOKENS = 32_768

Ids = NDArray[np.int64]
SECOND_TYPE = 2**32  # added to the id of a token whose type is 1, in the second text of a pair

_SURROGATE = re.compile("[\ud800-\udfff]")
_REACH = 16  # letters that a tokenizer may have left out before a piece


class Tokens(NamedTuple):
    """A text's ids. `ids[start:stop]` is its content, and the rest was added around it."""

    ids: Ids
    start: int
    stop: int
    truncated: bool = False
    mostly_unknown: bool = False  # by its characters

    @property
    def empty(self) -> bool:
        return self.start == self.stop


class Tokenizes(Protocol):
    """What scoring needs of a tokenizer."""

    @property
    def max_length(self) -> int: ...

    def __call__(self, texts: Sequence[str]) -> list[Tokens]: ...

    def is_marker(self, ids: Ids) -> NDArray[np.bool_]:
        """Which ids are CLS or SEP, which can be matched but weigh nothing."""

    def refusal(self, text: str) -> str | None:
        """Why this text is too long to score whole, if it is."""


class Vocabulary:
    """A model's tokenizer: how it splits text, and what it adds around it."""

    def __init__(self, tokenizer: Any, splitter: Splitter, ends_once: bool = False) -> None:
        self._tokenizer = tokenizer
        self.splitter = splitter
        self.ends_once = ends_once  # T5 adds no second end mark to a text that has one
        self.unknown: int | None = tokenizer.unk_token_id
        markers = (tokenizer.cls_token_id, tokenizer.sep_token_id)
        self.markers = [token for token in markers if token is not None]
        bare = tokenizer.encode("a", add_special_tokens=False)
        full = tokenizer.encode("a")
        start = next(i for i in range(len(full) + 1) if full[i : i + len(bare)] == bare)
        self.prefix: list[int] = full[:start]
        self.suffix: list[int] = full[start + len(bare) :]

    @cached_property
    def separator(self) -> list[int]:
        """What stands between the two texts of a pair."""
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        both: list[int] = self._tokenizer.encode("a", "a")
        return both[len(self.prefix) + len(bare) : -len(bare) - len(self.suffix)]

    @cached_property
    def second_type_from(self) -> int | None:
        """How far into the separator a pair's tokens turn to type 1, if they ever do."""
        types: list[int] = self._tokenizer("a", "a").get("token_type_ids", [])
        before = len(self._tokenizer.encode("a")) - len(self.suffix)
        return types.index(1) - before if 1 in types else None

    def changed_by(self, prefix_space: bool | None) -> bool:
        """Whether this value of the setting splits text otherwise than the default does."""
        default = getattr(self.splitter, "prefix_space", None)
        return None not in (default, prefix_space) and default != prefix_space

    def with_prefix_space(self, prefix_space: bool | None) -> "Vocabulary":
        if not self.changed_by(prefix_space):
            return self
        return Vocabulary(self._tokenizer, FastSplitter(self._tokenizer, prefix_space))

    @cached_property
    def fingerprint(self) -> str:
        # Added tokens are left out: versions of transformers disagree about them.
        special = set(self._tokenizer.all_special_ids) | set(self._tokenizer.added_tokens_decoder)
        pieces = self._tokenizer.get_vocab().items()
        return digest(sorted((token, piece) for piece, token in pieces if token not in special))

    def name(self, token: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(token))


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    max_length: int
    long_text: str = "truncate"

    def __post_init__(self) -> None:
        if self._room < 1:
            raise ValueError(f"max_length is {self.max_length}, which special tokens alone fill")

    @property
    def _room(self) -> int:
        return self.max_length - len(self.vocabulary.prefix) - len(self.vocabulary.suffix)

    @property
    def _limit(self) -> int:
        return max(MAX_WINDOWED_TOKENS, self._room) if self.long_text == "window" else self._room

    def _contents(self, texts: Sequence[str]) -> list[list[int]]:
        contents = self.vocabulary.splitter.ids([_clean(text) for text in texts])
        if self.vocabulary.ends_once:
            return [ids[:-1] if ids[-1:] == self.vocabulary.suffix else ids for ids in contents]
        return contents

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        vocabulary, limit = self.vocabulary, self._limit
        start, markers = len(vocabulary.prefix), set(vocabulary.markers)
        result = []
        for text, content in zip(texts, self._contents(texts), strict=True):
            truncated = len(content) > limit
            if truncated and self.long_text == "error":
                raise ValueError(f"the text {text!r:.60} {self._too_long(len(content))}")
            content = content[:limit]
            if markers.issuperset(content):
                content = []  # a literal "[CLS] [SEP]" is what an empty output decodes to
            ids = np.array(vocabulary.prefix + content + vocabulary.suffix, dtype=np.int64)
            unknown = vocabulary.unknown in content and self._is_mostly_unknown(text, content)
            result.append(Tokens(ids, start, start + len(content), truncated, unknown))
        return result

    def _is_mostly_unknown(self, text: str, content: list[int]) -> bool:
        """Count characters, since one unknown token can stand for a whole clause."""
        pieces = self.vocabulary.splitter.spell(_clean(text))  # also those beyond the limit
        lengths = np.array([len(piece.strip()) for piece in pieces[: len(content)]])
        unknown = lengths[np.array(content) == self.vocabulary.unknown]
        return bool(2 * unknown.sum() > lengths.sum())

    def is_marker(self, ids: Ids) -> NDArray[np.bool_]:
        return np.isin(ids, self.vocabulary.markers)

    def refusal(self, text: str) -> str | None:
        # A character has at most 4 bytes, so most texts need no tokenizing to pass.
        if self.long_text == "truncate" or len(text) * (1 if text.isascii() else 4) < self._limit:
            return None
        length = len(self._contents([text])[0])
        return self._too_long(length) if length > self._limit else None

    def _too_long(self, length: int) -> str:
        advice = "split it" if self.long_text == "window" else "use 'truncate' or 'window'"
        return (
            f"has {length:,} tokens, and the limit with long_text={self.long_text!r} is "
            f"{self._limit:,}; {advice}"
        )

    def spell(self, text: str, tokens: Tokens) -> list[str]:
        """What each of the text's tokens stands for. The content's pieces join up to the text."""
        text, count = _clean(text), tokens.stop - tokens.start
        pieces = self.vocabulary.splitter.spell(text)
        content = stretches_of(text, pieces if tokens.truncated else pieces[:count])[:count]
        before, after = tokens.ids[: tokens.start].tolist(), tokens.ids[tokens.stop :].tolist()
        return [*map(self.vocabulary.name, before), *content, *map(self.vocabulary.name, after)]


def _clean(text: str) -> str:
    text = text.strip()
    # A lone surrogate is no character, and the Rust tokenizers refuse it.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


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
