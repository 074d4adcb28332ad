"""A `compute_metrics` that counts each example once, on any number of ranks."""

from typing import Any

from torchbertscore.inputs import (
    References,
    Texts,
    check_decoder,
    check_references,
    check_rows,
    check_sources,
    check_texts,
)
from torchbertscore.io.formats import digest
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import Once


class ComputeMetrics:
    """A `compute_metrics` for transformers' `Trainer` and `Seq2SeqTrainer`.

    Set it on a trainer that exists: `trainer.compute_metrics = ComputeMetrics(trainer, metric)`.
    On several ranks `Seq2SeqTrainer` repeats examples to fill its last batch, and only the trainer
    knows how many are real. The ranks share the scoring. After an evaluation, `metric.scores()`
    has each example's scores.

    Args:
        trainer: The trainer whose predictions are scored.
        metric: The `BERTScore` to score them with. It is moved to the trainer's device.
        references: For each example of the evaluation set, a reference or a list of references.
            Default: the decoded labels, which lose whatever text the tokenizer does not know.
        sources: Each example's input or prompt. It is shown and saved, and never scored.
        decode_with: A tokenizer, or a function from a list of ids to text. Default: the trainer's
            `processing_class`.
    """

    def __init__(
        self,
        trainer: Any,
        metric: BERTScore,
        *,
        references: References | None = None,
        sources: Texts | None = None,
        decode_with: Any = None,
    ) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise TypeError(
                f"trainer is of type {type(trainer).__name__}; make the Trainer first, then set "
                "trainer.compute_metrics = ComputeMetrics(trainer, metric)"
            )
        if not isinstance(metric, BERTScore):
            raise TypeError(f"metric is {metric!r:.60}; expected a torchbertscore.BERTScore")
        self._trainer, self._metric = trainer, metric
        self._decode_with = trainer.processing_class if decode_with is None else decode_with
        if self._decode_with is None:
            raise ValueError("the trainer has no processing_class; pass decode_with=your_tokenizer")
        check_decoder(self._decode_with)
        self._given: dict[str, list[Any]] = {}  # with an entry for each example
        if references is not None:
            rows = enumerate(check_rows(references, "references"))
            self._given["references"] = [
                list(check_references(row, f"references[{k}]")) for k, row in rows
            ]
        if sources is not None:
            self._given["sources"] = check_sources(sources)
        args = trainer.args
        strategy = getattr(args, "train_sampling_strategy", None)
        if self._given and (strategy == "group_by_length" or getattr(args, "group_by_length", 0)):
            raise ValueError(
                "with group_by_length the Trainer reorders the evaluation set, so references and "
                "sources would meet the wrong predictions; leave them out to score the labels"
            )
        self._once = Once()
        self._loader: Any = None  # of the evaluation that is under way
        self._predictions: list[str] = []
        self._labels: list[str] = []
        self._labels_digest: str | None = None  # of the set that the references belong to

    def __call__(self, output: Any, compute_result: bool = True) -> dict[str, float]:
        """The means. With `batch_eval_metrics`, nothing until the Trainer asks for the result."""
        loader = self._trainer.callback_handler.eval_dataloader
        if loader is not self._loader:  # also drops the batches of an interrupted evaluation
            self._loader, self._predictions, self._labels = loader, [], []
        labels = _batches(output.label_ids)
        for predicted, expected in zip(_batches(output.predictions), labels, strict=True):
            ids = self._predicted_ids(predicted, expected)
            self._predictions += check_texts(ids, "predictions", self._decode_with)
            self._labels += check_texts(expected, "labels", self._decode_with)
        if not compute_result:
            return {}
        self._loader = None
        count = self._count(loader)
        columns = {"references": self._labels} | self._given
        columns = {name: column[:count] for name, column in columns.items()}
        metric = self._metric.to(self._trainer.args.device)
        metric.reset()
        # Every rank has all predictions. With ids each counts once, and the ranks share the work.
        metric.update(
            self._predictions[:count],
            columns["references"],
            ids=range(count),
            sources=columns.get("sources"),
        )
        means = metric.compute()
        values = means.values() if isinstance(means, dict) else [means]
        return {key: float(value) for (key, _), value in zip(metric.items(), values, strict=True)}

    def _predicted_ids(self, predicted: Any, labels: Any) -> Any:
        """Generated ids as they are. Of logits, the likeliest token wherever there is a label."""
        trainer = self._trainer
        if predicted.ndim == 3:  # [examples, positions, vocabulary]
            predicted = predicted.argmax(-1)
        elif trainer.preprocess_logits_for_metrics is None or getattr(
            trainer.args, "predict_with_generate", False
        ):
            return predicted
        self._once.warn(
            "logits",
            "the Trainer gave logits, so each token was predicted from the label's earlier tokens, "
            "and BERTScore does not measure generated text. For that, use Seq2SeqTrainer with "
            "predict_with_generate=True",
        )
        if not getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
            predicted, labels = predicted[:, :-1], labels[:, 1:]  # each position predicts the next
        return [row[wanted >= 0] for row, wanted in zip(predicted, labels, strict=True)]

    def _count(self, loader: Any) -> int:
        """How many predictions are real. The repeats that fill the last batch come after them."""
        found, sizes = len(self._predictions), [len(column) for column in self._given.values()]
        try:
            size = len(loader.dataset)
        except (AttributeError, TypeError):  # a stream
            size = sizes[0] if sizes else found
            if not sizes and self._trainer.args.world_size > 1:
                self._once.warn(
                    "stream",
                    "the evaluation set has no length, so the examples that fill its last batch "
                    "may count twice; pass references",
                )
        advice = "They belong to one data set: for another, set a new ComputeMetrics"
        for name, column in self._given.items():
            if len(column) != size:
                raise ValueError(
                    f"{name} has {len(column)} entries, and the data set has {size}. {advice}"
                )
        count = min(size, found)  # `dataloader_drop_last` leaves some out
        if self._given:
            labels = digest(self._labels[:count])
            self._labels_digest = self._labels_digest or labels
            if labels != self._labels_digest:
                names = " and ".join(self._given)
                raise ValueError(f"the {names} were first used with other labels. {advice}")
        return count


def _batches(value: Any) -> list[Any]:
    """Arrays `[examples, positions, ...]`. `eval_do_concat_batches=False` gives several."""
    batches = value if isinstance(value, list) else [value]
    return [batch[0] if isinstance(batch, tuple) else batch for batch in batches]  # logits lead
