"""`attach`, and the hooks by which a Trainer's evaluations reach an `Evaluator`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from torchbertscore.hf import checks
from torchbertscore.hf.batching import logits_watched
from torchbertscore.hf.borrowing import base_model
from torchbertscore.hf.evaluation_sets import EvaluationSets
from torchbertscore.hf.evaluator import Evaluator, Figures, ranks_of
from torchbertscore.hf.extra_metrics import ExtraMetrics
from torchbertscore.hf.options import ONE_TEXT
from torchbertscore.io.files import PathLike
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import warn
from torchbertscore.review.reviewer import Reviewer
from torchbertscore.review.runs import check_save_dir
from torchbertscore.settings import check_count


def attach(
    trainer: Any,
    metric: BERTScore | None = None,
    *,
    lang: str | None = None,
    extra_metrics: Mapping[str, Any] | None = None,
    dataset: Any = None,
    max_examples: int | None = None,
    worst: int = 0,
    followed: int = 0,
    save_dir: PathLike | None = None,
    **generation: Any,
) -> BERTScore:
    """Make each evaluation answer the evaluation set's prompts, and log `eval_bertscore_f1`.

    It serves `Trainer`, `Seq2SeqTrainer`, and TRL's `SFTTrainer` and `DPOTrainer`, with text,
    speech or images as input. Call it on every rank. It also logs F1's interval, the paired test
    against the best evaluation so far, the number of `examples`, and the share of answers that a
    limit has `cut`. Leading reasoning blocks are not scored. No logger gets text unless `worst` or
    `followed` asks for it.

    Args:
        trainer: A trainer whose `processing_class` is the model's tokenizer or processor.
        metric: Default: `BERTScore(lang=lang)`. It is moved to the trainer's device.
        lang: The language of the references, for the default metric.
        extra_metrics: Other metrics for the same answers, by name. Each is a torchmetrics metric,
            an `evaluate` module, or a function of predictions and references. It is logged as
            `eval_NAME`, or if it gives a dict, as `eval_NAME_KEY`. References are plain texts if
            every row has one, and else lists.
        dataset: Rows to use in place of the trainer's evaluation set, or a dict of such sets. A
            row has `messages`, or `prompt` with `completion`, `chosen` or `references`, and may
            have `images`. Or it has `input_ids` or features, with `labels` or `references`.
        max_examples: Use only a sample of so many rows of each set, the same ones every time.
        worst: How many of the worst examples W&B and TensorBoard get as a table, with their text.
        followed: How many fixed examples they get, with the answers of each evaluation.
        save_dir: A folder in which to keep each evaluation's `Scores`, for
            `torchbertscore compare`.
        **generation: The keywords of `generate`. Without `batch_size`, batches fill the memory
            that the trainer's own evaluation needs. A row's default limit is doubled until four
            times its reference fits.

    Returns:
        The metric. After an evaluation, its `scores()` has each answer and its scores.
    """
    if not hasattr(trainer, "callback_handler"):
        raise TypeError(f"trainer is of type {type(trainer).__name__}; expected a Trainer")
    if not isinstance(metric, BERTScore | None):
        raise TypeError(f"metric is {metric!r:.60}; expected a torchbertscore.BERTScore")
    if metric is not None and lang is not None:
        raise ValueError("lang is for the default metric; pass it to your BERTScore instead")
    if max_examples is not None:
        max_examples = check_count("max_examples", max_examples, least=1)
    checks.check_parallelism(trainer)
    sets = EvaluationSets(trainer, dataset, max_examples)
    extra = ExtraMetrics(extra_metrics, trainer.args.device)
    reviewer = Reviewer(worst, followed, save_dir=save_dir)
    check_save_dir(save_dir, ranks_of(trainer))
    metric = BERTScore(lang=lang) if metric is None else metric
    evaluator = Evaluator(trainer, metric, extra, sets, reviewer, generation)
    evaluator.check(is_only_attachment=not _attachments(trainer))
    Attachment(trainer, evaluator).install()
    return metric


class Attachment(TrainerCallback):
    """Adds an evaluator's figures to the output of `evaluation_loop`.

    What a callback adds in `on_evaluate` comes too late for `log_history` and the loggers.
    """

    def __init__(self, trainer: Any, evaluator: Evaluator) -> None:
        self._trainer, self.evaluator = trainer, evaluator
        self.logged_keys: set[str] = set()
        self._requested: tuple[Any, Any] = None, None  # the latest dataloader, and what it is of

    def install(self) -> None:
        trainer = self._trainer
        for other in _attachments(trainer):  # as when a notebook's cell runs again
            if other.evaluator.state_key == self.evaluator.state_key:
                trainer.remove_callback(other)
        trainer.add_callback(self)
        for name, wrapper in (
            ("evaluate", self._evaluate),
            ("get_eval_dataloader", self._get_eval_dataloader),
            ("evaluation_loop", self._evaluation_loop),
            ("hyperparameter_search", self._hyperparameter_search),
        ):
            method = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(method)(functools.partial(wrapper, method)))

    def _evaluate(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Note the keywords that `Seq2SeqTrainer.evaluate` takes for `generate`."""
        from transformers import Seq2SeqTrainer

        outer = self.evaluator.call_options  # with a dict of sets it calls itself, without them
        if isinstance(self._trainer, Seq2SeqTrainer):
            own = {*inspect.signature(method).parameters, *ONE_TEXT}
            own |= set(inspect.signature(Seq2SeqTrainer.evaluate).parameters)
            given = {k: value for k, value in kwargs.items() if k not in own and value is not None}
            self.evaluator.call_options = outer | given
        try:
            return method(*args, **kwargs)
        finally:
            self.evaluator.call_options = outer

    def _get_eval_dataloader(
        self, method: Any, eval_dataset: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Note the data set, since the dataloader's own keeps only the model's columns."""
        self._requested = method(eval_dataset, *args, **kwargs), eval_dataset
        return self._requested[0]

    def _evaluation_loop(self, method: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        (loader, dataset), self._requested = self._requested, (None, None)
        is_evaluation = loader is not None and kwargs.get("description") != "Prediction"
        is_wanted = is_evaluation and self in _attachments(self._trainer)
        sets = self.evaluator.read_requested(dataset) if is_wanted else {}
        if not sets:
            return method(dataloader, *args, **kwargs)
        with logits_watched(base_model(self._trainer.model)) as sizes:
            output = method(dataloader, *args, **kwargs)
        # The loss has held the logits and their log-softmax, and that memory is now free.
        memory = 2 * max(sizes, default=0)
        prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        for infix, questions in sets.items():
            figures = self.evaluator.figures(questions, f"{prefix}_{infix}", memory)
            self.logged_keys.update(figures)
            output.metrics.update(figures)
        return output

    def _hyperparameter_search(
        self,
        method: Any,
        hp_space: Any = None,
        compute_objective: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The default objective is the sum of all figures, once there is any besides the loss."""
        from transformers.trainer_utils import default_compute_objective

        def without_ours(figures: Figures) -> Any:
            ours = {key for other in _attachments(self._trainer) for key in other.logged_keys}
            return default_compute_objective({k: v for k, v in figures.items() if k not in ours})

        return method(hp_space, compute_objective or without_ours, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.eval_strategy == "no":
            warn("eval_strategy is 'no', so training logs no BERTScore; set 'steps' or 'epoch'")
        self.evaluator.start_training(state)


def _attachments(trainer: Any) -> list[Attachment]:
    return [other for other in trainer.callback_handler.callbacks if isinstance(other, Attachment)]
