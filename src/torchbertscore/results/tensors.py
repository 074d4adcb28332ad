"""TEMPORARY: old names."""

from torchbertscore.results.scores import host_tensor  # noqa: F401
