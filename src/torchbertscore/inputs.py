"""Turning what users pass into checked text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Self

from torchbertscore.io.files import MAX_CHARACTERS
from torchbertscore.text.chat import (
    answer_text,
    is_chat,
    last_answer,
    leftover_warnings,
    prompt_text,
)

Label = int | str

# Any ordered collection will do: a list, an array, a Series, or with `decode_with` a tensor of ids.
# In place of a string there may be a chat: a list of messages, each with a role and content.
Texts = str | Iterable[str] | Iterable[Any]
References = str | Iterable[str | Iterable[str]] | Iterable[Any]
Labels = Label | Iterable[Label | None] | Iterable[Any]
Prompt = str | list[Any]  # a text, a chat or token ids


@dataclass(frozen=True)
class Examples:
    predictions: list[str]
    references: list[tuple[str, ...]]
    ids: list[Label] | None = None
    groups: list[Label | None] | None = None
    sources: list[str | None] | None = None

    def __len__(self) -> int:
        return len(self.predictions)

    def select(self, rows: Sequence[int]) -> Self:
        columns = vars(self).items()
        return type(self)(**{k: v and [v[row] for row in rows] for k, v in columns})

    def first_of_each_id(self) -> list[int]:
        """The rows that count, in the order given. Without ids, all of them."""
        first: dict[Label, int] = {}
        for row, label in enumerate(self.ids or range(len(self))):
            if self.references[first.setdefault(label, row)] != self.references[row]:
                raise ValueError(
                    f"id {label!r} came with different references: "
                    f"{self.references[first[label]]!r:.80} and {self.references[row]!r:.80}; "
                    "an id must name one example across all batches and ranks"
                )
        return list(first.values())

    def required_sources(self) -> list[str]:
        """The sources, for a measure that cannot do without them."""
        sources = [source or "" for source in self.sources or [""] * len(self)]
        for index in (k for k, source in enumerate(sources) if not source.strip()):
            problem = f"sources[{index}] is empty" if self.sources else "no sources were given"
            raise ValueError(
                f"{problem}, and a measure that is on scores each prediction against its source; "
                "pass sources=, or in a command --source_column"
            )
        return sources

    def repeated_ids_warning(self, rows: Iterable[int] | None = None) -> str | None:
        """What to say if an id has several predictions among `rows`, since only one is scored."""
        if self.ids is None:
            return None
        rows = range(len(self)) if rows is None else rows
        distinct = {(self.ids[row], self.predictions[row]) for row in rows}
        if len(distinct) == len({label for label, _ in distinct}):
            return None
        return (
            f"ids repeat with other predictions, so only {len(set(self.ids))} of {len(self)} "
            "examples are scored: the first of each id. Give each prediction its own id, and use "
            "groups to say which belong together"
        )

    def leftover_warnings(self) -> dict[str, str]:
        """What to say, by topic, of prompts, template markers and reasoning in the predictions."""
        return leftover_warnings(self.predictions, self.references, self.sources)


def label_order(label: Label) -> tuple[bool, Label]:
    return isinstance(label, str), label


@dataclass
class Orientation:
    """Tells whether `default_collate` has transposed a batch's lists of texts.

    The shape shows it, unless there are as many texts in each list as rows in the batch.
    """

    # The lists of texts in the latest batch, if a Trainer knows that `default_collate` made it.
    columns: list[Sequence[str]] | None = None
    batch_size: int = 0  # if a Trainer knows it
    # The arguments whose lists have come the right way round before, each with the lists' type.
    proven: set[tuple[str, type]] = field(default_factory=set)

    def check(self, name: str, rows: list[Any], count: int) -> None:
        if not rows or not all(isinstance(row, list | tuple) and _is_text(row) for row in rows):
            return
        is_transposable = all(len(row) == count for row in rows)
        last_step = rows[-len(rows[-1]) :]  # a module may collect its steps' rows for one update
        if len(rows) != count:
            is_transposed = is_transposable
        elif (name, type(rows[0])) in self.proven:
            return  # as for a short last batch
        elif (square := list(map(_letters, last_step))) == list(zip_longest(*square)):
            is_transposed = False  # it is the same either way
        elif self.columns is not None:
            is_transposed = set(square) <= set(map(_letters, self.columns))
        else:  # `default_collate` makes tuples, but so does `zip`, in undoing it
            is_transposed = is_transposable and type(rows[0]) is tuple and count >= self.batch_size
        if is_transposed:
            raise ValueError(
                f"{name} looks transposed: it holds {len(rows)} sequences of {count} texts, for "
                f"{count} predictions. torch's default_collate does that to lists of texts. Pass "
                "collate_fn=torchbertscore.collate to the DataLoader, or give each prediction's "
                f"texts as a list, such as [list(texts) for texts in zip(*{name})]"
            )
        if not is_transposable:
            self.proven.add((name, type(rows[0])))


_ANY_CALLER = Orientation()  # for the functions, which have no state of their own


def _letters(texts: Sequence[str]) -> tuple[str, ...]:
    """What is left of each text after any lower-casing, stripping or tokenizing."""
    return tuple("".join(filter(str.isalnum, text.casefold())) or text for text in texts)


def text_columns(batch: Any) -> Iterator[Sequence[str]]:
    if isinstance(batch, list | tuple) and _is_text(batch):
        yield tuple(batch)
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from text_columns(part)


def check_examples(
    preds: Any,
    target: Any,
    ids: Any = None,
    groups: Any = None,
    decode_with: Any = None,
    sources: Any = None,
    orientation: Orientation = _ANY_CALLER,
) -> Examples:
    """Check a batch, and raise before anything is kept."""
    predictions = check_predictions(preds, decode_with)
    count, sides = len(predictions), {"target": target, "sources": sources}
    for name in ("target",) if sources is None else sides:
        rows = sides[name] = check_rows(sides[name], name, decode_with)
        if _is_one_text(preds) and len(rows) > 1 and all(map(_is_one_text, rows)):
            rows = sides[name] = [rows]  # one prediction's references, or its passages
        orientation.check(name, rows, count)
    numbered = enumerate(sides["target"])
    references = [check_references(row, f"target[{k}]", decode_with) for k, row in numbered]
    prompts = None if sources is None else check_sources(sides["sources"], decode_with)
    for name, rows in sides.items():
        if rows is not None and len(rows) != count:
            raise ValueError(
                f"preds has {count} examples and {name} has {len(rows)}; expected one entry of "
                f"{name} for each prediction"
            )
    if isinstance(groups, str):
        groups = [groups] * count
    labels = _labels(ids, "ids", count), _labels(groups, "groups", count)
    return Examples(predictions, references, *labels, prompts)


def check_predictions(preds: Any, decode_with: Any = None) -> list[str]:
    """A model's texts. One that runs away is cut, since it must not end a run."""
    rows = check_rows(preds, "preds", decode_with)
    if missing := [index for index, row in enumerate(rows) if _is_missing(row)]:
        raise TypeError(
            f"preds[{missing[0]}] is {_describe(rows[missing[0]])}, and {len(missing)} of "
            f'{len(rows)} predictions are missing in all. Put "" in their place to score them as '
            'empty, as fillna("") does in pandas, or leave those examples out'
        )
    texts = (_text(row, f"preds[{index}]", decode_with) for index, row in enumerate(rows))
    return [text[:MAX_CHARACTERS] for text in texts]


