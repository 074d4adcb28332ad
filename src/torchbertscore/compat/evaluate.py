"""A drop-in for evaluate's `bertscore`: `from torchbertscore.compat.evaluate import load`."""

from typing import Any

import datasets
import evaluate
from evaluate.loading import load as original_load  # users assign ours to `evaluate.load`

from torchbertscore.compat.bert_score import BERTScorer
from torchbertscore.compat.bert_score.scorer import is_outdated, score_once
from torchbertscore.compat.translation import checked
from torchbertscore.io.formats import Pickled
from torchbertscore.scoring.keywords import uncompiled

__all__ = ["BERTScore", "load"]


class BERTScore(Pickled, evaluate.Metric):
    """A real `evaluate.Metric`, with no hub script.

    `compute` takes `predictions`, `references`, the arguments of bert-score's `score`, and
    torchbertscore's `Settings`. It returns lists of floats under `precision`, `recall` and `f1`,
    and `hashcode`. It keeps its scorer as `cached_bertscorer` while the arguments stay the same.
    """

    _arguments: dict[str, Any] | None = None  # of the last `compute`

    def _info(self) -> Any:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="BERTScore, computed by torchbertscore.",
            citation="Zhang et al., BERTScore: Evaluating Text Generation with BERT, ICLR 2020.",
            inputs_description="\n\n`predictions` are strings; `references` are strings or lists.",
            features=datasets.Features({"predictions": text, "references": [text]}),
        )

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Store a batch. Each reference may be a string or a list of strings."""
        examples = checked(predictions, references)
        lists = [list(texts) for texts in examples.references]
        super().add_batch(predictions=examples.predictions, references=lists, **kwargs)

    def add(self, *, prediction: Any = None, reference: Any = None, **kwargs: Any) -> None:
        """Store one example."""
        # `evaluate.combine` passes these under their plural names.
        prediction = kwargs.pop("predictions", prediction)
        reference = kwargs.pop("references", reference)
        self.add_batch(predictions=[prediction], references=[reference], **kwargs)

    @uncompiled
    def _compute(
        self,
        predictions: Any,
        references: Any,
        verbose: bool = False,
        batch_size: int = 64,
        nthreads: int = 4,
        **defining: Any,
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {"cache_bytes": 0} | defining
        scorer = BERTScorer(batch_size=batch_size, nthreads=nthreads, **arguments)
        # The idf file, or the layer in `model2layers`, may have changed under the same arguments.
        arguments |= {"idf": scorer.idf, "num_layers": scorer.num_layers}
        cached = getattr(self, "cached_bertscorer", None)
        if cached is not None and not is_outdated(cached):
            # Before the first `compute`, it can only be one that the user assigned.
            is_users = self._arguments is None and cached.hash == scorer.hash
            if is_users or self._arguments == arguments:
                scorer = cached
        precision, recall, f1 = score_once(scorer, predictions, references, verbose)
        self.cached_bertscorer, self._arguments = scorer, arguments
        lists = {"precision": precision.tolist(), "recall": recall.tolist(), "f1": f1.tolist()}
        return lists | {"hashcode": scorer.hash}

    def _pickled_values(self) -> dict[str, Any]:
        cached = ("cached_bertscorer", "_arguments")
        return {name: value for name, value in vars(self).items() if name not in cached}


def load(path: str, config_name: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """`evaluate.load`, with `"bertscore"` served from here. Other names go on to evaluate."""
    if path not in ("bertscore", "evaluate-metric/bertscore"):
        return original_load(path, config_name, *args, **kwargs)
    names = ("module_type", "process_id", "num_process", "cache_dir", "experiment_id")
    options = dict(zip((*names, "keep_in_memory"), args, strict=False)) | kwargs
    for about_the_script in ("module_type", "download_config", "download_mode", "revision"):
        options.pop(about_the_script, None)
    return BERTScore(config_name=config_name, **options)
