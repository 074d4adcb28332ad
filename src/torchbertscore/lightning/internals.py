"""Every private part of Lightning that we rely on, each with what to do without it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from torchbertscore.lightning.sampling import as_list
from torchbertscore.notices import warn

P = ParamSpec("P")
T = TypeVar("T")

_missing: set[str] = set()  # the functions that this release of Lightning has broken


def _or_else(fallback: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A function that fails once on Lightning's insides gives way to the fallback for good."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if function.__name__ not in _missing:
                try:
                    return function(*args, **kwargs)
                except (AttributeError, TypeError) as error:
                    _missing.add(function.__name__)
                    if len(_missing) == 1:
                        warn(
                            f"this release of Lightning has changed what BERTScore reads ({error})."
                            " The run goes on, but the callback's values may be logged twice, at "
                            "another step or not be returned. A resume may cut a validation short, "
                            "and a rank without batches is not noticed; upgrade torchbertscore"
                        )
            return fallback(*args, **kwargs)

        return call

    return decorate


class Logged(NamedTuple):
    """A metric object that the module has passed to `self.log` for the end of this run."""

    name: str  # with the dataloader's suffix
    path: str  # within the module
    loader: int | None  # None if there is only one
    to_loggers: bool
    to_progress_bar: bool


def _for_the_end(trainer: Any) -> list[Any]:
    results = trainer._results or {}
    return [item for item in results.values() if not item.has_reset and item.meta.on_epoch]


def _name(trainer: Any, item: Any) -> str:
    return str(trainer._results._forked_name(item, on_step=False)[1])


@_or_else(lambda trainer: set())
def names_logged_by_module(trainer: Any) -> set[str]:
    return {_name(trainer, item) for item in _for_the_end(trainer)}


@_or_else(lambda trainer: [])
def logged_metrics(trainer: Any) -> list[Logged]:
    """The submodules that are logged."""
    paths = {id(module): path for path, module in trainer.lightning_module.named_modules()}
    return [
        Logged(_name(trainer, item), path, meta.dataloader_idx, meta.logger, meta.prog_bar)
        for item in _for_the_end(trainer)
        if (meta := item.meta) and (path := paths.get(id(item.value)))
    ]


@_or_else(lambda *_: None)
def log_again(trainer: Any, logged: Logged, value: Tensor) -> None:
    """Log on this rank what the module has logged on others."""
    trainer._results.log(
        "BERTScore",
        logged.name,
        value,
        logger=logged.to_loggers,
        prog_bar=logged.to_progress_bar,
        sync_dist=True,  # with no function to sync by: every rank has the same value
        add_dataloader_idx=False,
        batch_size=1,
    )


@_or_else(lambda *_: None)
def drop_finished(trainer: Any, kinds: tuple[type, ...]) -> None:
    """Let go of such metrics, which Lightning would reset again when this Trainer next starts."""
    epoch = trainer.fit_loop.epoch_loop
    for loop in (epoch, epoch.val_loop, trainer.validate_loop, trainer.test_loop):
        for key, item in list(loop._results.items()):
            if item.has_reset and isinstance(getattr(item, "value", None), kinds):
                del loop._results[key]


def _as_if_sequential(trainer: Any) -> list[list[Any]]:
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    return [[loader] for loader in as_list(loaders)]


@_or_else(_as_if_sequential)
def evaluation_loaders(trainer: Any) -> list[list[Any]]:
    """For each `dataloader_idx` of the run under way, the dataloaders that feed it."""
    combined = trainer._active_loop._combined_loader
    if combined._mode == "sequential":
        return [[loader] for loader in combined.flattened]
    return [combined.flattened]


@_or_else(lambda trainer: False)
def is_between_loaders(trainer: Any) -> bool:
    return trainer._logger_connector._first_loop_iter is None


@_or_else(lambda trainer: [])
def outputs_of_run(trainer: Any) -> list[dict[str, Any]]:
    """The dicts that `validate` or `test` will return. The loggers get them before `on_*_end`."""
    return list(trainer._active_loop._logged_outputs)


@_or_else(lambda trainer: trainer.global_step)
def scalar_step(trainer: Any) -> int:
    """The step at which Lightning logs scalars. At an epoch's end, `global_step` is one more."""
    if "step" in trainer.callback_metrics:  # the module's way of choosing its own
        return int(trainer.callback_metrics["step"])
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


@_or_else(lambda logger, name: name)
def key_in(logger: Any, name: str) -> str:
    """The name under which a logger with a `prefix` stores a value."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{name}" if logger._prefix else name


@_or_else(lambda trainer: 0)
def restart_validation(trainer: Any) -> int:
    """Have a resumed validation run all its batches, and tell how many it had finished.

    Lightning would run only as many as were left, but from the first batch on.
    """
    progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    finished = int(progress.current.processed)
    progress.reset_on_run()
    return finished
