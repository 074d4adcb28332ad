"""TEMPORARY: old names."""

from torchbertscore.scoring.engine import Engine


class Definition(Engine):
    def __init__(self, settings, *_):
        self.settings = settings
