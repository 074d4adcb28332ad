"""BERTScore as a reward function for reinforcement learning."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchbertscore.catalog import models
from torchbertscore.catalog.baselines import rescale
from torchbertscore.definition import Definition
from torchbertscore.distributed import Ranks
from torchbertscore.inputs import Examples, Texts, check_references, check_rows, check_text
from torchbertscore.io.files import MAX_CHARACTERS, PathLike
from torchbertscore.io.formats import pickled, public, unpickled
from torchbertscore.notices import Once
from torchbertscore.results.scores import values_of
from torchbertscore.scorer import Device, Scorer, uncompiled
from torchbertscore.settings import (
    EncoderDtype,
    Idf,
    LongText,
    Measure,
    Model,
    Settings,
    check_measure,
    settings_among,
    takes_settings,
)
from torchbertscore.text.chat import answer_text, answers_alone, is_chat, last_answer, reasoning_of

Sample = tuple[str, tuple[str, ...]]  # a completion and its references

_LONGEST_PAUSE = 0.05  # seconds


@dataclass(eq=False)
class _Call:
    samples: list[Sample]
    values: list[float] | None = None


class _Batcher:
    """Joins the calls of several threads. One of them scores all that wait, and the rest sleep."""

    def __init__(self) -> None:
        self.waiting: list[_Call] = []
        self._changed = threading.Condition()
        self._is_busy = False
        # Threads that were just answered tend to call again, so a batch waits briefly for them.
        self._callers, self._pause = 1, 0.0

    def run(
        self, samples: list[Sample], score: Callable[[list[Sample]], list[float]]
    ) -> list[float]:
        call = _Call(samples)
        with self._changed:
            self.waiting.append(call)
            self._changed.notify_all()
            self._changed.wait_for(lambda: call.values is not None or not self._is_busy)
            if call.values is not None:
                return call.values
            self._is_busy = True
        start = time.perf_counter()
        try:
            with self._changed:
                self._changed.wait_for(lambda: len(self.waiting) >= self._callers, self._pause)
                calls = self.waiting.copy()
            values = iter(score([sample for other in calls for sample in other.samples]))
            for other in calls:
                other.values = [next(values) for _ in other.samples]
        finally:  # after an error, the others still wait, and one of them tries again
            with self._changed:
                self._callers = len(self.waiting)
                self._pause = min(_LONGEST_PAUSE, (time.perf_counter() - start) / 10)
                self.waiting = [c for c in self.waiting if c.values is None and c is not call]
                self._is_busy = False
                self._changed.notify_all()
        assert call.values is not None
        return call.values


@public
class BERTScoreReward:
    """A reward function for TRL's `GRPOTrainer` and the like: each completion's BERTScore.

    A reward depends on its own sample alone, and no other rank takes part. Calls from several
    threads that wait at the same time are scored together. `Settings` describes the other
    arguments.

    >>> reward = BERTScoreReward("distilbert-base-uncased")
    >>> rewards = reward(["general kenobi", "hello"], reference=["the sun is shining", None])
    >>> round(rewards[0], 4), rewards[1]
    (0.5732, None)

    Args:
        column: The data set column that holds each row's reference, or its list of references.
        measure: Which score is the reward.
        score_reasoning: Also score a leading reasoning block, such as `<think>...</think>`.
        name: The name that a trainer logs it under. Two rewards of one name share a curve.
            Default: `bertscore_` and the measure, then any other column than `reference`.
    """

    @takes_settings
    def __init__(
        self,
        model: Model = None,
        *,
        column: str = "reference",
        measure: Measure = "f1",
        score_reasoning: bool = False,
        name: str | None = None,
        lang: str | None = None,
        num_layers: int | None = None,
        known_as: str | None = None,
        revision: str | None = None,
        idf: Idf = False,
        rescale_with_baseline: bool = False,
        baseline_path: PathLike | None = None,
        long_text: LongText = "truncate",
        max_length: int | None = None,
        device: Device | None = None,
        encoder_dtype: EncoderDtype = "auto",
        batch_tokens: int | None = None,
        cache_bytes: int | None = 2**30,
        offload: bool | None = False,
        progress: bool | None = False,
        trust_remote_code: bool = False,
        prefix_space: bool | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        entailment: bool | PathLike = False,
        support: bool | PathLike = False,
    ) -> None:
        settings = settings_among(locals())
        if settings.idf is True:
            raise ValueError(
                "idf=True would make a reward depend on the other samples of its batch. Make a "
                "table once with `torchbertscore calibrate idf`, and pass it or its path as idf"
            )
        if settings.long_text == "error":
            raise ValueError(
                "long_text='error' would let one long completion end the run; use 'truncate' or "
                "'window'"
            )
        if not isinstance(column, str):
            raise TypeError(f"column is {column!r:.60}; expected the name of a data set column")
        if not isinstance(score_reasoning, bool):
            raise TypeError(f"score_reasoning is {score_reasoning!r}; expected True or False")
        if not (name is None or (isinstance(name, str) and name)):
            raise TypeError(f"name is {name!r:.60}; expected the name to log the reward under")
        measure = check_measure(measure, settings)
        self._set_up(Scorer(settings), column, measure, score_reasoning, name)

    def _set_up(
        self,
        scorer: Scorer,
        column: str,
        measure: Measure,
        score_reasoning: bool,
        name: str | None = None,
    ) -> None:
        self._scorer, self._name = scorer, name
        self._column, self._measure, self._score_reasoning = column, measure, score_reasoning
        suffix = "" if column == "reference" else f"_{column}"
        self.__name__ = name or f"bertscore_{measure}{suffix}"  # where trainers look for it
        self._batcher, self._once = _Batcher(), Once()

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._scorer.settings

    @property
    def floor(self) -> float:
        """The lowest reward, which an empty completion gets.

        It lies as far below the score of unrelated sentences as a perfect score lies above: -1 when
        rescaled. It is never below a raw score of 0, and is 0 for a model with no baseline
        and for `checked_f1`.
        """
        definition = self._scorer.score_definition
        if self._measure == "checked_f1":
            return 0.0
        if (baseline := definition.baseline) is not None:
            return max(-1.0, float(rescale(0 * baseline, baseline).max()))
        known, layer = models.baselines(definition.name), self.settings.num_layers or 0
        tables = [known[self.settings.lang]] if self.settings.lang in known else known.values()
        unrelated = min((min(rows[layer]) for rows in tables if layer < len(rows)), default=0.0)
        return max(0.0, 2 * unrelated - 1)

    @uncompiled
    def __call__(self, /, completions: Texts, **columns: Any) -> list[float | None]:
        """A reward for each completion, or `None` where its row has no reference.

        Args:
            completions: Strings or chats.
            **columns: The data set's columns, with an entry for each completion. Only the one
                that `column` names is read.
        """
        if self._column not in columns:
            raise ValueError(
                f"the references should be in the column {self._column!r}, but the reward was "
                f"given {list(columns) or 'no column'}; name the right one with column="
            )
        given = check_rows(completions, "completions")
        rows = check_rows(columns[self._column], self._column)
        if len(rows) != len(given):
            raise ValueError(f"{self._column} has {len(rows)} rows for {len(given)} completions")
        samples = {}
        for k, (completion, row) in enumerate(zip(given, rows, strict=True)):
            if row is not None and not (isinstance(row, list) and not row):
                references = check_references(row, f"{self._column}[{k}]")
                text = self._completion_text(completion, f"completions[{k}]")
                samples[k] = text, references
        values = self._batcher.run(list(samples.values()), self._score) if samples else []
        rewards = dict(zip(samples, values, strict=True))
        return [rewards.get(k) for k in range(len(given))]

    def _completion_text(self, completion: Any, where: str) -> str:
        """Whatever a policy can produce has a text, if only an empty one."""
        if is_chat(completion):
            position = last_answer(completion, where)
            if position is None:
                self._once.warn(
                    "roles",
                    f"{where} is a chat with no assistant message, so it gets the lowest reward; "
                    f"its roles are {[message['role'] for message in completion]}",
                )
                return ""
            reasoning = reasoning_of(completion[position])
            completion = answer_text(completion, where)
            if reasoning and self._score_reasoning:
                completion = f"{reasoning}\n{completion}"
        if isinstance(completion, str):
            return completion
        is_missing = completion is None or (isinstance(completion, list) and not completion)
        return "" if is_missing else check_text(completion, where, expected="a string or a chat")

    def _score(self, samples: list[Sample]) -> list[float]:
        scorer = self._scorer
        tokenizer = scorer.active_pipeline.embedder.tokenizer

        def scored_part(text: str) -> str:
            text = text[:MAX_CHARACTERS]
            while tokenizer.refusal(text):  # too long even for windows
                text = text[: len(text) * 7 // 8]
            return text

        if not self._score_reasoning:
            samples = [answers_alone(*sample) for sample in samples]
        examples = Examples(
            [scored_part(completion) for completion, _ in samples],
            [tuple(map(scored_part, references)) for _, references in samples],
        )
        values = values_of(scorer.score_examples(examples, Ranks()), self._measure)
        return list(map(float, values.clip(min=self.floor)))

    def _options(self) -> dict[str, Any]:
        return {
            "column": self._column,
            "measure": self._measure,
            "score_reasoning": self._score_reasoning,
        } | ({"name": self._name} if self._name else {})

    def __getstate__(self) -> dict[str, Any]:
        return pickled(self._options() | {"definition": self._scorer.score_definition.to_plain()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = unpickled(state) or {}
        self._set_up(Scorer.from_parts(Definition.from_plain(values.pop("definition"))), **values)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BERTScoreReward":
        return self  # it has nothing to keep apart, and a copy by pickle would lose the token

    def __repr__(self) -> str:
        defaults = {"column": "reference", "measure": "f1", "score_reasoning": False}
        changed = (f"{k}={v!r}" for k, v in self._options().items() if v != defaults.get(k))
        arguments = [*self._scorer.repr_arguments(Settings(progress=False)), *changed]
        return f"{type(self).__name__}({', '.join(arguments)})"
