"""A drop-in for bert-score 0.3.13: `from torchbertscore.compat import bert_score`."""

import dataclasses
import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchbertscore.catalog import models
from torchbertscore.distributed import Ranks
from torchbertscore.inputs import check_examples, check_texts
from torchbertscore.matching.weights import Weighting, lookup, weighting_for
from torchbertscore.notices import warn
from torchbertscore.results.figures import pyplot, save_figure
from torchbertscore.results.hashcode import hashcode
from torchbertscore.results.scores import host_tensor
from torchbertscore.scorer import Scorer, best_device, keep_loaded, resolve
from torchbertscore.settings import Settings
from torchbertscore.version import __version__

__all__ = ["BERTScorer", "__version__", "plot_example", "score"]


class BERTScorer:
    """bert-score's `BERTScorer`.

    `batch_size`, `nthreads` and `use_fast_tokenizer` are accepted and change no score.
    """

    _cache_bytes: int | None = None

    def __init__(
        self,
        model_type: str | None = None,
        num_layers: int | None = None,
        batch_size: int = 64,
        nthreads: int = 4,
        all_layers: bool = False,
        idf: Any = False,
        idf_sents: Any = None,
        device: Any = None,
        lang: str | None = None,
        rescale_with_baseline: bool = False,
        baseline_path: Any = None,
        use_fast_tokenizer: bool = False,
    ) -> None:
        if lang is None and model_type is None:
            raise ValueError("pass lang or model_type")
        self._lang, self._idf, self._use_fast_tokenizer = lang, idf, use_fast_tokenizer
        self._model_type = model_type or models.model_for(str(lang).lower())
        self.batch_size, self.nthreads, self.all_layers = batch_size, nthreads, all_layers
        self.device = str(best_device()) if device is None else device
        self.baseline_path, self.use_custom_baseline = baseline_path, baseline_path is not None
        self._scorer = self._make(
            self._model_type,
            lang=lang if rescale_with_baseline and baseline_path is None else None,
            num_layers=num_layers,
            idf=bool(idf),
            device=self.device,
            rescale_with_baseline=bool(rescale_with_baseline),
            baseline_path=baseline_path if rescale_with_baseline else None,
            cache_bytes=self._cache_bytes,
        )
        entry = models.find(str(self._model_type))
        tuned = entry.layer if entry else self._scorer.settings.num_layers
        self._num_layers = tuned if num_layers is None else num_layers
        self._weights = _given_weights(idf) if idf and isinstance(idf, Mapping) else None
        if idf_sents is not None:
            self.compute_idf(idf_sents)

    def _make(self, model: Any, **settings: Any) -> Scorer:
        output = "hidden" if self.all_layers else "last"
        return Scorer.from_parts(*resolve(Settings(model, **settings), output))

    @property
    def lang(self) -> str | None:
        return self._lang

    @property
    def idf(self) -> Any:
        return self._idf

    @property
    def model_type(self) -> str:
        return self._model_type

    @property
    def num_layers(self) -> int | None:
        return self._num_layers

    @property
    def rescale_with_baseline(self) -> bool:
        return self._scorer.settings.rescale_with_baseline

    @property
    def use_fast_tokenizer(self) -> bool:
        return self._use_fast_tokenizer

    @property
    def baseline_vals(self) -> Tensor:
        """`[3]`, or `[layers, 1, 3]` with `all_layers`."""
        values = self._scorer.definition.baseline
        if values is None:
            options = {"lang": self.lang, "baseline_path": self.baseline_path}
            values = self._make(
                self.model_type, num_layers=self.num_layers, rescale_with_baseline=True, **options
            ).definition.baseline
        return host_tensor(values)[:, None] if self.all_layers else host_tensor(values)[0]

    @property
    def hash(self) -> str:
        return hashcode(
            self.model_type, self.num_layers, self._scorer.settings, self.use_fast_tokenizer
        )

    def compute_idf(self, sents: Any) -> None:
        """Take the idf weights from these texts."""
        if self._weights is not None:
            warn("compute_idf replaces the earlier idf weights")
        frequencies = self._scorer.pipeline.count(check_texts(sents, "sents"), Ranks())
        self._weights = weighting_for(self._scorer.pipeline.embedder.tokenizer, frequencies)

    def score(
        self,
        cands: Any,
        refs: Any,
        verbose: bool = False,
        batch_size: int = 64,
        return_hash: bool = False,
    ) -> Any:
        """`(P, R, F)`, each `[examples]`, or `[layers, examples]` with `all_layers`."""
        if self.idf and self._weights is None:
            raise ValueError("idf=True needs weights: pass idf_sents, or call compute_idf first")
        return self._score(cands, refs, verbose, return_hash)

    def _score(self, cands: Any, refs: Any, verbose: bool, return_hash: bool) -> Any:
        examples, start = check_examples(cands, refs), time.perf_counter()
        scorer = self._scorer
        found = scorer.score_layers(examples, Ranks(), self._weights if self.idf else None)
        values = host_tensor(found.values.T)  # [3, layers, examples]
        result = tuple(torch.unbind(values if self.all_layers else values[:, 0]))
        if verbose:
            seconds = time.perf_counter() - start
            print(f"done in {seconds:.2f} seconds, {len(examples) / seconds:.2f} sentences/sec")
        return (result, self.hash) if return_hash else result

    def plot_example(self, candidate: str, reference: str, fname: str = "") -> None:
        """Show the similarity matrix of one pair, and save it if `fname` is given."""
        settings = dataclasses.replace(self._scorer.settings, num_layers=self.num_layers, idf=False)
        figure = Scorer(**vars(settings)).align(candidate, reference).plot()
        if fname:
            save_figure(figure, fname)
            print(f"Saved figure to file: {fname}")
        pyplot().show()

    def __repr__(self) -> str:
        sizes = f"batch_size={self.batch_size}, nthreads={self.nthreads}"
        return f"{type(self).__name__}(hash={self.hash}, {sizes})"


