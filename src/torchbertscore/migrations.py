"""Turns the pickles of 0.1.0, which held each object's attributes, into today's plain values.

`Pickled.__setstate__` imports this only when it meets such a pickle. The later formats only add
optional fields, so their readers need no migration.
"""

from typing import Any

from torchbertscore.compat.torchmetrics_job import ATTRIBUTES
from torchbertscore.scorer import Scorer, engine_of

State = dict[str, Any]


def _without(state: State, *names: str) -> State:
    return {name: value for name, value in state.items() if name not in names}


def _scorer(state: State) -> State:
    ours = ("_definition", "_home", "_once", "_source", "_pipelines")
    subclass = _without(state, *ours, "_given_tokenizer", "_given_encoder")
    return {**state["_definition"].to_plain(), "subclass": subclass}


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


def from_first_release(cls: type, state: State) -> State:
    """TEMPORARY"""
    if issubclass(cls, Scorer):
        return _scorer(state)
    if "_job" in state:
        return _torchmetrics_drop_in(state)
    return _bert_score_drop_in(state) if "_scorer" in state else state
