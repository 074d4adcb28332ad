"""Every private part of Lightning that we rely on."""

from typing import Any, NamedTuple

from torch import Tensor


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


def names_logged_by_module(trainer: Any) -> set[str]:
    return {_name(trainer, item) for item in _for_the_end(trainer)}


def logged_metrics(trainer: Any) -> list[Logged]:
    """The submodules that are logged."""
    paths = {id(module): path for path, module in trainer.lightning_module.named_modules()}
    return [
        Logged(_name(trainer, item), path, meta.dataloader_idx, meta.logger, meta.prog_bar)
        for item in _for_the_end(trainer)
        if (meta := item.meta) and (path := paths.get(id(item.value)))
    ]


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


def drop_finished(trainer: Any, kind: type) -> None:
    """Free the keys under which earlier runs logged such a metric: a key takes only one."""
    epoch = trainer.fit_loop.epoch_loop
    for loop in (epoch, epoch.val_loop, trainer.validate_loop, trainer.test_loop):
        for key, item in list(loop._results.items()):
            if item.has_reset and isinstance(getattr(item, "value", None), kind):
                del loop._results[key]


def self_fed_batches(trainer: Any, loader: int) -> float | None:
    """How many batches the run has, if its step takes a `dataloader_iter` to fetch them from."""
    loop = trainer._active_loop
    if type(loop._data_fetcher).__name__ != "_DataLoaderIterDataFetcher":
        return None
    return float(loop.max_batches if trainer.training else loop.max_batches[loader])


def rescan_metrics(module: Any) -> None:
    """Let `self.log` find metrics that were added since it last looked."""
    module._metric_attributes = None


def evaluation_loaders(trainer: Any) -> list[list[Any]]:
    """For each `dataloader_idx` of the run under way, the dataloaders that feed it."""
    combined = trainer._active_loop._combined_loader
    if combined._mode == "sequential":
        return [[loader] for loader in combined.flattened]
    return [combined.flattened]


def is_between_loaders(trainer: Any) -> bool:
    return trainer._logger_connector._first_loop_iter is None


def outputs_of_run(trainer: Any) -> list[dict[str, Any]]:
    """The dicts that `validate` or `test` will return. The loggers get them before `on_*_end`."""
    return list(trainer._active_loop._logged_outputs)


def scalar_step(trainer: Any) -> int:
    """The step at which Lightning logs scalars. At an epoch's end, `global_step` is one more."""
    if "step" in trainer.callback_metrics:  # the module's way of choosing its own
        return int(trainer.callback_metrics["step"])
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def key_in(logger: Any, name: str) -> str:
    """The name under which a logger with a `prefix` stores a value."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{name}" if logger._prefix else name


def mark_validation_interrupted(checkpoint: dict[str, Any]) -> None:
    """Lightning goes back into a validation only if the checkpoint was saved inside a step."""
    if "loops" in checkpoint:
        total = checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]["total"]
        done = total["completed"]
        total.update(ready=done + 1, started=done + 1, processed=done)


def restart_interrupted_validation(trainer: Any) -> None:
    """Lightning would begin at the first batch again, but run only as many as were left."""
    progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    if progress.total.started > progress.total.completed:
        progress.reset_on_run()
        total = progress.total
        total.ready = total.started = total.processed = total.completed
