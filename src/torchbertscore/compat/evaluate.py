"""A drop-in for evaluate's `bertscore`: `from torchbertscore.compat.evaluate import load`."""

from typing import Any

import datasets
import evaluate

from torchbertscore.compat.bert_score import score
from torchbertscore.inputs import check_examples

__all__ = ["BERTScore", "load"]


class BERTScore(evaluate.Metric):
    """A real `evaluate.Metric`, with no hub script.

    `compute` takes `predictions`, `references` and the arguments of bert-score's `score`. It
    returns lists of floats under `precision`, `recall` and `f1`, and `hashcode`.
    """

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
        examples = check_examples(predictions, references)
        lists = [list(texts) for texts in examples.references]
        super().add_batch(predictions=examples.predictions, references=lists, **kwargs)

    def add(self, *, prediction: Any = None, reference: Any = None, **kwargs: Any) -> None:
        """Store one example."""
        # `evaluate.combine` passes these under their plural names.
        prediction = kwargs.pop("predictions", prediction)
        reference = kwargs.pop("references", reference)
        self.add_batch(predictions=[prediction], references=[reference], **kwargs)

    def _compute(
        self,
        predictions: Any,
        references: Any,
        lang: str | None = None,
        model_type: str | None = None,
        num_layers: int | None = None,
        verbose: bool = False,
        idf: Any = False,
        device: Any = None,
        batch_size: int = 64,
        nthreads: int = 4,
        all_layers: bool = False,
        rescale_with_baseline: bool = False,
        baseline_path: Any = None,
        use_fast_tokenizer: bool = False,
    ) -> dict[str, Any]:
        (precision, recall, f1), hashcode = score(
            predictions,
            references,
            model_type,
            num_layers,
            verbose,
            idf,
            device,
            all_layers=all_layers,
            lang=lang,
            return_hash=True,
            rescale_with_baseline=rescale_with_baseline,
            baseline_path=baseline_path,
            use_fast_tokenizer=use_fast_tokenizer,
        )
        lists = {"precision": precision.tolist(), "recall": recall.tolist(), "f1": f1.tolist()}
        return lists | {"hashcode": hashcode}


def load(path: str, config_name: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """`evaluate.load`, with `"bertscore"` served from here. Other names go on to evaluate."""
    if path not in ("bertscore", "evaluate-metric/bertscore"):
        return evaluate.load(path, config_name, *args, **kwargs)
    names = ("module_type", "process_id", "num_process", "cache_dir", "experiment_id")
    options = dict(zip((*names, "keep_in_memory"), args, strict=False)) | kwargs
    for about_the_script in ("module_type", "download_config", "download_mode", "revision"):
        options.pop(about_the_script, None)
    return BERTScore(config_name=config_name, **options)
