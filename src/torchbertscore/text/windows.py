"""Moved to `tokenizer`."""

from torchbertscore.text.tokenizer import split_windows

__all__ = ["split_windows"]
