"""A `compute_metrics` that counts each example once, on any number of ranks."""

from typing import Any

import torch
from torch import Tensor

from torchbertscore.hf import pairing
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
    has each example's scores. Of several returned sequences the first is scored. Predictions that
    cannot be paired with their examples raise an error. For a decoder-only model, see `attach`.

    Args:
        trainer: The trainer whose predictions are scored.
        metric: The `BERTScore` to score them with. It is moved to the trainer's device.
        references: For each example of the evaluation set, a reference or a list of references.
            Default: the decoded labels, which lose whatever text the tokenizer does not know.
        sources: Each example's input or prompt. It is shown and saved, and `support` needs it.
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
        if decode_with is None and not hasattr(self._decode_with, "decode"):
            raise ValueError(
                "the trainer has no processing_class that can decode ids (it has "
                f"{type(self._decode_with).__name__}); pass decode_with=your_tokenizer"
            )
        check_decoder(self._decode_with)
        self._given: dict[str, list[Any]] = {}  # with an entry for each example
        if references is not None:
            rows = enumerate(check_rows(references, "references"))
            self._given["references"] = [
                list(check_references(row, f"references[{k}]")) for k, row in rows
            ]
        if sources is not None:
            self._given["sources"] = check_sources(sources)
        elif metric.settings.support:
            raise ValueError("the metric has the setting support, which needs sources=")
        args = trainer.args
        strategy = getattr(args, "train_sampling_strategy", None)
        if self._given and (strategy == "group_by_length" or getattr(args, "group_by_length", 0)):
            raise ValueError(
                "with group_by_length the Trainer reorders the evaluation set, so references and "
                "sources would meet the wrong predictions; leave them out to score the labels"
            )
        self._once = Once()
        self._loader: Any = None  # of the evaluation that is under way
        self._rows: list[pairing.Row] = []
        self._are_logits = False
        self._labels_digest: str | None = None  # of the set that the references belong to

    @property
    def key_prefix(self) -> str:
        """Internal. That of the metric."""
        return self._metric.key_prefix

    def __call__(self, output: Any, compute_result: bool = True) -> dict[str, float]:
        """The means. With `batch_eval_metrics`, nothing until the Trainer asks for the result."""
        loader = self._trainer.callback_handler.eval_dataloader
        if loader is not self._loader:  # also drops the batches of an interrupted evaluation
            self._loader, self._rows = loader, []
        batches = zip(_batches(output.predictions), _batches(output.label_ids), strict=True)
        for predicted, expected in batches:
            ids = pairing.first_sequences(self._predicted_ids(predicted), expected)
            self._rows += zip(ids.cpu(), expected.cpu(), strict=True)
        if not compute_result:
            return {}
        rows, self._loader, self._rows = self._rows, None, []
        predictions, labels = self._texts(rows, loader)
        count = self._count(labels, loader)
        columns = {"references": labels} | self._given
        columns = {name: column[:count] for name, column in columns.items()}
        metric = self._metric.to(self._trainer.args.device)
        metric.reset()
        # Every rank has all predictions. With ids each counts once, and the ranks share the work.
        metric.update(
            predictions[:count],
            columns["references"],
            ids=range(count),
            sources=columns.get("sources"),
        )
        means = metric.compute()
        if not isinstance(means, dict):  # the metric computes one measure
            means = {key: means for key, _ in metric.items()}
        return {key: float(mean) for key, mean in means.items()}

    def _predicted_ids(self, predicted: Tensor) -> Tensor:
        """Generated ids as they are. Of logits, the likeliest tokens."""
        trainer = self._trainer
        self._are_logits = predicted.ndim == 3 or (  # [examples, positions, vocabulary]
            trainer.preprocess_logits_for_metrics is not None
            and not getattr(trainer.args, "predict_with_generate", False)
        )
        return predicted.argmax(-1) if predicted.ndim == 3 else predicted

    def _texts(self, rows: list[pairing.Row], loader: Any) -> tuple[list[str], list[str]]:
        """Each example's prediction and label."""
        config = getattr(self._trainer.model, "config", None)
        is_causal = not getattr(config, "is_encoder_decoder", False)
        collation = pairing.Collation.of(loader)
        if is_causal and not self._are_logits:
            collation.refuse_leak(rows)
        if collation.is_padding_free:
            rows = list(pairing.split_padding_free(rows, loader.dataset))
        if self._are_logits:
            self._once.warn(
                "logits",
                "the Trainer gave logits, so each token was predicted from the label's earlier "
                "tokens, and BERTScore does not measure generated text. For that, use "
                "torchbertscore.hf.attach(trainer) in place of ComputeMetrics",
            )
            if is_causal:  # each position predicts the next
                rows = [(ids[:-1], labels[1:]) for ids, labels in rows]
            rows = [(ids[labels >= 0], labels) for ids, labels in rows]
        return (
            check_texts([ids for ids, _ in rows], "predictions", self._decode_with),
            check_texts([labels for _, labels in rows], "labels", self._decode_with),
        )

    def _count(self, labels: list[str], loader: Any) -> int:
        """How many predictions are real. The repeats that fill the last batch come after them."""
        args = self._trainer.args
        found, sizes = len(labels), [len(column) for column in self._given.values()]
        try:
            size = len(loader.dataset)
        except (AttributeError, TypeError):  # a stream
            size = sizes[0] if sizes else found
            if not sizes and args.world_size > 1:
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
        # Only the last batch can differ: it is dropped, or filled up for the ranks.
        slack = args.eval_batch_size * args.world_size - 1
        if not -slack * args.dataloader_drop_last <= found - size <= slack * (args.world_size > 1):
            raise ValueError(
                f"the Trainer gave {found} predictions for {size} examples, so they do not line "
                "up; the dataloader must give each example once, in a row of its own"
            )
        count = min(size, found)
        if self._given:
            names = " and ".join(self._given)
            if not pairing.keeps_order(loader):
                raise ValueError(
                    f"the dataloader reorders the evaluation set, so the {names} would meet the "
                    "wrong predictions; leave them out to score the labels"
                )
            self._labels_digest = self._labels_digest or digest(labels[:count])
            if digest(labels[:count]) != self._labels_digest:
                raise ValueError(f"the {names} were first used with other labels. {advice}")
        return count


def _batches(value: Any) -> list[Tensor]:
    """Tensors `[examples, positions, ...]`. `eval_do_concat_batches=False` gives several."""
    batches = value if isinstance(value, list) else [value]
    firsts = (batch[0] if isinstance(batch, tuple) else batch for batch in batches)  # logits lead
    return list(map(torch.as_tensor, firsts))
