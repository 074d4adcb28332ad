"""The keys under which the callback logs each metric's figures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torchmetrics import MetricCollection

from torchbertscore.lightning import internals
from torchbertscore.lightning.tracker import metrics_in
from torchbertscore.measures import measure_names
from torchbertscore.metric.metric import BERTScore, prefix_for_test
from torchbertscore.results.scores import Scores

Affixes = tuple[str, str]  # what stands before and after a figure's name


class Scored(NamedTuple):
    metric: BERTScore
    scores: Scores
    affixes: Affixes
    aliases: list[str]  # the keys that the module logs it under, or that a run's folder may have


def scored_metrics(trainer: Any) -> Iterator[Scored]:
    """One for each dataloader of each metric with data. Every rank must call it."""
    loaders, logged = len(internals.evaluation_loaders(trainer)), internals.logged_metrics(trainer)
    # The scalar metrics of a collection share one result, which goes by the name of its F1.
    metrics = dict(sorted(metrics_in(trainer).items(), key=lambda m: m[1].only_measure != "f1"))
    collections = {
        member: module
        for module in trainer.lightning_module.modules()
        if isinstance(module, MetricCollection)
        for member in module.children()
    }
    results = [
        {p: s for p, m in metrics.items() if (s := m.gather_scores(loader, this_run=True))}
        for loader in range(loaders)
    ]
    for loader, result in enumerate(results):
        suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
        sharing: dict[tuple[Affixes, int], list[str]] = {}
        for path, scores in result.items():
            of_dict = _of_dict(metrics[path], collections.get(metrics[path]))
            sharing.setdefault((of_dict, id(scores)), []).append(path)
        affixes, aliases = {}, {}
        for ((before, after), _), (path, *others) in sharing.items():
            metric = metrics[path]
            own = [x for x in logged if x.path.partition("._views.")[0] in (path, *others)]
            aliases[path] = [x.name for x in own if x.loader in (None, loader)]
            stored = f"{before}f1{after}{suffix}"  # in a folder of format version 1
            is_shared = sum(of_dict == (before, after) for of_dict, _ in sharing) > 1
            aliases[path].append(f"{path}/{stored}" if is_shared else stored)
            before, after = _of_member(metric, collections.get(metric)) or (before, after)
            # The module may have passed `add_dataloader_idx=False`.
            is_bare = own and not any(x.name.endswith(suffix) for x in own)
            if not (is_bare and sum(path in other for other in results) == 1):
                after += suffix
            affixes[path] = prefix_for_test(before) if trainer.testing else before, after
        for path, (before, after) in affixes.items():
            if list(affixes.values()).count((before, after)) > 1:
                before = f"{path}/{before}"
            yield Scored(metrics[path], result[path], (before, after), aliases[path])


def _of_dict(metric: BERTScore, collection: MetricCollection | None) -> Affixes:
    """The metric's prefix, with the prefix and postfix that a `MetricCollection` adds."""
    prefix, postfix = metric.key_prefix, ""
    if collection is not None:
        for owner in (metric, collection):  # a nested collection leaves its own on its members
            prefix = (getattr(owner, "prefix", None) or "") + prefix
            postfix += getattr(owner, "postfix", None) or ""
    return prefix, postfix


def _of_member(metric: BERTScore, collection: MetricCollection | None) -> Affixes | None:
    """A collection logs a scalar metric under the member's name, and our keys go beside that."""
    if metric.only_measure is None or collection is None:
        return None
    members = dict(zip(map(str, collection.keys()), collection.children(), strict=True))
    key = next(key for key, member in members.items() if member is metric)
    others = {key for key, member in members.items() if not isinstance(member, BERTScore)}
    before, found, after = key.rpartition(metric.only_measure)
    if not found or any(before + name + after in others for name in measure_names()):
        return f"{key}_", ""
    return before, after
