"""Moved to `prose`."""

from torchbertscore.text.prose import phrases_of, share_in, words_of

__all__ = ["phrases_of", "share_in", "words_of"]
