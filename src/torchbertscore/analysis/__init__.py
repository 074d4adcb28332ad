"""Comparing finished scores: paired tests, rankings, and their tables and plots."""
