"""Turns the pickles of 0.1.0, which held each object's attributes, into today's plain values.

`Pickled.__setstate__` imports this only when it meets such a pickle. The later formats only add
optional fields, so their readers need no migration.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchbertscore.compat.torchmetrics_job import ATTRIBUTES
from torchbertscore.io.formats import stamp
from torchbertscore.metric.state import Batch
from torchbertscore.scorer import Scorer, engine_of

State = dict[str, Any]


def _without(state: State, *names: str) -> State:
    return {name: value for name, value in state.items() if name not in names}


def _record(state: State) -> State:
    return {name.lstrip("_"): value for name, value in state.items()}


def _scorer(state: State) -> State:
    ours = ("_definition", "_home", "_once", "_source", "_pipelines")
    subclass = _without(state, *ours, "_given_tokenizer", "_given_encoder")
    return {**state["_definition"].to_plain(), "subclass": subclass}


def _metric(state: State) -> State:
    if not isinstance(state["_scorer"], Scorer):
        raise TypeError("the pickle is damaged: it holds no Scorer")
    own = {
        "definition": engine_of(state["_scorer"]).definition.to_plain(),
        "prefix": state["_key_prefix"],
        "measure": state["_measure"],
    }
    # Each dataloader's sharding lay beside the batches. A string stood for an unknown one.
    shardings = {k: v for k, v in state.get("_shardings", {}).items() if type(v) is not str}
    batches = [
        replace(b, place=replace(b.place, step=step, sharding=shardings.get(b.place.loader)))
        for step, b in enumerate(map(Batch.decode, state["batches"]), 1)
    ]
    gone = ("_measure", "_step_means", "_loader", "_apart", "_shardings")
    attributes = _without(state, *gone) | {"batches": [batch.encode() for batch in batches]}
    return {"own": own, "attributes": attributes}


def _callback(state: State) -> State:
    arguments = {name: state[f"_{name}"] for name in ("worst", "followed", "confidence")}
    ours = (*(f"_{name}" for name in arguments), "_best", "_metrics", "_loaders", "_pending")
    saved = stamp("callback", 1) | {"best": state["_best"]}
    return {"arguments": arguments, "state": saved, "subclass": _without(state, *ours)}


def _torchmetrics_drop_in(state: State) -> State:
    job = state["_job"]  # it alone held the arguments
    arguments = {attribute: getattr(job, name) for name, attribute in ATTRIBUTES.items()}
    return {
        "own": {"baseline": None if job.baseline is None else job.baseline.tolist()},
        "attributes": state | arguments | {"batch_size": 64, "num_threads": 0},
    }


def _bert_score_drop_in(state: State) -> State:
    baseline = engine_of(state["_scorer"]).definition.baseline
    values = _without(state, "_scorer", "_weights", "use_custom_baseline")
    values |= {"_settings": {}, "_rescale_with_baseline": baseline is not None}
    return values | ({} if baseline is None else {"_found_baseline": (None, baseline.tolist())})


_BY_CLASS: dict[str, Callable[[State], State]] = {
    "torchbertscore.io.formats.Record": _record,
    "torchbertscore.Scorer": _scorer,
    "torchbertscore.BERTScore": _metric,
    "torchbertscore.lightning.BERTScoreCallback": _callback,
    "torchbertscore.compat.torchmetrics.BERTScore": _torchmetrics_drop_in,
    "torchbertscore.compat.bert_score.BERTScorer": _bert_score_drop_in,
}


def from_first_release(cls: type, state: State) -> State:
    """The values that `cls`, which may be a user's subclass, would pickle today."""
    names = (f"{base.__module__}.{base.__name__}" for base in cls.__mro__)
    return next((_BY_CLASS[name](state) for name in names if name in _BY_CLASS), state)
