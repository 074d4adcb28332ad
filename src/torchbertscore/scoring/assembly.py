"""TEMPORARY: old names."""

from torchbertscore.scoring.engine import Engine


def resolve(settings, output="last"):
    return Engine(settings, output), None
