"""The Lightning callback. It needs the `lightning` extra."""

from torchbertscore.lightning.callback import BERTScoreCallback

__all__ = ["BERTScoreCallback"]
