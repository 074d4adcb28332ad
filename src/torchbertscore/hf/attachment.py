"""Making each of a Trainer's evaluations generate answers and score them."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from torchbertscore.analysis.reviewer import Reviewer
from torchbertscore.analysis.runs import Stage
from torchbertscore.distributed import Ranks
from torchbertscore.hf.borrowing import is_sharded
from torchbertscore.hf.generation import Generator
from torchbertscore.hf.loggers import log_tables
from torchbertscore.hf.questions import Question, read_questions
from torchbertscore.hf.trainer import ComputeMetrics
from torchbertscore.io.files import PathLike
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import Once, warn
from torchbertscore.scorer import engine_of
from torchbertscore.settings import check_count
from torchbertscore.text.chat import answers_alone

_SHORTEST_LIMIT = 32  # new tokens


def attach(
    trainer: Any,
    metric: BERTScore | None = None,
    *,
    dataset: Any = None,
    max_examples: int | None = None,
    worst: int = 0,
    followed: int = 0,
    save_dir: PathLike | None = None,
    **generation: Any,
) -> BERTScore:
    """Make each evaluation answer the evaluation set's prompts, and log `eval_bertscore_f1`.

    It serves `Trainer`, `Seq2SeqTrainer`, and TRL's `SFTTrainer` and `DPOTrainer`. Call it on
    every rank. It also logs F1's interval and the paired test against the best evaluation so far.
    No logger gets text unless `worst` or `followed` asks for it.
    Leading reasoning blocks are not scored.

    Args:
        trainer: A trainer whose `processing_class` is the model's tokenizer.
        metric: Default: `BERTScore()`. It is moved to the trainer's device.
        dataset: Rows to use in place of the trainer's evaluation set, or a dict of such sets. A
            row has `messages`, or `prompt` with `completion`, `chosen` or `references`, or
            `input_ids` with `labels`.
        max_examples: Use only so many rows of each set, the same ones every time.
        worst: How many of the worst examples W&B and TensorBoard get as a table, with their text.
        followed: How many fixed examples they get, with the answers of each evaluation.
        save_dir: A folder in which to keep each evaluation's `Scores`, for
            `torchbertscore compare`.
        **generation: The keywords of `generate`. `batch_size` defaults to the trainer's for
            evaluation, and `max_new_tokens` to twice the length of the longest reference.

    Returns:
        The metric. After an evaluation, its `scores()` has each answer and its scores.
    """
    if not hasattr(trainer, "callback_handler"):
        raise TypeError(f"trainer is of type {type(trainer).__name__}; expected a Trainer")
    if not isinstance(metric, BERTScore | None):
        raise TypeError(f"metric is {metric!r:.60}; expected a torchbertscore.BERTScore")
    if max_examples is not None:
        max_examples = check_count("max_examples", max_examples, least=1)
    _check_trainer(trainer)
    reviewer = Reviewer(worst, followed, save_dir=save_dir)
    metric = BERTScore() if metric is None else metric
    attachment = Attachment(trainer, metric, reviewer, dataset, max_examples, generation)
    _ranks_of(trainer).gather(attachment.check)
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
        reviewer: Reviewer,
        dataset: Any,
        max_examples: int | None,
        generation: dict[str, Any],
    ) -> None:
        self._trainer, self._metric, self._reviewer = trainer, metric, reviewer
        self._dataset, self._max_examples, self._generation = dataset, max_examples, generation
        self.state_key = f"torchbertscore.{metric.key_prefix}"
        self._read: dict[str, tuple[Any, list[Question]]] = {}  # by name, with their data set
        self._requested: tuple[Any, Any] = None, None  # the latest dataloader, and what it is of
        self._once = Once()

    def check(self) -> None:
        """Fail now for whatever would fail in the first evaluation."""
        trainer, args = self._trainer, self._trainer.args
        own, given = trainer.eval_dataset, self._dataset
        names = list(own) if isinstance(own, Mapping) else [None]
        is_matched = isinstance(given, Mapping) and set(given) <= set(names)
        if isinstance(own, Mapping) and not (given is None or is_matched):
            raise ValueError(
                f"the trainer has the evaluation sets {names}, so dataset must be a dict with "
                "some of those names"
            )
        keys = []
        for name in names:
            for infix, questions in self._own_sets(name).items():
                start = "eval_" if name is None else f"eval_{name}_"
                keys += [start + infix + key for key, _ in self._metric.items()]
                prompt = min((question.prompt for question in questions), key=len)
        _check_keys(trainer, self._metric, keys)
        engine_of(self._metric.to(args.device).scorer).load()
        # Other models can run only once the trainer has placed or sharded them.
        is_placed = trainer.model.device.type == args.device.type and not is_sharded(trainer.model)
        if is_placed and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            with trainer.accelerator.autocast():
                self._generator([]).try_out(prompt)

    def install(self) -> None:
        trainer = self._trainer
        get_loader, loop = trainer.get_eval_dataloader, trainer.evaluation_loop

        # The dataloader's own data set has lost the columns that the model does not take.
        @functools.wraps(get_loader)
        def get_eval_dataloader(eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
            self._requested = get_loader(eval_dataset, *args, **kwargs), eval_dataset
            return self._requested[0]

        @functools.wraps(loop)
        def evaluation_loop(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            (loader, dataset), self._requested = self._requested, (None, None)
            output = loop(dataloader, *args, **kwargs)
            is_evaluation = loader is not None and kwargs.get("description") != "Prediction"
            if is_evaluation and self in trainer.callback_handler.callbacks:
                prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
                for infix, questions in self._sets(dataset).items():
                    output.metrics.update(self._evaluate(questions, f"{prefix}_{infix}"))
            return output

        for other in list(trainer.callback_handler.callbacks):  # as when a notebook's cell reruns
            if isinstance(other, Attachment) and other.state_key == self.state_key:
                trainer.remove_callback(other)
        trainer.add_callback(self)
        trainer.get_eval_dataloader, trainer.evaluation_loop = get_eval_dataloader, evaluation_loop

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

    def _sets(self, dataset: Any) -> dict[str, list[Question]]:
        """What to score when the Trainer evaluates this, by the part that it adds to the keys."""
        own = self._trainer.eval_dataset
        for name, candidate in own.items() if isinstance(own, Mapping) else [(None, own)]:
            if dataset is candidate:
                return self._own_sets(name)
        if dataset is None or isinstance(dataset, str):
            return self._own_sets(dataset)
        try:
            return {"": self._questions(dataset, "the set given to evaluate")}
        except (TypeError, ValueError) as error:  # its loss is still of use
            warn(f"this evaluation has no BERTScore: {error}")
            return {}

    def _own_sets(self, name: str | None) -> dict[str, list[Question]]:
        own, given = self._trainer.eval_dataset, self._dataset
        if name is not None:
            label, sets = ("dataset", given) if name in (given or ()) else ("eval_dataset", own)
            return {"": self._questions(sets[name], f"{label}[{name!r}]")}
        if given is None:
            return {"": self._questions(own, "eval_dataset")}
        if isinstance(given, Mapping) and given:
            return {f"{k}_": self._questions(rows, f"dataset[{k!r}]") for k, rows in given.items()}
        return {"": self._questions(given, "dataset")}

    def _questions(self, dataset: Any, name: str) -> list[Question]:
        if name not in self._read or self._read[name][0] is not dataset:
            generator = self._generator([])
            questions = read_questions(dataset, name, generator.prompter, self._max_examples)
            for question in questions:
                generator.check(question.prompt, f"the prompt of {name}[{question.id}]")
            self._read[name] = dataset, questions
        return self._read[name][1]

    def _generator(self, questions: list[Question]) -> Generator:
        """For the trainer's model as it is now, since training may wrap or replace it."""
        trainer, args = self._trainer, self._trainer.args
        options = {"batch_size": args.per_device_eval_batch_size}
        options["progress"] = None if args.should_log and not args.disable_tqdm else False
        # Seq2SeqTrainer's arguments say how to generate, and it puts their config on the model.
        if getattr(args, "generation_config", None) is not None:
            options["generation_config"] = trainer.model.generation_config
        for name in ("max_length", "num_beams"):
            if (value := getattr(args, f"generation_{name}", None)) is not None:
                options[name] = value
        generator = Generator(trainer.model, trainer.processing_class, **options | self._generation)
        texts = (text for question in questions for text in question.references)
        longest = max((len(generator.prompter.token_ids(text)) for text in texts), default=0)
        generator.default_limit = max(_SHORTEST_LIMIT, 2 * longest)
        return generator

    def _answers(self, questions: list[Question]) -> list[str]:
        """All ranks' answers. Dealing the prompts out by length evens the ranks' work."""
        generator, ranks = self._generator(questions), _ranks_of(self._trainer)
        order = sorted(range(len(questions)), key=lambda row: len(questions[row].prompt))
        mine = order[ranks.rank :: ranks.size]

        def work() -> dict[int, tuple[str, bool]]:
            prompts = [questions[row].prompt for row in mine]
            return dict(zip(mine, generator.answer(prompts), strict=True))

        # A sharded model's failure leaves the others inside its collectives, where ours would hang.
        done = work() if is_sharded(self._trainer.model) else None
        shares = ranks.gather(lambda: work() if done is None else done)
        answers = {row: answer for share in shares for row, answer in share.items()}
        if message := generator.cut_warning(list(answers.values())):
            self._once.warn("cut", message)
        return [answers[row][0] for row in range(len(questions))]

    def _evaluate(self, questions: list[Question], prefix: str) -> dict[str, float]:
        trainer, metric, reviewer = self._trainer, self._metric, self._reviewer
        references = [question.references for question in questions]
        pairs = list(map(answers_alone, self._answers(questions), references))
        metric.reset()
        # Every rank has all answers. With ids each counts once, and the ranks share the scoring.
        metric.update(
            [answer for answer, _ in pairs],
            [list(texts) for _, texts in pairs],
            ids=[question.id for question in questions],
            sources=[question.source for question in questions],
        )
        outside: Stage = "test" if prefix.startswith("test") else "validate"
        with engine_of(metric.scorer).keep_weights():
            review = reviewer.review(
                metric.scores(),
                metric.scorer,
                step=trainer.state.global_step,
                epoch=trainer.state.epoch or 0,
                stage="fit" if trainer.is_in_train else outside,
                prefix=prefix + metric.key_prefix,
            )
            if trainer.is_world_process_zero():
                reviewer.save(review)
                log_tables(trainer, reviewer, review)
        self._store_state()
        return review.values