def _is_missing(value: Any) -> bool:
    """Whether this is an empty cell: `None`, NaN or pandas' `NA`."""
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def check_texts(value: Any, name: str, decode_with: Any = None) -> list[str]:
    rows = check_rows(value, name, decode_with)
    return [check_text(row, f"{name}[{index}]", decode_with) for index, row in enumerate(rows)]


def check_sources(value: Any, decode_with: Any = None) -> list[str | None]:
    rows = check_rows(value, "sources", decode_with)
    return [_source(row, f"sources[{index}]", decode_with) for index, row in enumerate(rows)]


def check_prompt(value: Any, where: str) -> Prompt:
    value = _plain(value)
    if _is_ids(value):
        return [int(token) for token in value]
    if not is_chat(value):
        return check_text(value, where, expected="a string, a chat or a list of token ids")
    _refuse_collated(value, where)
    if last_answer(value, where) == len(value) - 1:
        raise ValueError(
            f"{where} ends with an assistant message, so the model would see the answer; "
            "leave that message out"
        )
    return list(value)


def check_decoder(decode_with: Any) -> None:
    # A feature extractor or an image processor can be called too, but it decodes nothing.
    is_function = callable(decode_with) and not hasattr(decode_with, "model_input_names")
    if not (decode_with is None or hasattr(decode_with, "decode") or is_function):
        raise TypeError(
            f"decode_with is {decode_with!r:.60}; expected a tokenizer, or a function from a list "
            "of token ids to text"
        )


def _plain(value: Any) -> Any:
    """Python lists and scalars for arrays, tensors, Series and other sequences."""
    if isinstance(value, str | list | bytes | Mapping | Set):
        return value
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):  # iterating gives its header
        value = value.to_numpy()
    for method in ("tolist", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return list(value) if isinstance(value, Iterable) else value


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(_plain(v)) is int for v in value)


def _is_one_text(value: Any) -> bool:
    return isinstance(value, str) or is_chat(value)


def check_rows(value: Any, name: str, decode_with: Any = None) -> list[Any]:
    """A list with an entry for each example. One text alone is one example."""
    rows = _plain(value)
    if _is_one_text(rows) or (decode_with is not None and _is_ids(rows)):
        return [rows]
    if not isinstance(rows, list):
        raise TypeError(f"{name} is {_describe(rows)}; expected a string or an ordered sequence")
    return rows


def check_text(value: Any, where: str, decode_with: Any = None, expected: str = "a string") -> str:
    """One text, from a string, a chat or token ids."""
    text = _text(value, where, decode_with, expected)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{where} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    return text


