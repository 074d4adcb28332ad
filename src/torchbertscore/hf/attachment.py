"""Making each of a Trainer's evaluations generate answers and score them."""

import functools
import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from torchbertscore.distributed import Ranks
from torchbertscore.hf import checks
from torchbertscore.hf.batching import logits_watched, work_of
from torchbertscore.hf.borrowing import base_model, is_sharded
from torchbertscore.hf.evaluation_sets import EvaluationSet, EvaluationSets
from torchbertscore.hf.extra_metrics import ExtraMetrics
from torchbertscore.hf.generation import SHARDED_MEDIA, Answer, Generator
from torchbertscore.hf.loggers import log_tables
from torchbertscore.hf.options import ONE_TEXT, merge_options
from torchbertscore.hf.prompting import is_tokenizer
from torchbertscore.hf.questions import Question
from torchbertscore.hf.trainer import ComputeMetrics
from torchbertscore.io.files import PathLike
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import Once, warn
from torchbertscore.review.reviewer import Reviewer
from torchbertscore.review.runs import Moment, Stage, check_save_dir
from torchbertscore.settings import check_count
from torchbertscore.text.chat import answers_alone

Figures = dict[str, float]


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
    check_save_dir(save_dir, _ranks_of(trainer))
    metric = BERTScore(lang=lang) if metric is None else metric
    attachment = Attachment(trainer, metric, extra, sets, reviewer, generation)
    attachment.check()
    attachment.install()
    return metric


