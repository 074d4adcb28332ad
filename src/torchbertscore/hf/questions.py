"""Reading an evaluation set as prompts and their references, with no answer left in a prompt."""

import json
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from torchbertscore.hf.borrowing import random_state_kept
from torchbertscore.hf.prompting import Prompter
from torchbertscore.inputs import check_prompt, check_references, check_rows
from torchbertscore.text.chat import is_chat, last_answer, prompt_text

Row = Mapping[str, Any]

# The first that a row has is its answer. Those that the model is trained on come first.
_ANSWER_COLUMNS = ("completion", "chosen", "messages", "references", "reference")
_MEDIA_COLUMNS = ("image", "images", "audio", "pixel_values", "input_features", "input_values")


@dataclass(frozen=True)
class Question:
    id: int  # the row's position in its data set
    prompt: list[int]
    source: str  # the prompt as tables show it
    references: tuple[str, ...]


def read_questions(dataset: Any, name: str, prompter: Prompter, most: int | None) -> list[Question]:
    """All rows, or `most` of them: the same ones every time."""
    with random_state_kept():  # a data set may draw random numbers
        questions = [
            _question(row, index, f"{name}[{index}]", prompter)
            for index, row in _rows(dataset, name, most)
        ]
    if not questions:
        raise ValueError(f"{name} has no rows")
    return questions


def _rows(dataset: Any, name: str, most: int | None) -> Iterable[tuple[int, Any]]:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    if isinstance(dataset, str | Mapping) or hasattr(dataset, "iloc"):
        raise TypeError(f"{name} is {dataset!r:.60}; expected a data set or a list of dicts")
    if is_stream or not hasattr(dataset, "__len__"):
        return enumerate(islice(dataset, most))
    count = len(dataset)
    chosen = random.Random(0).sample(range(count), min(most or count, count))
    return ((index, dataset[index]) for index in sorted(chosen))


def _question(row: Any, index: int, where: str, prompter: Prompter) -> Question:
    if not isinstance(row, Mapping):
        raise _unreadable(where, f"is of type {type(row).__name__}, and no dict")
    row = {column: cell for column, cell in row.items() if cell is not None}
    if media := [column for column in _MEDIA_COLUMNS if column in row]:
        raise ValueError(
            f"{where} has the column {media[0]!r}, and attach generates from text alone; use "
            "ComputeMetrics with predict_with_generate"
        )
    prompt, references = _texts(row, where)
    ids = None if prompt is None else prompter.encode(prompt, where, **_template_options(row))
    if "input_ids" in row and not is_chat(prompt):
        try:
            before, answer = _tokens(row, where, prompter)
        except ValueError:  # trained on the whole text, which must then start with the prompt
            if ids is None or _unpadded(row, "input_ids")[: len(ids) - 1] != ids[:-1]:
                raise
        else:
            # The user's own tokenizing may have put an instruction or a template around the text.
            if ids is None or ids[: len(before)] != before or prompter.is_encoder_decoder:
                ids, prompt = before, prompter.tokenizer.decode(before, skip_special_tokens=True)
            references = references or (prompter.decode(answer)[0],)
    if ids is None or not references:
        raise _unreadable(where, f"has no prompt and answer in its columns {list(row)}")
    # TRL appends the end token to an answer in plain text.
    end = prompter.tokenizer.eos_token or ""
    references = tuple(reference.removesuffix(end) for reference in references)
    source = prompt if isinstance(prompt, str) else prompt_text(prompt, where)
    return Question(index, ids, source, references)


def _texts(row: Row, where: str) -> tuple[Any, tuple[str, ...]]:
    """The prompt and the references that a row has as texts or chats."""
    prompt: Any = row.get("prompt")
    column = next((name for name in _ANSWER_COLUMNS if name in row), None)
    if column is None:
        return None, ()
    answer = row[column]
    if is_chat(answer):  # the last assistant message is the answer to all that comes before it
        position = last_answer(answer, f"{where}[{column!r}]")
        earlier = list(answer[:position])
        if is_chat(prompt) and earlier[: len(prompt)] != prompt and column != "messages":
            earlier = [*prompt, *earlier]
        prompt = earlier or prompt
    if prompt is None:
        return None, ()
    references = check_references(answer, f"{where}[{column!r}]")
    return check_prompt(prompt, f"the prompt of {where}"), references


def _template_options(row: Row) -> dict[str, Any]:
    """What TRL passes to the chat template."""
    tools = row.get("tools")
    tools = json.loads(tools) if isinstance(tools, str) else tools
    return {"tools": tools or None, **row.get("chat_template_kwargs", {})}


def _tokens(row: Row, where: str, prompter: Prompter) -> tuple[list[int], list[int]]:
    """The ids of a tokenized row's prompt, and of its answer."""
    ids = _unpadded(row, "input_ids")
    if "labels" not in row:
        raise _unreadable(where, "has no labels that tell its answer from its prompt")
    if prompter.is_encoder_decoder:
        return ids, [token for token in check_rows(row["labels"], where) if token >= 0]
    labels = _unpadded(row, "labels")
    marked = [position for position, label in enumerate(labels) if label >= 0]
    start, end = (marked[0], marked[-1] + 1) if marked else (0, 0)
    if len(row.get("seq_lengths", ())) > 1 or len(marked) < end - start:
        raise _unreadable(where, "holds several answers, as in a packed set")
    if labels[start:end] != ids[start:end]:
        raise _unreadable(where, "has labels that differ from its input_ids")
    # One masked token is no prompt: collators mask the first, since nothing predicts it.
    if start < 2 or not prompter.tokenizer.decode(ids[:start], skip_special_tokens=True):
        raise _unreadable(where, "has no masked prompt before a first label")
    return ids[:start], ids[start:end]


def _unpadded(row: Row, column: str) -> list[int]:
    values = check_rows(row[column], column)
    mask = check_rows(row.get("attention_mask", [1] * len(values)), "attention_mask")
    return [int(value) for value, is_real in zip(values, mask, strict=False) if is_real]


def _unreadable(where: str, problem: str) -> ValueError:
    return ValueError(
        f"{where} {problem}, so prompt and answer can't be told apart. Give attach dataset=, with "
        "rows that have 'messages', or 'prompt' and one of 'completion', 'chosen' and 'references'"
    )
