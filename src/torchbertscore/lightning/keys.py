"""The keys under which the callback logs each metric's figures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torchmetrics import MetricCollection

from torchbertscore.lightning import internals
from torchbertscore.lightning.tracker import metrics_of
from torchbertscore.metric.metric import BERTScore
from torchbertscore.results.scores import Scores
from torchbertscore.settings import ALL_MEASURES

Affixes = tuple[str, str]  # what stands before and after a figure's name


class Scored(NamedTuple):
    metric: BERTScore
    scores: Scores
    affixes: Affixes
    older: list[Affixes]  # of earlier releases, which a checkpoint callback may monitor
    logged_as: list[str]  # by the module


def scored_metrics(trainer: Any, module: Any) -> Iterator[Scored]:
    """One for each dataloader of each metric with data. Every rank must call it."""
    loaders, logged = len(internals.evaluation_loaders(trainer)), internals.logged_metrics(trainer)
    # The scalar metrics of a collection share one result, which goes by the name of its F1.
    metrics = dict(sorted(metrics_of(module).items(), key=lambda m: m[1].only_measure != "f1"))
    results = [
        {p: s for p, m in metrics.items() if (s := m.gather_scores(loader, may_be_empty=True))}
        for loader in range(loaders)
    ]
    for loader, result in enumerate(results):
        suffix = f"/dataloader_idx_{loader}" * (loaders > 1)
        sharing: dict[tuple[Affixes, int], list[str]] = {}
        for path, scores in result.items():
            sharing.setdefault((_of_dict(module, path), id(scores)), []).append(path)
        today, in_0_2, in_0_1, names = {}, {}, {}, {}
        for path, *others in sharing.values():
            own = [x for x in logged if x.path.partition("._views.")[0] in (path, *others)]
            names[path] = [x.name for x in own if x.loader in (None, loader)]
            # The module may have passed `add_dataloader_idx=False`.
            is_bare = own and not any(x.name.endswith(suffix) for x in own)
            is_bare = is_bare and sum(path in other for other in results) == 1
            (before, after), old = _of_member(module, path), _of_dict(module, path)
            today[path] = before, after + ("" if is_bare else suffix)
            in_0_2[path], in_0_1[path] = (
                (old[0], old[1] + suffix),
                (metrics[path].key_prefix, suffix),
            )
        for path in today:
            affixes, *older = dict.fromkeys(_unique(path, n) for n in (today, in_0_2, in_0_1))
            yield Scored(metrics[path], result[path], affixes, older, names[path])


def _unique(path: str, naming: dict[str, Affixes]) -> Affixes:
    """Metrics that would share their keys get their paths in front."""
    before, after = naming[path]
    return f"{path}/" * (list(naming.values()).count((before, after)) > 1) + before, after


def _of_dict(module: Any, path: str) -> Affixes:
    """Those of the metric's dict of means, as its collection would rename that."""
    metric, parent = module.get_submodule(path), module.get_submodule(path.rpartition(".")[0])
    prefix, postfix = metric.key_prefix, ""
    if isinstance(parent, MetricCollection):
        for owner in (metric, parent):  # a nested collection leaves its own on its members
            prefix = (getattr(owner, "prefix", None) or "") + prefix
            postfix += getattr(owner, "postfix", None) or ""
    return prefix, postfix


def _of_member(module: Any, path: str) -> Affixes:
    """A collection logs a scalar metric under the member's name, and ours go beside that."""
    home, _, member = path.rpartition(".")
    parent, measure = module.get_submodule(home), module.get_submodule(path).only_measure
    if measure is None or not isinstance(parent, MetricCollection):
        return _of_dict(module, path)
    keys = dict(zip(parent.keys(keep_base=True), map(str, parent.keys()), strict=True))
    before, found, after = keys[member].rpartition(measure)
    others = {
        key
        for name, key in keys.items()
        if not isinstance(parent.get_submodule(str(name)), BERTScore)
    }
    if not found or any(before + name + after in others for name in ALL_MEASURES):
        return f"{keys[member]}_", ""
    return before, after
