"""TEMPORARY: old names."""

from torchbertscore.scoring.engine import Engine


class Definition:
    from_plain = Engine.from_plain
    to_plain = Engine.to_plain

    def __init__(self, settings, *_):
        self.settings = settings
