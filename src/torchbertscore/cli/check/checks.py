"""The checks. They score only texts of our own, so their results can go into a bug report."""

import gc
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from torchbertscore.catalog import models
from torchbertscore.distributed import Ranks
from torchbertscore.encoder.device import memory_in_use
from torchbertscore.encoder.location import is_folder
from torchbertscore.encoder.precision.dtypes import BOUNDS, NLI_BOUNDS
from torchbertscore.inputs import check_examples
from torchbertscore.results.scores import Scores
from torchbertscore.scorer import Scorer, engine_of
from torchbertscore.settings import MEASURES, NEEDS

_KNOWN = json.loads(models.data_file("known_answers.json"))
PREDICTIONS, REFERENCES = map(list, zip(*_KNOWN["pairs"], strict=True))

_PLAIN: dict[str, Any] = {
    "idf": False,
    "rescale_with_baseline": False,
    "baseline_path": None,
    **dict.fromkeys(NEEDS.values(), False),
    "long_text": "truncate",
    "cache_bytes": 0,
    "offload": True,
    "progress": False,
}
_ON_THE_CPU: dict[str, Any] = {"device": "cpu", "encoder_dtype": "float32"}
_FLOAT32_BOUND = 1e-5


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None  # None if the check does not apply here
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


def attempt(name: str, check: Callable[..., Finding], *arguments: Any) -> Finding:
    """An error fails its own check, and the others still run."""
    try:
        return check(name, *arguments)
    except Exception as error:
        return Finding(name, False, f"{type(error).__name__}: {error}")


def plain(scorer: Scorer, **changes: Any) -> Scorer:
    """The same encoder on the same device, for raw scores, with no cache and nothing left there."""
    return Scorer(replace(scorer.settings, **_PLAIN | changes))


def runs_as_planned(name: str, scorer: Scorer) -> Finding:
    _score(scorer)
    embedders = engine_of(scorer).pipeline.embedders
    faults = [fault for embedder in embedders for fault in embedder.faults]
    return Finding(name, not faults, "; then ".join(faults) or "no step down was needed")


def known_answers(name: str, scorer: Scorer) -> Finding:
    settings, engine = scorer.settings, engine_of(scorer)
    stored = _KNOWN["scores"].get(f"{engine.definition.name}, layer {settings.num_layers}")
    is_original = not (is_folder(str(settings.model)) or settings.revision)
    if stored and is_original and not engine.files.vocabulary.changed_by(settings.prefix_space):
        found = _values(_score(plain(scorer, max_length=None)))
        return _within(name, found, torch.tensor(stored), _bound(scorer), "bert-score's scores")
    found, exact = (_values(_score(plain(scorer, **on))) for on in ({}, _ON_THE_CPU))
    return _within(name, found, exact, _bound(scorer), "float32 on the CPU")


def nli_model(name: str, scorer: Scorer, setting: str, outputs: tuple[str, ...]) -> Finding:
    if not (model := getattr(scorer.settings, setting)):
        return Finding(name, None, f"--{setting} was not given")
    # With no layers, the encoder's rounding cannot change which evidence the model reads.
    found, exact = (
        _values(_score(plain(scorer, **{setting: model, "num_layers": 0} | on)), outputs)
        for on in ({}, _ON_THE_CPU)
    )
    bound = max(NLI_BOUNDS[nli.plan.dtype] for nli in engine_of(scorer).pipeline.embedders[1:])
    return _within(name, found, exact, bound, "float32 on the CPU")


def trainers_precision(name: str, scorer: Scorer) -> Finding:
    undisturbed = _values(_score(plain(scorer)))
    with _low_precision(scorer.device):
        found = _values(_score(plain(scorer)))
    return _within(name, found, undisturbed, 1e-6, "the scores without them")


@contextmanager
def _low_precision(device: torch.device) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def cached_equals_cold(name: str, scorer: Scorer) -> Finding:
    cached = plain(scorer, cache_bytes=2**28)
    cached.score(PREDICTIONS[1:] + PREDICTIONS[:1], REFERENCES)
    # The first call reads the references' embeddings from the cache, and the second the scores.
    found = torch.stack([_values(_score(cached)) for _ in range(2)])
    return _within(name, found, _values(_score(plain(scorer))), _bound(scorer), "a cold scorer")


def memory_comes_back(name: str, scorer: Scorer) -> Finding:
    if memory_in_use(scorer.device) is None:
        return Finding(name, None, "the encoder runs on the CPU")
    gc.collect()
    before = memory_in_use(scorer.device) or 0  # with the workspaces that earlier checks left
    nli_models = {setting: getattr(scorer.settings, setting) for setting in NEEDS.values()}
    _score(metric_like := plain(scorer, cache_bytes=2**28, **nli_models))
    left = (memory_in_use(metric_like.device) or 0) - before
    return Finding(name, left <= 0, f"{left:,} bytes stay on the device", {"bytes_left": left})


def ranks_agree(name: str, scorer: Scorer, ranks: Ranks) -> Finding:
    with_idf = plain(scorer, idf=True)  # so that the ranks add up their counts too
    together = engine_of(with_idf).score(check_examples(PREDICTIONS, REFERENCES), ranks)
    alone = _values(_score(with_idf))
    return _within(name, _values(together), alone, _bound(scorer), "one process")


CHECKS: dict[str, Callable[[str, Scorer], Finding]] = {
    "known answers": known_answers,
    "NLI model": partial(nli_model, setting="entailment", outputs=("entailment", "contradiction")),
    "support model": partial(nli_model, setting="support", outputs=("support",)),
    "TF32 and autocast": trainers_precision,
    "cached equals cold": cached_equals_cold,
    "memory comes back": memory_comes_back,
}


def _score(scorer: Scorer) -> Scores:
    return scorer.score(PREDICTIONS, REFERENCES, sources=REFERENCES)


def _values(scores: Scores, names: tuple[str, ...] = MEASURES) -> torch.Tensor:
    return torch.stack([getattr(scores, name) for name in names])


def _bound(scorer: Scorer) -> float:
    return BOUNDS.get(engine_of(scorer).pipeline.embedder.plan.dtype, _FLOAT32_BOUND)


def _within(
    name: str, found: torch.Tensor, expected: torch.Tensor, allowed: float, origin: str
) -> Finding:
    error = float((found - expected).abs().max())
    detail = f"{error:.1e} from {origin}, where {allowed:g} is allowed"
    return Finding(name, error <= allowed, detail, {"error": error, "allowed": allowed})