def _text(value: Any, where: str, decode_with: Any, expected: str = "a string") -> str:
    if not isinstance(value, str):
        value = _plain(value)
        if is_chat(value):
            _refuse_collated(value, where)
            value = answer_text(value, where)
        elif _is_ids(value) or (value == [] and decode_with is not None):
            value = _decode(value, where, decode_with)
        if not isinstance(value, str):
            raise TypeError(f"{where} is {_describe(value)}; expected {expected}")
    return str.__str__(value)  # a plain str, also for NumPy's and for enums


def _source(value: Any, where: str, decode_with: Any) -> str | None:
    value = _plain(value)
    if is_chat(value):
        _refuse_collated(value, where)
        value = prompt_text(value, where)
    elif isinstance(value, list) and not _is_ids(value):  # retrieved passages
        passages = (_source(item, f"{where}[{k}]", decode_with) for k, item in enumerate(value))
        value = "\n\n".join(passage for passage in passages if passage and passage.strip())
    return None if _is_missing(value) else check_text(value, where, decode_with)


def _refuse_collated(chat: list[Any], where: str) -> None:
    if isinstance(chat[0]["role"], list | tuple):
        raise TypeError(
            f"{where} holds chats that torch's default_collate has taken apart: pass "
            "collate_fn=torchbertscore.collate to the DataLoader"
        )


def _decode(ids: list[Any], where: str, decode_with: Any) -> Any:
    if decode_with is None:
        raise TypeError(
            f"{where} holds token ids; pass text, or give torchbertscore.BERTScore "
            "decode_with=your_tokenizer"
        )
    kept = [int(token) for token in ids if token >= 0]  # -100 marks ignored labels
    if hasattr(decode_with, "decode"):
        return decode_with.decode(kept, skip_special_tokens=True)
    return decode_with(kept)


def check_references(row: Any, where: str, decode_with: Any = None) -> tuple[str, ...]:
    """One example's references, from a text or a list of texts."""
    row = _plain(row)
    if not isinstance(row, list) or _is_ids(row) or is_chat(row):
        return (check_text(row, where, decode_with, "a string or a list of strings"),)
    items = {k: item for k, item in enumerate(row) if not _is_missing(item)}
    if not items:
        problem = "holds only missing cells" if row else "is an empty list"
        raise ValueError(f"{where} {problem}; each prediction needs a reference")
    texts = {k: check_text(item, f"{where}[{k}]", decode_with) for k, item in items.items()}
    # In a block of token ids, a row of nothing but padding is no reference.
    return tuple(text for k, text in texts.items() if text or _is_one_text(items[k])) or ("",)


def _labels(value: Any, name: str, count: int) -> list[Any] | None:
    if value is None:
        return None
    plain = _plain(value)
    labels = [_plain(v) for v in check_rows([plain] if type(plain) is int else plain, name)]
    if len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} entries and preds has {count}")
    for index, label in enumerate(labels):
        if name == "groups" and _is_missing(label):
            labels[index] = None
        elif name == "groups" and isinstance(label, float) and label.is_integer():
            labels[index] = int(label)  # pandas turns a column of ints with a gap into floats
        elif not isinstance(label, int | str):
            raise TypeError(f"{name}[{index}] is {_describe(label)}; expected an int or a string")
    return labels


def _describe(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, float) and value != value:
        return "NaN"
    return f"{value!r:.60} ({type(value).__name__})"


def collate(batch: Sequence[Any]) -> Any:
    """A `collate_fn` that keeps each sample's chats and lists of references as they are.

    It treats everything else as torch's `default_collate` does.

    >>> collate([{"references": ["a", "b"]}, {"references": ["c"]}])
    {'references': [['a', 'b'], ['c']]}
    """
    return _collate(batch, is_sample=True)


def _collate(values: Sequence[Any], is_sample: bool = False) -> Any:
    first = values[0]
    if any(map(_holds_chat, values)) and (not is_sample or is_chat(first)):
        return list(values)
    if isinstance(first, Mapping):
        return {key: _collate([value[key] for value in values]) for key in first}
    is_record = isinstance(first, tuple | list) and (is_sample or hasattr(first, "_fields"))
    if not is_record and all(map(_is_text, values)):
        return [value if isinstance(value, str) else list(value) for value in values]
    if isinstance(first, tuple | list):
        fields = [_collate(field) for field in zip(*values, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    from torch.utils.data import default_collate  # the commands import this module before torch

    return default_collate(list(values))


def _holds_chat(value: Any) -> bool:
    """Whether this is a chat, or a list of texts with a chat among them."""
    if getattr(value, "dtype", None) == "object":  # how pandas holds lists
        value = _plain(value)
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return False
    return is_chat(value) or any(map(is_chat, value))


def _is_text(value: Any) -> bool:
    if isinstance(value, str):
        return True
    is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
    return is_sequence and all(isinstance(item, str) for item in value)
