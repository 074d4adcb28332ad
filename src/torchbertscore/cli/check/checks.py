"""The checks. What they report holds none of the user's text, so it can go into a bug report."""

import gc
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbertscore.catalog import models
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import BOUNDS, NLI_BOUNDS
from torchbertscore.inputs import Examples, check_examples
from torchbertscore.measures import ExtraMeasure, measures_on
from torchbertscore.scoring.engine import Engine
from torchbertscore.settings import MEASURES

KNOWN_ANSWERS = json.loads(models.data_file("known_answers.json"))
PREDICTIONS, REFERENCES = map(list, zip(*KNOWN_ANSWERS["pairs"], strict=True))

_PLAIN: dict[str, Any] = {
    "idf": False,
    "rescale_with_baseline": False,
    "baseline_path": None,
    "long_text": "truncate",
    "cache_bytes": 0,
    "offload": True,
    "progress": False,
}
_ON_THE_CPU: dict[str, Any] = {"device": "cpu", "encoder_dtype": "float32"}
_FLOAT32_BOUND = 1e-5
_SAMPLE = 200  # references, at most


class Finding(NamedTuple):
    ok: bool | None  # None if the check does not apply here
    detail: str
    figures: dict[str, float] | None = None


def attempt(name: str, check: Callable[..., Finding], *arguments: Any) -> dict[str, Any]:
    """A check's row in the report. An error fails its own check, and the others still run."""
    try:
        ok, detail, figures = check(*arguments)
    except Exception as error:
        ok, detail, figures = False, f"{type(error).__name__}: {error}", None
    return {"name": name, "ok": ok, "detail": detail, "figures": figures or {}}


def plain(engine: Engine, **changes: Any) -> Engine:
    """The same encoder on the same device, for raw scores, with no cache and nothing left there."""
    no_nli_models: dict[str, Any] = dict.fromkeys(_nli_models(engine), False)
    return Engine(replace(engine.settings, **_PLAIN | no_nli_models | changes))


def runs_as_planned(engine: Engine) -> Finding:
    _scores(engine)
    faults = [fault for embedder in engine.embedders.values() for fault in embedder.encoder.faults]
    return Finding(not faults, "; then ".join(faults) or "no step down was needed")


def known_answers(engine: Engine) -> Finding:
    if stored := _stored_answers(engine):
        found = _scores(plain(engine, max_length=None))
        return _within(found, torch.tensor(stored), _bound(engine), "bert-score's scores")
    found, exact = _scores(plain(engine)), _scores(plain(engine, **_ON_THE_CPU))
    return _within(found, exact, _bound(engine), "float32 on the CPU")


def is_a_copy(engine: Engine) -> Finding:
    """The layer and baselines that `known_as` brings hold only for that model's weights."""
    if (name := engine.settings.known_as) is None:
        return Finding(None, "--known_as was not given")
    if _stored_answers(engine):  # which saves fetching the original
        return known_answers(engine)
    try:
        original = plain(engine, model=name, known_as=None, revision=None)
    except ValueError as error:
        return Finding(None, f"there is no original to compare with: {error}")
    return _within(_scores(plain(engine)), _scores(original), _bound(engine), f"{name}'s scores")


def reads_the_language(engine: Engine, texts: Examples | None) -> Finding:
    if texts is None:
        return Finding(None, "no files were given")
    references = texts.references
    if engine.is_known and (message := models.language_warning(engine.name, references)):
        return Finding(False, message)
    sample = [own[0] for own in references[:: len(references) // _SAMPLE + 1]]
    unknown = sum(tokens.mostly_unknown for tokens in plain(engine).tokenizer(sample))
    detail = f"{unknown} of {len(sample)} references consist mostly of unknown tokens"
    return Finding(2 * unknown <= len(sample), detail)


def nli_model(engine: Engine, measure: ExtraMeasure) -> Finding:
    if not (model := _nli_models(engine).get(measure.setting)):
        return Finding(None, f"--{measure.setting} was not given")
    # With no layers, the encoder's rounding cannot change which evidence the model reads.
    changes = {measure.setting: model, "num_layers": 0}
    columns = tuple(name for name, kind in measure.columns.items() if kind is float)
    found = _scores(plain(engine, **changes), columns)
    exact = _scores(plain(engine, **changes, **_ON_THE_CPU), columns)
    bound = NLI_BOUNDS[engine.embedders[measure.setting].encoder.plan.dtype]
    return _within(found, exact, bound, "float32 on the CPU")


def trainers_precision(engine: Engine) -> Finding:
    undisturbed, before = _scores(plain(engine)), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(engine.device.type):
            found = _scores(plain(engine))
    finally:
        torch.set_float32_matmul_precision(before)
    return _within(found, undisturbed, 1e-6, "the scores without them")


def cached_equals_cold(engine: Engine) -> Finding:
    cached = plain(engine, cache_bytes=2**28)
    cached.score(check_examples(PREDICTIONS[1:] + PREDICTIONS[:1], REFERENCES), Ranks())
    # The first call reads the references' embeddings from the cache, and the second the scores.
    found = torch.stack([_scores(cached), _scores(cached)])
    return _within(found, _scores(plain(engine)), _bound(engine), "a cold scorer")


def memory_comes_back(engine: Engine) -> Finding:
    if engine.device.type not in ("cuda", "mps"):
        return Finding(None, "the encoder runs on the CPU")
    gc.collect()
    before = _memory_in_use(engine.device)  # with the workspaces that earlier checks left
    _scores(metric_like := plain(engine, cache_bytes=2**28, **_nli_models(engine)))
    left = _memory_in_use(metric_like.device) - before
    return Finding(left <= 0, f"{left:,} bytes stay on the device", {"bytes_left": left})


def ranks_agree(engine: Engine, ranks: Ranks) -> Finding:
    with_idf = plain(engine, idf=True)  # so that the ranks add up their counts too
    return _within(_scores(with_idf, ranks=ranks), _scores(with_idf), _bound(engine), "one process")


def _stored_answers(engine: Engine) -> list[list[float]] | None:
    settings = engine.settings
    is_changed = settings.revision or engine.files.vocabulary.changed_by(settings.prefix_space)
    key = f"{engine.name}, layer {settings.num_layers}"
    return KNOWN_ANSWERS["scores"].get(key) if engine.is_known and not is_changed else None


def _nli_models(engine: Engine) -> dict[str, Any]:
    """The names of the NLI models in use, by their setting."""
    settings = engine.settings
    return {m.setting: getattr(settings, m.setting) for m in measures_on(settings) if m.nli_labels}


def _memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.current_allocated_memory()


def _scores(
    engine: Engine, columns: tuple[str, ...] = MEASURES, ranks: Ranks | None = None
) -> Tensor:
    """Of our own pairs, as `[columns, pairs]`."""
    examples = check_examples(PREDICTIONS, REFERENCES, sources=REFERENCES)
    scores = engine.score(examples, ranks or Ranks())
    return torch.stack([getattr(scores, name) for name in columns])


def _bound(engine: Engine) -> float:
    return BOUNDS.get(engine.embedder.encoder.plan.dtype, _FLOAT32_BOUND)


def _within(found: Tensor, expected: Tensor, allowed: float, origin: str) -> Finding:
    error = float((found - expected).abs().max())
    detail = f"{error:.1e} from {origin}, where {allowed:g} is allowed"
    return Finding(error <= allowed, detail, {"error": error, "allowed": allowed})