class _OneCall(BERTScorer):
    _cache_bytes = 0


def _given_weights(weights: Mapping[Any, float]) -> Weighting:
    """A token that the dict lacks takes its default, or else the weight of its rarest token."""
    try:
        table = {int(k): float(value) for k, value in weights.items() if k is not None}
    except (TypeError, ValueError) as error:
        raise TypeError(f"idf must map token ids to weights: {error}") from None
    factory = getattr(weights, "default_factory", None)
    default = float(factory()) if factory else max(table.values(), default=1.0)
    if not all(0 <= value < math.inf for value in (default, *table.values())):
        raise ValueError("idf holds a weight that is negative, infinite or NaN")
    return lookup(table, default)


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
) -> Any:
    """bert-score's `score`. The model stays loaded for the next call.

    `candidates` and `references` are other names for `cands` and `refs`.
    """
    if (cands is None) == (candidates is None) or (refs is None) == (references is None):
        raise TypeError("pass one of cands and candidates, and one of refs and references")
    scorer = _OneCall(
        model_type,
        num_layers,
        all_layers=all_layers,
        idf=idf,
        device=device,
        lang=lang,
        rescale_with_baseline=rescale_with_baseline,
        baseline_path=baseline_path,
        use_fast_tokenizer=use_fast_tokenizer,
    )
    texts = (candidates if cands is None else cands), (references if refs is None else refs)
    result = scorer._score(*texts, verbose, return_hash)
    keep_loaded(scorer._scorer)
    return result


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
) -> None:
    """bert-score's `plot_example`."""
    _OneCall(
        model_type,
        num_layers,
        lang=lang,
        rescale_with_baseline=rescale_with_baseline,
        baseline_path=baseline_path,
    ).plot_example(candidate, reference, fname)
