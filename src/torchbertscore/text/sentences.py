"""Moved to `prose`."""

from torchbertscore.text.prose import split_sentences

__all__ = ["split_sentences"]
