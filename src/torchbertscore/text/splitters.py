"""Splitting text into the ids that bert-score's slow tokenizers give, on any transformers."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers

_SPACE = "\u2581"  # sentencepiece's mark for the start of a word
_MOST_WORDS = 2**16  # about 10 MiB. Then the table starts afresh
_LONGEST_WORD = 40  # longer ones, such as links or Chinese clauses, seldom come again
_FIRST = "\n"  # marks the first word of a text, the only one that has no space before it


class Splitter(Protocol):
    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without added special tokens."""

    def spell(self, text: str) -> list[str]:
        """The stretch of text that each id stands for, with the space before it."""


class FastSplitter:
    """The Rust tokenizer, after the clean-up that the Python one does."""

    def __init__(self, tokenizer: Any, prefix_space: bool | None) -> None:
        """With `prefix_space=None`, a byte-level tokenizer does as its own files say."""
        # A copy, since padding and truncation are switched off in place.
        self._backend = Backend.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._wordpiece = isinstance(self._backend.model, models.WordPiece)
        self._prefix = ""
        self.prefix_space: bool | None = None  # None unless the tokenizer is byte-level
        if isinstance(splitter := self._backend.pre_tokenizer, pre_tokenizers.ByteLevel):
            if prefix_space is not None:
                # The option would also add a space after each literal special token.
                splitter.add_prefix_space = False
                self._prefix = " " if prefix_space else ""
            self.prefix_space = bool(self._prefix) or splitter.add_prefix_space
        encode = partial(_encode, self._backend)
        self._encode = WordTable(encode) if splits_at_spaces(self._backend) else encode

    def _prepare(self, text: str) -> str:
        if self._wordpiece:
            if not text.isprintable() or "\ufffd" in text:
                text = "".join(filter(_wordpiece_keeps, text))
            return unicodedata.normalize("NFC", text)
        return text and self._prefix + text

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode([self._prepare(text) for text in texts])

    def spell(self, text: str) -> list[str]:
        text = self._prepare(text)
        pieces, start = [], 0
        for _, stop in self._backend.encode(text, add_special_tokens=False).offsets:
            pieces.append(text[start:stop])  # empty for the later bytes of one character
            start = max(start, stop)
        return pieces


def _encode(backend: Backend, texts: Sequence[str]) -> list[list[int]]:
    return [found.ids for found in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _wordpiece_keeps(character: str) -> bool:
    is_control = unicodedata.category(character)[0] == "C" and character not in "\t\n\r"
    return not is_control and character != "\ufffd"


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
    """Gives what `encode` gives, for a tokenizer that `splits_at_spaces`.

    It tokenizes each distinct word once, since a lookup is several times as fast as the tokenizer.
    """

    def __init__(self, encode: Callable[[Sequence[str]], list[list[int]]]) -> None:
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


class SentencePieceSplitter:
    """sentencepiece itself, on the stretches between literal added tokens.

    The Rust port differs on decomposed accents, half-width kana and runs of punctuation.
    """

    def __init__(self, tokenizer: Any, model_file: Path) -> None:
        self._model = sentencepiece.SentencePieceProcessor(model_file=str(model_file))
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self._unknown: int = tokenizer.unk_token_id
        self._lower_case = bool(getattr(tokenizer, "do_lower_case", False))
        self._added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._boundary = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _encode(self, stretch: str) -> list[str]:
        pieces: list[str] = self._model.encode(
            stretch.lower() if self._lower_case else stretch, out_type=str
        )
        return pieces

    def _pieces(self, text: str) -> list[str]:
        pieces = []
        stretches = self._boundary.split(text)
        for stretch, following in zip(stretches, [*stretches[1:], ""], strict=True):
            if stretch in self._added:
                pieces.append(stretch)
            elif stretch := stretch.rstrip() if following == "<mask>" else stretch:
                pieces += self._encode(stretch)
        return pieces

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        lookup, unknown = self._vocabulary.get, self._unknown
        return [[lookup(piece, unknown) for piece in self._pieces(text)] for text in texts]

    def spell(self, text: str) -> list[str]:
        return [piece.replace(_SPACE, " ") for piece in self._pieces(text)]


class AlbertSplitter(SentencePieceSplitter):
    """ALBERT's and XLNet's variant: plain quotes, no accents, and no comma glued to a number."""

    def __init__(self, tokenizer: Any, model_file: Path) -> None:
        super().__init__(tokenizer, model_file)
        self._keep_accents = bool(getattr(tokenizer, "keep_accents", False))

    def _encode(self, stretch: str) -> list[str]:
        stretch = re.sub("``|''", '"', " ".join(stretch.split()))
        if not self._keep_accents:
            decomposed = unicodedata.normalize("NFKD", stretch)
            stretch = "".join(c for c in decomposed if not unicodedata.combining(c))
        pieces = []
        for piece in super()._encode(stretch):
            if not (piece.endswith(",") and piece[-2:-1].isdigit()):
                pieces.append(piece)
                continue
            digits = super()._encode(piece[:-1].replace(_SPACE, ""))
            if not piece.startswith(_SPACE):
                digits[0] = digits[0].removeprefix(_SPACE)
            pieces += [*filter(None, digits), ","]
        return pieces


class PythonSplitter:
    """A tokenizer that exists only in Python, and so is the very one that bert-score runs."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        return [tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text)) for text in texts]

    def spell(self, text: str) -> list[str]:
        tokens = self._tokenizer.tokenize(text)
        return [self._tokenizer.convert_tokens_to_string([t]).strip("#@ ") or t for t in tokens]
