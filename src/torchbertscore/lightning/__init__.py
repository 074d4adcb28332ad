"""The Lightning callback. It needs the `lightning` extra."""

from typing import TYPE_CHECKING

__all__ = ["BERTScoreCallback"]

if TYPE_CHECKING:
    from torchbertscore.lightning.callback import BERTScoreCallback
else:
    # Loaded on first use, since every Trainer on the machine imports `hook` from this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torchbertscore.lightning import callback

        return getattr(callback, name)
