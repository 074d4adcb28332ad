"""The entry points by which every Trainer gets the callback that tells metrics their loop.

This runs for Trainers that have nothing to do with us too. So it imports nothing more of ours
until a module holds a `BERTScore`, and until then its hooks do nothing.
"""

import sys
from functools import cache
from importlib import import_module
from itertools import islice
from typing import Any

_HOOKS = (
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_epoch_end"),
    *("on_validation_start", "on_validation_batch_start", "on_validation_epoch_end"),
    *("on_test_start", "on_test_batch_start", "on_test_epoch_end"),
    *("on_validation_end", "on_test_end", "on_save_checkpoint", "on_exception", "teardown"),
)
_MOST_MEMBERS = 1000  # a longer list holds data, not metrics


class Hook:
    """Passes a Trainer's events on to a `Tracker`."""

    package: str
    tracker: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.tracker = None

    def relay(self, event: str, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        # A module may make its metric as late as in the hook that starts a loop.
        may_have_one = event.endswith("start") and ("batch" not in event or args[1] == 0)
        # A list of callbacks that several Trainers were given has one of us from each.
        hooks = (c for c in trainer.callbacks if isinstance(c, Hook))
        if may_have_one and not any(h.tracker for h in hooks) and metrics_in(trainer, pl_module):
            from torchbertscore.lightning.tracker import Tracker

            self.tracker = Tracker(trainer, pl_module)
            # First, so that the other callbacks find the loop as it is.
            trainer.callbacks = [self, *(c for c in trainer.callbacks if c is not self)]
        if self.tracker is not None:
            getattr(self.tracker, event)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:  # `ddp_spawn` pickles the Trainer
        return hook_for, (self.package,)


def metrics_of(module: Any) -> dict[str, Any]:
    """Each `BERTScore` in the module, by its path."""
    kind = _metric_class()
    return {path: m for path, m in module.named_modules() if isinstance(m, kind)} if kind else {}


def metrics_in(trainer: Any, module: Any) -> list[Any]:
    """Also those that a callback holds, or the module in a plain list or dict."""
    if _metric_class() is None:
        return []
    held = [module]
    for owner in (module, *trainer.callbacks):
        for value in vars(owner).values():
            members = value.values() if type(value) is dict else value
            held += islice(members, _MOST_MEMBERS) if type(value) in (dict, list) else [value]
    modules = {id(m): m for m in held if isinstance(m, sys.modules["torch"].nn.Module)}
    return list(dict.fromkeys(m for part in modules.values() for m in metrics_of(part).values()))


def _metric_class() -> Any:
    return getattr(sys.modules.get("torchbertscore.metric.metric"), "BERTScore", None)


def hook_for(package: str) -> Any:
    return _class_for(package)()


@cache
def _class_for(package: str) -> type:
    """Each spelling of Lightning takes only callbacks that descend from its own class."""
    hooks = {event: _relay(event) for event in _HOOKS}
    bases = (Hook, import_module(package).Callback)
    return type("BERTScoreLoops", bases, {"package": package, "__module__": __name__, **hooks})


def _relay(event: str) -> Any:
    return lambda self, *args, **kwargs: self.relay(event, *args, **kwargs)


def for_lightning() -> Any:
    return hook_for("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return hook_for("pytorch_lightning")
