"""TEMPORARY: old names."""

from torchbertscore.results.signature import get_hash, hashcode  # noqa: F401
