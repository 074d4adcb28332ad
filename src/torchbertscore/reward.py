"""BERTScore as a reward function for reinforcement learning."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from torchbertscore.catalog.baselines import rescale
from torchbertscore.distributed import Ranks
from torchbertscore.inputs import (
    Examples,
    Texts,
    check_references,
    check_rows,
    check_sources,
    check_text,
)
from torchbertscore.io.files import MAX_CHARACTERS
from torchbertscore.io.formats import Pickled
from torchbertscore.measures import EXTRA_MEASURES
from torchbertscore.results.scores import values_of
from torchbertscore.results.signs import SIGNS
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.keywords import (
    Model,
    SettingKeywords,
    repr_of,
    settings_among,
    takes_settings,
    uncompiled,
)
from torchbertscore.settings import Measure, Settings, check_measure
from torchbertscore.text.chat import answer_text, answers_alone, is_chat, last_answer, reasoning_of

Sample = tuple[str, tuple[str, ...], str | None]  # a completion, its references and its source

_PAUSE = 0.01  # seconds


@dataclass
class _Call:
    samples: list[Sample]
    rewards: list[float] | None = None


class _Options(NamedTuple):
    column: str = "reference"
    measure: Measure = "f1"
    score_reasoning: bool = False
    name: str | None = None
    source_column: str = "prompts"
    floor_failures: bool = False


class BERTScoreReward(Pickled):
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
        source_column: The column that holds each row's source, for `support` and to find copies.
            TRL passes the prompts as `prompts`.
        floor_failures: Give the lowest reward to a completion that loops, copies its source, or
            is in another language than its references.
    """

    @takes_settings(progress=False, offload=False)
    def __init__(
        self,
        model: Model = None,
        *,
        column: str = "reference",
        measure: Measure = "f1",
        score_reasoning: bool = False,
        name: str | None = None,
        source_column: str = "prompts",
        floor_failures: bool = False,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        checked = settings_among(model, settings)
        if checked.idf is True:
            raise ValueError(
                "idf=True would make a reward depend on the other samples of its batch. Make a "
                "table once with `torchbertscore calibrate idf`, and pass it or its path as idf"
            )
        if checked.long_text == "error":
            raise ValueError(
                "long_text='error' would let one long completion end the run; use 'truncate' or "
                "'window'"
            )
        for key, value in {"column": column, "source_column": source_column}.items():
            if not isinstance(value, str):
                raise TypeError(f"{key} is {value!r:.60}; expected the name of a data set column")
        switches = {"score_reasoning": score_reasoning, "floor_failures": floor_failures}
        for key, switch in switches.items():
            if not isinstance(switch, bool):
                raise TypeError(f"{key} is {switch!r}; expected True or False")
        if not (name is None or (isinstance(name, str) and name)):
            raise TypeError(f"name is {name!r:.60}; expected the name to log the reward under")
        measure = check_measure(measure, checked)
        options = _Options(column, measure, score_reasoning, name, source_column, floor_failures)
        self._set_up(Engine(checked), options)

    def _set_up(self, engine: Engine, options: _Options) -> None:
        self._engine, self._options = engine, options
        suffix = "" if options.column == "reference" else f"_{options.column}"
        self.__name__ = options.name or f"bertscore_{options.measure}{suffix}"  # trainers read it
        self._waiting: deque[_Call] = deque()
        self._lock = threading.Lock()
        self._last_calls = 0  # how many were scored together last time

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self._engine.settings

    @property
    def floor(self) -> float:
        """The lowest reward, which an empty completion gets.

        It lies as far below the score of unrelated sentences as a perfect score lies above: -1 when
        rescaled. It is never below a raw score of 0, and is 0 for a model with no baseline.
        It is 0 for any measure but precision, recall and F1.
        """
        if self._options.measure in EXTRA_MEASURES:
            return 0.0
        if (baseline := self._engine.baseline) is not None:
            return max(-1.0, float(rescale(0 * baseline, baseline).max()))
        known = self._engine.catalog_baselines()
        rows = [known[self.settings.lang]] if self.settings.lang in known else known.values()
        return max(0.0, 2 * min(map(min, rows), default=0.0) - 1)

    @uncompiled
    def __call__(self, /, completions: Texts, **columns: Any) -> list[float | None]:
        """A reward for each completion, or `None` where its row has no reference.

        The measure `support` needs no reference, and gives `None` where a row has no source.

        Args:
            completions: Strings or chats.
            **columns: The data set's columns, with an entry for each completion. Only those
                that `column` and `source_column` name are read.
        """
        given, options = check_rows(completions, "completions"), self._options

        def read(argument: str, holds: str, is_needed: bool) -> list[Any]:
            name = getattr(options, argument)
            if is_needed and name not in columns:
                raise ValueError(
                    f"the {holds} should be in the column {name!r}, but the reward was given "
                    f"{list(columns) or 'no column'}; name the right one with {argument}="
                )
            rows = check_rows(columns[name], name) if name in columns else [None] * len(given)
            if len(rows) != len(given):
                raise ValueError(f"{name} has {len(rows)} rows for {len(given)} completions")
            return list(rows)

        extra = EXTRA_MEASURES.get(options.measure)
        needs_references = extra is None or extra.needs_references
        rows = read("column", "references", needs_references)
        sources: list[str | None] = [None] * len(given)
        if options.floor_failures or any(m.needs_sources for m in self._engine.measures):
            sources = check_sources(read("source_column", "sources", True))
        samples = {}
        for k, (completion, row, source) in enumerate(zip(given, rows, sources, strict=True)):
            has_reference = row is not None and not (isinstance(row, list) and not row)
            if (has_reference or not needs_references) and self._can_use(source or ""):
                where = f"{options.column}[{k}]"
                references = check_references(row if has_reference else "", where)
                text = self._completion_text(completion, f"completions[{k}]")
                samples[k] = text, references, source
        self._engine.check_language([references for _, references, _ in samples.values()])
        values = self._score_with_waiting_calls(list(samples.values())) if samples else []
        rewards = dict(zip(samples, values, strict=True))
        return [rewards.get(k) for k in range(len(given))]

    def _can_use(self, source: str) -> bool:
        """A source is never cut, and one that is missing or too long must not end the run."""
        for measure in self._engine.measures:
            if reason := measure.source_refusal(self._engine, source):
                self._engine.once.warn("source", f"a row gets no reward, since its source {reason}")
            if reason or (measure.needs_sources and not source.strip()):
                return False
        return True

    def _completion_text(self, completion: Any, where: str) -> str:
        """Whatever a policy can produce has a text, if only an empty one."""
        if is_chat(completion):
            position = last_answer(completion, where)
            if position is None:
                self._engine.once.warn(
                    "roles",
                    f"{where} is a chat with no assistant message, so it gets the lowest reward; "
                    f"its roles are {[message['role'] for message in completion]}",
                )
                return ""
            reasoning = reasoning_of(completion[position])
            completion = answer_text(completion, where)
            if reasoning and self._options.score_reasoning:
                completion = f"{reasoning}\n{completion}"
        if isinstance(completion, str):
            return completion
        is_missing = completion is None or (isinstance(completion, list) and not completion)
        return "" if is_missing else check_text(completion, where, expected="a string or a chat")

    def _score_with_waiting_calls(self, samples: list[Sample]) -> list[float]:
        """Threads take turns, and each scores all the calls that have been waiting."""
        call = _Call(samples)
        self._waiting.append(call)
        if self._last_calls > 1:
            time.sleep(_PAUSE)  # the threads that were answered with this one tend to call again
        with self._lock:
            if call.rewards is not None:
                return call.rewards
            calls = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._last_calls = len(calls)
            if len(calls) > 1:
                # After an error, each thread scores its own call, and so gets its own error.
                with suppress(Exception):
                    rewards = iter(self._score([s for other in calls for s in other.samples]))
                    for other in calls:
                        other.rewards = [next(rewards) for _ in other.samples]
            return call.rewards or self._score(samples)

    def _score(self, samples: list[Sample]) -> list[float]:
        pairs = [sample[:2] for sample in samples]
        if not self._options.score_reasoning:
            pairs = [answers_alone(*pair) for pair in pairs]
        examples = Examples(
            [completion[:MAX_CHARACTERS] for completion, _ in pairs],
            [tuple(references) for _, references in pairs],
            sources=[source for *_, source in samples],
        )
        scores = self._engine.score(examples, Ranks())
        values = values_of(scores, self._options.measure).clip(min=self.floor)
        for sign in SIGNS if self._options.floor_failures else ():
            values[getattr(scores, sign).numpy()] = self.floor
        return list(map(float, values))

    def _pickled_values(self) -> dict[str, Any]:
        return self._options._asdict() | {"definition": self._engine.to_plain()}

    def _restore_values(self, values: dict[str, Any]) -> None:
        self._set_up(Engine.from_plain(values.pop("definition")), _Options(**values))

    def __deepcopy__(self, memo: dict[int, Any]) -> "BERTScoreReward":
        return self  # it has nothing to keep apart, and a copy by pickle would lose the token

    def __repr__(self) -> str:
        arguments = self._engine.shown_settings() | self._options._asdict()
        return repr_of(self, BERTScoreReward, arguments)
