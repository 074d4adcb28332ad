"""One evaluation under a Trainer: reading its rows, answering them, scoring and logging."""

import functools
import json
import sys
from typing import Any

import torch

from torchbertscore.distributed import Ranks
from torchbertscore.hf import checks
from torchbertscore.hf.batching import work_of
from torchbertscore.hf.borrowing import is_sharded
from torchbertscore.hf.evaluation_sets import EvaluationSet, EvaluationSets
from torchbertscore.hf.extra_metrics import ExtraMetrics
from torchbertscore.hf.generation import SHARDED_MEDIA, Answer, Generator
from torchbertscore.hf.options import merge_options
from torchbertscore.hf.prompting import is_tokenizer
from torchbertscore.hf.questions import Question
from torchbertscore.hf.trainer import ComputeMetrics
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import Once, warn
from torchbertscore.review import dashboards
from torchbertscore.review.reviewer import Reviewer
from torchbertscore.review.runs import Moment, Stage
from torchbertscore.review.summary import TEXT_FIGURES, Review
from torchbertscore.text.chat import answers_alone

Figures = dict[str, float]

_WANDB_STEP = "train/global_step"


class Evaluator:
    """Every rank makes one, and calls its methods together with the others."""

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
        self.call_options: dict[str, Any] = {}  # of the `Seq2SeqTrainer.evaluate` that is running
        self._once = Once()

    def check(self, is_only_attachment: bool) -> None:
        """Fail now, on every rank, for whatever would fail in the first evaluation."""
        trainer, metric, ranks = self._trainer, self._metric, ranks_of(self._trainer)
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
        own = [key for key, _ in metric.items()]
        own += [metric.key_prefix + name for name in ("cut", "examples", *TEXT_FIGURES)]
        if taken := {key for keys in self._extra.keys.values() for key in keys} & set(own):
            raise ValueError(f"extra_metrics would log {min(taken)!r} too; choose another name")
        is_alone = other is None and is_only_attachment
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

    def start_training(self, state: Any) -> None:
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

    def read_requested(self, dataset: Any) -> dict[str, list[Question]]:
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
        ranks = ranks_of(self._trainer)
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
        options = merge_options(own, self._generation, self.call_options)
        return Generator(trainer.model, _processor_of(trainer), **options)

    def _answers(self, questions: list[Question], memory: int) -> list[Answer]:
        """All ranks' answers. Dealing the prompts out in order of their work evens it."""
        trainer, generator, ranks = self._trainer, self._generator(), ranks_of(self._trainer)
        order = sorted(questions, key=lambda question: work_of(question.prompt))
        mine = {question.id: question.prompt for question in order[ranks.rank :: ranks.size]}
        is_size_given = "batch_size" in self._generation | self.call_options

        def work() -> dict[int, Answer]:
            # Accelerate's autocast wraps only the outer `forward`, which PEFT's `generate` skips.
            with trainer.accelerator.autocast():
                return generator.answer(mine, None if is_size_given else memory)

        # A sharded model's failure leaves the others inside its collectives, where ours would hang.
        done = work() if is_sharded(trainer.model) else None
        shares = ranks.gather(lambda: work() if done is None else done)
        answers = {row: answer for share in shares for row, answer in share.items()}
        if message := generator.cut_warning(list(answers.values())):
            self._once.warn("cut", message)
        return [answers[question.id] for question in questions]

    def figures(self, questions: list[Question], prefix: str, memory: int) -> Figures:
        """What to log, by key. Generating may fill `memory` bytes."""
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
        extra = ranks_of(trainer).gather(lambda: self._extra.compute(predictions, references))[0]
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
                self._log_tables(review)
        self._store_state()
        return review.values

    def _log_tables(self, review: Review) -> None:
        """To the Trainer's own W&B run and TensorBoard writer, just before it logs the scalars."""
        from transformers.integrations import TensorBoardCallback, WandbCallback, rewrite_logs

        def rename(key: str) -> str:
            return str(*rewrite_logs({key: None}))

        trainer, reviewer = self._trainer, self._reviewer
        args, state, tables = trainer.args, trainer.state, reviewer.tables(review)
        # Outside training, both callbacks start their logger only when they first log.
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, WandbCallback):
                with reviewer.tolerating("log to W&B"):
                    if sys.modules["wandb"].run is None:
                        callback.setup(args, state, trainer.model)
                    run = sys.modules["wandb"].run
                    dashboards.to_wandb(run, review, tables, _WANDB_STEP, state.global_step, rename)
            elif isinstance(callback, TensorBoardCallback):
                with reviewer.tolerating("log to TensorBoard"):
                    callback.on_log(args, state, trainer.control, logs={})
                    writer = callback.tb_writer
                    dashboards.to_tensorboard(writer, review, tables, state.global_step, rename)


def ranks_of(trainer: Any) -> Ranks:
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
