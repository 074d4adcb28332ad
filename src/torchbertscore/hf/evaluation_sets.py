"""Which rows an evaluation scores: the trainer's own, or those that `attach` was given."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torchbertscore.hf.generation import Generator
from torchbertscore.hf.questions import Question, Reader
from torchbertscore.hf.rows import Rows, content_id, with_dropped_rows


@dataclass(frozen=True)
class EvaluationSet:
    dataset: Any
    name: str  # for errors
    infix: str = ""  # what it adds to the keys
    is_the_trainers: bool = True  # so the trainer may have cut or dropped rows


class EvaluationSets:
    """Finds the sets of an evaluation, and reads them as they are at that moment."""

    def __init__(self, trainer: Any, given: Any, max_examples: int | None) -> None:
        own = trainer.eval_dataset
        if own is None or (isinstance(own, Mapping) and not own):
            raise ValueError("the trainer has no eval_dataset, so it never evaluates; give it one")
        self.names: list[str | None] = list(own) if isinstance(own, Mapping) else [None]
        is_matched = isinstance(given, Mapping) and set(given) <= set(self.names)
        if isinstance(own, Mapping) and not (given is None or is_matched):
            raise ValueError(
                f"the trainer has the evaluation sets {self.names}, so dataset must be a dict with "
                "some of those names"
            )
        self._trainer, self._max_examples = trainer, max_examples
        self._given: Any = list(given) if isinstance(given, Iterator) else given
        self._kept: dict[str, tuple[str, list[Question]]] = {}  # by name, with the content's id

    def own(self, name: str | None) -> list[EvaluationSet]:
        """What to score when the trainer evaluates its set of this name."""
        own, given = self._trainer.eval_dataset, self._given
        if name is not None and name in (given or ()):
            return [EvaluationSet(given[name], f"dataset[{name!r}]", is_the_trainers=False)]
        if name is not None:
            return [EvaluationSet(own[name], f"eval_dataset[{name!r}]")]
        if given is None:
            return [EvaluationSet(own, "eval_dataset")]
        if isinstance(given, Mapping) and given:
            return [EvaluationSet(v, f"dataset[{k!r}]", f"{k}_", False) for k, v in given.items()]
        return [EvaluationSet(given, "dataset", is_the_trainers=False)]

    def requested(self, dataset: Any) -> list[EvaluationSet] | None:
        """The same for an argument of `evaluate`. None if that is a set which is new to us."""
        own = self._trainer.eval_dataset
        for name, candidate in own.items() if isinstance(own, Mapping) else [(None, own)]:
            if dataset is candidate:
                return self.own(name)
        return self.own(dataset) if dataset is None or isinstance(dataset, str) else None

    def read(self, chosen: EvaluationSet, generator: Generator) -> list[Question]:
        """A set is read anew each time, unless it can tell that it has not changed."""
        dataset, name = chosen.dataset, chosen.name
        content = content_id(dataset)
        if content and name in self._kept and self._kept[name][0] == content:
            questions = self._kept[name][1]
        else:
            cut_at = self._trls_max_length() if chosen.is_the_trainers else None
            if cut_at:
                dataset = with_dropped_rows(dataset, name, cut_at)
            reader = Reader(generator.prompter, self._collator(generator.prompter.model), cut_at)
            questions = reader.questions(Rows(dataset, name), self._max_examples)
            if content:
                self._kept[name] = content, questions
        for question in questions:
            generator.options.check(question.prompt, f"the prompt of {name}[{question.id}]")
        return questions

    def _trls_max_length(self) -> int | None:
        args = self._trainer.args
        is_trls = any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)
        return getattr(args, "max_length", None) if is_trls else None

    def _collator(self, model: Any) -> Any:
        """The trainer's collator, which gets only the columns that the trainer would give it."""
        trainer = self._trainer
        if not trainer.args.remove_unused_columns:
            return trainer.data_collator
        used = {*inspect.signature(model.forward).parameters, *trainer.label_names, "labels"}
        return lambda rows: trainer.data_collator(
            [{name: cell for name, cell in row.items() if name in used} for row in rows]
        )