class Attachment(TrainerCallback):
    """Adds its figures to the output of `evaluation_loop`.

    What a callback adds in `on_evaluate` comes too late for `log_history` and the loggers.
    """

    def __init__(
        self,
        trainer: Any,
        metric: BERTScore,
        extra: ExtraMetrics,
        sets: EvaluationSets,
        reviewer: Reviewer,
        generation: dict[str, Any],
    ) -> None:
        self._trainer, self._metric, self._extra = trainer, metric, extra
        self._sets, self._reviewer, self._generation = sets, reviewer, generation
        self.state_key = f"torchbertscore.{metric.key_prefix}"
        self.logged_keys: set[str] = set()
        self._requested: tuple[Any, Any] = None, None  # the latest dataloader, and what it is of
        self._call_options: dict[str, Any] = {}  # of the `Seq2SeqTrainer.evaluate` that is running
        self._once = Once()

    def check(self) -> None:
        """Fail now, on every rank, for whatever would fail in the first evaluation."""
        trainer, metric, ranks = self._trainer, self._metric, _ranks_of(self._trainer)
        other = trainer.compute_metrics
        if isinstance(other, ComputeMetrics) and other.key_prefix == metric.key_prefix:
            raise ValueError(
                "the trainer's ComputeMetrics logs the same keys as attach; set "
                "trainer.compute_metrics = None, or give one metric another prefix"
            )
        starts = []
        for name in self._sets.names:
            for chosen in self._sets.own(name):
                questions = self._read(chosen)
                ranks.gather(functools.partial(self._try_out, questions, chosen.name))
                starts.append(("eval_" if name is None else f"eval_{name}_") + chosen.infix)
        own = [*(key for key, _ in metric.items()), metric.key_prefix + "cut"]
        if taken := {key for keys in self._extra.keys.values() for key in keys} & set(own):
            raise ValueError(f"extra_metrics would log {min(taken)!r} too; choose another name")
        is_alone = other is None and not _attachments(trainer)
        checks.check_watched_key(trainer.args, starts, own, self._extra, is_alone)

    def _try_out(self, questions: list[Question], name: str) -> None:
        trainer, args = self._trainer, self._trainer.args
        stage = getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0)
        shards = trainer.is_fsdp_enabled or stage == 3 or is_sharded(trainer.model)
        if shards and args.world_size > 1 and any(question.prompt.load for question in questions):
            raise ValueError(SHARDED_MEDIA)
        self._metric.to(args.device).engine.load()
        checks.check_scorable(self._metric, questions, name)
        self._extra.try_out([question.references for question in questions])
        # Other models can run only once the trainer has placed or sharded them.
        is_placed = trainer.model.device.type == args.device.type
        if is_placed and not (shards or trainer.is_deepspeed_enabled):
            prompts = sorted((question.prompt for question in questions), key=lambda p: len(p.ids))
            with trainer.accelerator.autocast():
                self._generator().try_out(next((p for p in prompts if p.load), prompts[0]))

    def install(self) -> None:
        trainer = self._trainer
        for other in _attachments(trainer):  # as when a notebook's cell runs again
            if other.state_key == self.state_key:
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

        outer = self._call_options  # with a dict of sets it calls itself, and without them
        if isinstance(self._trainer, Seq2SeqTrainer):
            own = {*inspect.signature(method).parameters, *ONE_TEXT}
            own |= set(inspect.signature(Seq2SeqTrainer.evaluate).parameters)
            given = {k: value for k, value in kwargs.items() if k not in own and value is not None}
            self._call_options = outer | given
        try:
            return method(*args, **kwargs)
        finally:
            self._call_options = outer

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
        sets = self._read_requested(dataset) if is_wanted else {}
        if not sets:
            return method(dataloader, *args, **kwargs)
        with logits_watched(base_model(self._trainer.model)) as sizes:
            output = method(dataloader, *args, **kwargs)
        # The loss has held the logits and their log-softmax, and that memory is now free.
        is_size_given = "batch_size" in self._generation | self._call_options
        memory = None if is_size_given else 2 * max(sizes, default=0)
        prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        for infix, questions in sets.items():
            figures = self._figures(questions, f"{prefix}_{infix}", memory)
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
        self._reviewer.best = {}
        if saved := state.stateful_callbacks.get(self.state_key):
            self._reviewer.load_state_dict(saved)
        if self._trainer.is_world_process_zero():
            self._reviewer.start_training(state.global_step)
        self._store_state()

    def _store_state(self) -> None:
        """Put the reviewer's state where each checkpoint's `trainer_state.json` takes it from.

        The Trainer would restore an `ExportableState` only on request, and as a new callback.
        """
        plain = json.dumps(self._reviewer.state_dict(), default=torch.Tensor.tolist)
        self._trainer.state.stateful_callbacks[self.state_key] = json.loads(plain)

    def _read_requested(self, dataset: Any) -> dict[str, list[Question]]:
        """What to score when the Trainer evaluates this, by the part that it adds to the keys."""
        if (known := self._sets.requested(dataset)) is not None:
            return {chosen.infix: self._read(chosen) for chosen in known}
        self._generator()  # a bad keyword is an error, whatever the rows are
        try:
            questions = self._read(chosen := EvaluationSet(dataset, "the set given to evaluate"))
            checks.check_scorable(self._metric, questions, chosen.name)
        except (TypeError, ValueError) as error:  # its loss is still of use
            warn(f"this evaluation has no BERTScore: {error}")
            return {}
        return {"": questions}

    def _read(self, chosen: EvaluationSet) -> list[Question]:
        ranks = _ranks_of(self._trainer)
        questions: list[Question] = []
        ranks.gather(lambda: questions.extend(self._sets.read(chosen, self._generator())))
        checks.check_same_rows(ranks, questions, chosen.name)
        return questions

    def _generator(self) -> Generator:
        """For the trainer's model as it is now, since training may wrap or replace it."""
        trainer, args = self._trainer, self._trainer.args
        own: dict[str, Any] = {}
        # Seq2SeqTrainer puts the config of its arguments on the model, where the rest of it holds.
        if getattr(args, "generation_config", None) is not None:
            config = trainer.model.generation_config
            own = {"do_sample": config.do_sample, "num_beams": config.num_beams}
        for name in ("max_length", "num_beams"):
            own[name] = getattr(args, f"generation_{name}", None) or own.get(name)
        own["batch_size"] = args.per_device_eval_batch_size
        own["progress"] = None if args.should_log and not args.disable_tqdm else False
        options = merge_options(own, self._generation, self._call_options)
        return Generator(trainer.model, _processor_of(trainer), **options)

    def _answers(self, questions: list[Question], memory: int | None) -> list[Answer]:
        """All ranks' answers. Dealing the prompts out in order of their work evens it."""
        trainer, generator, ranks = self._trainer, self._generator(), _ranks_of(self._trainer)
        order = sorted(questions, key=lambda question: work_of(question.prompt))
        mine = {question.id: question.prompt for question in order[ranks.rank :: ranks.size]}

        def work() -> dict[int, Answer]:
            # Accelerate's autocast wraps only the outer `forward`, which PEFT's `generate` skips.
            with trainer.accelerator.autocast():
                return generator.answer(mine, memory)

        # A sharded model's failure leaves the others inside its collectives, where ours would hang.
        done = work() if is_sharded(trainer.model) else None
        shares = ranks.gather(lambda: work() if done is None else done)
        answers = {row: answer for share in shares for row, answer in share.items()}
        if message := generator.cut_warning(list(answers.values())):
            self._once.warn("cut", message)
        return [answers[question.id] for question in questions]

    def _figures(self, questions: list[Question], prefix: str, memory: int | None) -> Figures:
        trainer, metric = self._trainer, self._metric
        answers = self._answers(questions, memory)
        pairs = [
            answers_alone(answer.opening + answer.text, question.references)
            for answer, question in zip(answers, questions, strict=True)
        ]
        predictions, references = [text for text, _ in pairs], [list(texts) for _, texts in pairs]
        metric.reset()
        # Every rank has all answers. With ids each counts once, and the ranks share the scoring.
        metric.update(
            predictions,
            references,
            ids=[question.id for question in questions],
            sources=[question.source for question in questions],
        )
        figures = self._review(prefix + metric.key_prefix, answers)
        # Every rank runs them, in case one uses a collective, and all log the main rank's values.
        extra = _ranks_of(trainer).gather(lambda: self._extra.compute(predictions, references))[0]
        return figures | {prefix + key: value for key, value in extra.items()}

    def _review(self, prefix: str, answers: list[Answer]) -> Figures:
        trainer, metric, reviewer = self._trainer, self._metric, self._reviewer
        outside: Stage = "test" if prefix.startswith("test") else "validate"
        stage = "fit" if trainer.is_in_train else outside
        when = Moment(stage, trainer.state.global_step, trainer.state.epoch or 0)
        cut = sum(answer.is_cut for answer in answers) / len(answers)
        more = {"cut": cut, "examples": float(len(answers))}
        with metric.engine.keep_weights():
            review = reviewer.review(metric.scores(), metric.scorer, when, prefix=prefix, more=more)
            if trainer.is_world_process_zero():
                reviewer.save(review)
                log_tables(trainer, reviewer, review)
        self._store_state()
        return review.values


def _attachments(trainer: Any) -> list[Attachment]:
    return [other for other in trainer.callback_handler.callbacks if isinstance(other, Attachment)]


def _ranks_of(trainer: Any) -> Ranks:
    return Ranks.of(trainer.args.device) if trainer.args.world_size > 1 else Ranks()


def _processor_of(trainer: Any) -> Any:
    """Recipes for speech give the trainer a feature extractor, and the collator a processor."""
    collator = trainer.data_collator
    others = (getattr(collator, name, None) for name in ("processor", "tokenizer"))
    for candidate in (trainer.processing_class, *others):
        if is_tokenizer(getattr(candidate, "tokenizer", candidate)):
            return candidate
    raise ValueError(
        "the trainer has no tokenizer; make it with processing_class=tokenizer, or with the "
        "model's processor"
    )