def _ranks_of(trainer: Any) -> Ranks:
    return Ranks.of(trainer.args.device) if trainer.args.world_size > 1 else Ranks()


def _check_trainer(trainer: Any) -> None:
    if trainer.processing_class is None:
        raise ValueError("the trainer has no tokenizer; make it with processing_class=tokenizer")
    if trainer.eval_dataset is None or trainer.eval_dataset == {}:
        raise ValueError("the trainer has no eval_dataset, so it never evaluates; give it one")
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    split = getattr(layout, "non_data_parallel_size", 1), getattr(trainer.model, "tp_size", 1) or 1
    if max(split) > 1:
        raise ValueError(
            "attach gives each rank its own prompts, which tensor, context and sequence "
            "parallelism do not allow; evaluate the checkpoints with hf.generate instead"
        )


def _check_keys(trainer: Any, metric: BERTScore, keys: list[str]) -> None:
    other, watched = trainer.compute_metrics, trainer.args.metric_for_best_model or ""
    if isinstance(other, ComputeMetrics) and other.key_prefix == metric.key_prefix:
        raise ValueError(
            "the trainer's ComputeMetrics logs the same keys as attach; set "
            "trainer.compute_metrics = None, or give one metric another prefix"
        )
    is_ours = f"eval_{watched.removeprefix('eval_')}".startswith(tuple(keys))
    is_first = not any(isinstance(c, Attachment) for c in trainer.callback_handler.callbacks)
    if "bertscore" in watched.lower() and other is None and is_first and not is_ours:
        raise ValueError(f"metric_for_best_model is {watched!r}; expected one of {keys}")
