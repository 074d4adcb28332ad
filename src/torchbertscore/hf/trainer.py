"""A `compute_metrics` that counts each example once, on any number of ranks."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchbertscore.hf.borrowing import random_state_kept
from torchbertscore.hf.columns import labels_of
from torchbertscore.hf.options import TRANSFORMERS_DEFAULT_LENGTH, limits_of
from torchbertscore.hf.prompting import unknown_id
from torchbertscore.hf.rows import Rows, is_stream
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
from torchbertscore.measures import measures_on
from torchbertscore.metric.metric import BERTScore

_USE_ATTACH = "Use torchbertscore.hf.attach(trainer) in place of ComputeMetrics"
_NOT_GENERATED = (
    "ComputeMetrics scores generated text, which takes a Seq2SeqTrainer with "
    "predict_with_generate=True. This trainer predicts each token from the label's earlier "
    f"tokens. {_USE_ATTACH}"
)
_STREAM_ON_RANKS = (
    "the evaluation set has no length, so the repeats that fill its last batch on several ranks "
    f"can't be told from examples; pass references. Or: {_USE_ATTACH}"
)


class ComputeMetrics:
    """A `compute_metrics` for a `Seq2SeqTrainer` with `predict_with_generate=True`.

    Set it on a trainer that exists: `trainer.compute_metrics = ComputeMetrics(trainer, metric)`.
    On several ranks `Seq2SeqTrainer` repeats examples to fill its last batch, and only the trainer
    knows how many are real. The ranks share the scoring. After an evaluation, `metric.scores()`
    has each example's scores. Of several returned sequences the first is scored. Predictions that
    cannot be paired with their examples raise an error. For a decoder-only model, see `attach`.

    Args:
        trainer: The trainer whose predictions are scored.
        metric: The `BERTScore` to score them with. It is moved to the trainer's device.
        references: For each example of the evaluation set, a reference or a list of references.
            Default: the decoded labels. Labels that hold the unknown token are refused.
        sources: Each example's input or prompt. It is shown and saved, and some measures need it.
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
        _check_trainer(trainer)
        self._trainer, self._metric, self.key_prefix = trainer, metric, metric.key_prefix
        self._decode_with = trainer.processing_class if decode_with is None else decode_with
        if decode_with is None and not hasattr(self._decode_with, "decode"):
            raise ValueError(
                "the trainer has no processing_class that can decode ids (it has "
                f"{type(self._decode_with).__name__}); pass decode_with=your_tokenizer"
            )
        check_decoder(self._decode_with)
        self._given: dict[str, list[Any]] = {}  # with an entry for each example
        if references is not None:
            given = enumerate(check_rows(references, "references"))
            self._given["references"] = [
                list(check_references(row, f"references[{k}]")) for k, row in given
            ]
        if sources is not None:
            self._given["sources"] = check_sources(sources)
        for measure in measures_on(metric.settings):
            if measure.needs_sources and sources is None:
                raise ValueError(f"the metric has the setting {measure.setting}; pass sources=")
        args = trainer.args
        strategy = getattr(args, "train_sampling_strategy", None)
        if self._given and (strategy == "group_by_length" or getattr(args, "group_by_length", 0)):
            raise ValueError(
                "with group_by_length the Trainer reorders the evaluation set, so references and "
                "sources would meet the wrong predictions; leave them out to score the labels"
            )
        sets = trainer.eval_dataset
        for dataset in sets.values() if isinstance(sets, Mapping) else [sets]:
            if dataset is not None:
                self._size(dataset)
                if not is_stream(dataset):
                    rows = Rows(dataset, "eval_dataset")
                    self._refuse_unknown(labels_of(rows[k]) for k in rows.positions())
        self._loader: Any = None  # of the evaluation that is under way
        self._rows: list[tuple[Tensor, Tensor]] = []  # generated ids and labels
        self._labels_digest: str | None = None  # of the set that the references belong to

    def __call__(self, output: Any, compute_result: bool = True) -> dict[str, float]:
        """The means. With `batch_eval_metrics`, nothing until the Trainer asks for the result."""
        loader = self._trainer.callback_handler.eval_dataloader
        if loader is not self._loader:  # also drops the batches of an interrupted evaluation
            self._loader, self._rows = loader, []
        batches = zip(_batches(output.predictions), _batches(output.label_ids), strict=True)
        for predicted, expected in batches:
            ids = _first_sequences(predicted, expected)
            self._rows += zip(ids.cpu(), expected.cpu(), strict=True)
        if not compute_result:
            return {}
        rows, self._loader, self._rows = self._rows, None, []
        predictions = check_texts([ids for ids, _ in rows], "predictions", self._decode_with)
        self._refuse_unknown(ids.tolist() for _, ids in rows)
        labels = check_texts([ids for _, ids in rows], "labels", self._decode_with)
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

    def _refuse_unknown(self, labels: Iterable[list[int]]) -> None:
        unknown = unknown_id(getattr(self._decode_with, "tokenizer", self._decode_with))
        if unknown is None or "references" in self._given:
            return
        for row, ids in enumerate(labels):
            if unknown in ids:
                raise ValueError(
                    f"the labels of row {row} hold the unknown token, so decoding them loses a "
                    "part of the reference; pass the raw texts as references="
                )

    def _size(self, dataset: Any) -> int | None:
        """How many examples the data set has. Of a stream on one rank, that need not be known."""
        with suppress(TypeError):  # a stream has no length
            return len(dataset)
        for column in self._given.values():
            return len(column)
        if self._trainer.args.world_size > 1:
            raise ValueError(_STREAM_ON_RANKS)
        return None

    def _count(self, labels: list[str], loader: Any) -> int:
        """How many predictions are real. The repeats that fill the last batch come after them."""
        args = self._trainer.args
        found = len(labels)
        size = self._size(loader.dataset) or found
        advice = "They belong to one data set: for another, set a new ComputeMetrics"
        for name, column in self._given.items():
            if len(column) != size:
                raise ValueError(
                    f"{name} has {len(column)} entries, and the data set has {size}. {advice}"
                )
        # Only the last batch can differ: it is dropped, or filled up for the ranks.
        slack = args.eval_batch_size * args.world_size - 1
        fewest = size - slack if args.dataloader_drop_last else size
        most = size + slack if args.world_size > 1 else size
        if not fewest <= found <= most:
            raise ValueError(
                f"the Trainer gave {found} predictions for {size} examples, so they do not line "
                "up; the dataloader must give each example once, in a row of its own"
            )
        count = min(size, found)
        if self._given:
            names = " and ".join(self._given)
            if not _keeps_order(loader):
                raise ValueError(
                    f"the dataloader reorders the evaluation set, so the {names} would meet the "
                    "wrong predictions; leave them out to score the labels"
                )
            self._labels_digest = self._labels_digest or digest(labels[:count])
            if digest(labels[:count]) != self._labels_digest:
                raise ValueError(f"the {names} were first used with other labels. {advice}")
        return count


