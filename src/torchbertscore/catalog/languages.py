"""TEMPORARY: moved to `models`."""

from torchbertscore.catalog.models import LanguageCheck, language_warning

__all__ = ["LanguageCheck", "language_warning"]
