"""A drop-in for bert-score 0.3.13: `from torchbertscore.compat import bert_score`."""

from typing import Any

from torchbertscore.compat.bert_score import scorer as scorer
from torchbertscore.compat.bert_score import utils as utils
from torchbertscore.compat.bert_score.scorer import BERTScorer, score_once
from torchbertscore.scoring.keywords import uncompiled

__all__ = ["BERTScorer", "__version__", "plot_example", "score"]

# The release that this stands in for, since clients check it. The hash holds our own version.
__version__ = "0.3.13"

_DEFINING = (
    *("model_type", "num_layers", "all_layers", "idf", "device", "lang"),
    *("rescale_with_baseline", "baseline_path", "use_fast_tokenizer"),
)


@uncompiled
def score(
    cands: Any = None,
    refs: Any = None,
    model_type: str | None = None,
    num_layers: int | None = None,
    verbose: bool = False,
    idf: Any = False,
    device: Any = None,
    batch_size: int = 64,
    nthreads: int = 4,
    all_layers: bool = False,
    lang: str | None = None,
    return_hash: bool = False,
    rescale_with_baseline: bool = False,
    baseline_path: Any = None,
    use_fast_tokenizer: bool = False,
    *,
    candidates: Any = None,
    references: Any = None,
    **settings: Any,
) -> Any:
    """bert-score's `score`. The model stays loaded for the next call.

    `candidates` and `references` are other names for `cands` and `refs`. Further keywords are
    torchbertscore's `Settings`.
    """
    if (cands is None) == (candidates is None) or (refs is None) == (references is None):
        raise TypeError("pass one of cands and candidates, and one of refs and references")
    once = BERTScorer(**_arguments_among(locals(), cache_bytes=0))
    texts = (candidates if cands is None else cands), (references if refs is None else refs)
    result = score_once(once, *texts, verbose)
    return (result, once.hash) if return_hash else result


def plot_example(
    candidate: str,
    reference: str,
    model_type: str | None = None,
    num_layers: int | None = None,
    lang: str | None = None,
    rescale_with_baseline: bool = False,
    baseline_path: Any = None,
    use_fast_tokenizer: bool = False,
    fname: str = "",
    **settings: Any,
) -> None:
    """bert-score's `plot_example`. Further keywords are torchbertscore's `Settings`."""
    BERTScorer(**_arguments_among(locals())).plot_example(candidate, reference, fname)


def _arguments_among(values: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Those of a function's `locals()` that define a `BERTScorer`, with its `**settings`."""
    given = {name: values[name] for name in _DEFINING if name in values}
    return {**defaults, **given, **values["settings"]}