def _check_trainer(trainer: Any) -> None:
    """Refuse a trainer whose predictions are not the model's whole answers alone."""
    from transformers import Trainer  # slow to import, and `generate` does not need it

    step = type(trainer).prediction_step
    if step is Trainer.prediction_step or not getattr(trainer.args, "predict_with_generate", False):
        raise ValueError(_NOT_GENERATED)
    if not trainer.model.config.is_encoder_decoder:
        raise ValueError(
            "for a decoder-only model, each of Seq2SeqTrainer's predictions holds its input too. "
            f"{_USE_ATTACH}"
        )
    if not (trainer.args.generation_max_length or any(limits_of(trainer.model.generation_config))):
        raise ValueError(
            "the trainer would cut each answer at transformers' default of "
            f"{TRANSFORMERS_DEFAULT_LENGTH} tokens; set generation_max_length in its arguments"
        )


def _batches(value: Any) -> list[Tensor]:
    """Tensors `[examples, positions]`. `eval_do_concat_batches=False` gives several."""
    batches = value if isinstance(value, list) else [value]
    if any(isinstance(batch, tuple) or batch.ndim != 2 for batch in batches):
        raise ValueError(_NOT_GENERATED)
    return list(map(torch.as_tensor, batches))


def _first_sequences(predicted: Tensor, labels: Tensor) -> Tensor:
    """One row for each label. With `num_return_sequences`, an example's best beam comes first."""
    each, rest = divmod(len(predicted), len(labels))
    if rest or not each:
        raise ValueError(
            f"the Trainer gave {len(predicted)} predictions for {len(labels)} rows of labels, so "
            "they do not line up with the examples"
        )
    return predicted[::each]


def _keeps_order(loader: Any) -> bool:
    """Whether the examples come in the data set's order, as far as the dataloader tells."""
    if not getattr(loader, "in_order", True) and loader.num_workers > 1:
        return False
    batches = getattr(loader, "batch_sampler", None)
    batches = getattr(batches, "batch_sampler", batches)  # inside Accelerate's share of a rank
    sampler: Iterable[int] = getattr(batches, "sampler", ())
    if not hasattr(sampler, "__len__"):  # a stream
        return True
    with random_state_kept():
        return all(position == index for position, index in enumerate(sampler))
