"""Reading rows as prompts and their references, with no answer left in a prompt."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from typing import Any

import torch

from torchbertscore.hf import columns
from torchbertscore.hf.borrowing import random_state_kept
from torchbertscore.hf.columns import Row
from torchbertscore.hf.prompting import Ids, Inputs, Prompt, Prompter
from torchbertscore.hf.rows import Rows
from torchbertscore.inputs import check_prompt
from torchbertscore.text.chat import is_chat, prompt_text

_FEATURE_COLUMNS = ("pixel_values", "input_features", "input_values")


@dataclass(frozen=True)
class Question:
    id: int  # the row's position in its data set
    prompt: Prompt
    source: str | None  # the prompt as tables show it
    references: tuple[str, ...]


@dataclass(frozen=True)
class _Content:
    """All that a row says. It lives only while the row is being read."""

    ids: Ids
    source: str | None
    references: tuple[str, ...]
    labels: Ids  # of the answer
    features: Inputs | None = None
    text_and_images: tuple[str, list[Any]] | None = None


@dataclass(frozen=True)
class Reader:
    """Reads rows for one model."""

    prompter: Prompter
    collate: Callable[[list[Any]], Any] | None = None  # the trainer's, for rows of features
    cut_at: int | None = None  # the length at which the trainer has cut `input_ids`

    def questions(self, rows: Rows, most: int | None) -> list[Question]:
        """All rows, or a fixed sample of `most`. Each must have a reference."""
        questions = []
        with random_state_kept():  # a collator or a processor may draw random numbers
            for position in rows.positions(most):
                where = f"{rows.name}[{position}]"
                row = rows[position]
                if not isinstance(row, Mapping):
                    raise _unreadable(where, f"is of type {type(row).__name__}, and no dict")
                content = self._content(row, where)
                if not (content.references or content.labels):
                    problem = f"has no labels and no assistant message or answer in {list(row)}"
                    raise _unreadable(where, problem)
                prompt = self._prompt(content, rows, position)
                references = self._references(content, where)
                expected = max(len(self.prompter.token_ids(text)) for text in references)
                prompt = replace(prompt, expected=expected)
                questions.append(Question(position, prompt, content.source, references))
        if not questions:
            raise ValueError(f"{rows.name} has no rows")
        return questions

    def prompts(self, rows: Rows) -> list[Prompt]:
        """For texts, chats, lists of ids, and rows with or without an answer."""
        with random_state_kept():
            return [
                self._prompt(self._content(rows[k], f"{rows.name}[{k}]"), rows, k)
                for k in rows.positions()
            ]

    def _prompt(self, content: _Content, rows: Rows, position: int) -> Prompt:
        prompter, where = self.prompter, f"{rows.name}[{position}]"
        start = prompter.start_of(content.labels) if prompter.is_encoder_decoder else ()
        if not (content.features or content.text_and_images):
            return Prompt(content.ids, start)
        expected = content.source, content.references, content.labels

        def load() -> Any:
            again = self._content(rows[position], where)
            if (again.source, again.references, again.labels) != expected:
                raise ValueError(f"{where} changed while it was in use; rows must keep their order")
            return again.features or again.text_and_images

        if content.text_and_images:
            text, images = content.text_and_images
            try:
                ids = prompter.process([text], [images])["input_ids"][0].tolist()
            except (TypeError, ValueError) as error:
                raise ValueError(f"{where} can't be processed: {error}") from error
            return Prompt(ids, start, load=load, is_streamed=rows.is_stream)
        shapes = tuple(tuple(tensor.shape) for tensor in (content.features or {}).values())
        return Prompt([], start, load=load, shapes=shapes, is_streamed=rows.is_stream)

    def _references(self, content: _Content, where: str) -> tuple[str, ...]:
        if content.references:  # TRL appends the end token to an answer in plain text
            end = self.prompter.tokenizer.eos_token or ""
            return tuple(reference.removesuffix(end) for reference in content.references)
        if self.prompter.unknown_id in content.labels:
            raise ValueError(
                f"the labels of {where} hold the unknown token, so decoding them loses a part of "
                "the reference. Give the rows a column 'references' with the raw text"
            )
        return (self._label_text(content.labels),)

    def _label_text(self, labels: Ids) -> str:
        stop_ids = self.prompter.stop_ids  # GPT-2's tokenizer also begins a text with its end token
        return self.prompter.decode(list(dropwhile(stop_ids.__contains__, labels)))[0]

    def _content(self, row: Any, where: str) -> _Content:
        prompter = self.prompter
        if isinstance(row, torch.Tensor) and row.is_floating_point():
            row = {prompter.model.main_input_name: row}
        if isinstance(row, Mapping):
            row = {column: cell for column, cell in row.items() if cell is not None}
            prompt, references = columns.texts_of(row, where)
        else:
            row, prompt, references = {}, check_prompt(row, where), ()
        media = [column for column in (*_FEATURE_COLUMNS, "audio", "video") if column in row]
        if prompter.is_encoder_decoder and (media or prompter.model.main_input_name != "input_ids"):
            return self._features(row, references, where)
        if media:
            raise ValueError(
                f"{where} has the column {media[0]!r}, which only an encoder-decoder can take. For "
                "a decoder-only model, pass chats with their 'images'"
            )
        return self._texts(row, prompt, references, where)

    def _features(self, row: Row, references: tuple[str, ...], where: str) -> _Content:
        """Each row is collated alone, so that no padding can change its answer."""
        if self.collate is None:
            names = {*inspect.signature(self.prompter.model.forward).parameters, *_FEATURE_COLUMNS}
            batch = {name: torch.as_tensor(row[name])[None] for name in row if name in names}
        else:
            if references and "labels" not in row:  # a collator expects them
                row = {**row, "labels": self.prompter.token_ids(references[0])}
            try:
                batch = self.collate([dict(row)])
            except Exception as error:
                raise ValueError(f"the trainer's collator can't take {where}: {error!r}") from error
        features = {
            name: value
            for name, value in batch.items()
            if isinstance(value, torch.Tensor) and not name.startswith(("labels", "decoder_"))
        }
        if not any(tensor.is_floating_point() for tensor in features.values()):
            raise ValueError(
                f"{where} holds no features; expected a row with what the model's processor makes, "
                f"such as {self.prompter.model.main_input_name!r}"
            )
        labels = columns.labels_of({"labels": batch["labels"][0]}) if "labels" in batch else []
        return _Content([], None, references, labels, features=features)

    def _texts(self, row: Row, prompt: Any, references: tuple[str, ...], where: str) -> _Content:
        prompter, options = self.prompter, columns.template_options_of(row)
        source = prompt_text(prompt, where) if is_chat(prompt) else prompt
        source = source if isinstance(source, str) else None
        labels = columns.labels_of(row) if prompter.is_encoder_decoder else []
        prompt, images = columns.images_of(row, prompt, where)
        if images and prompt is not None:
            text = prompter.render(prompt, where, **options) if is_chat(prompt) else prompt
            return _Content([], source, references, labels, text_and_images=(text, images))
        ids = None if prompt is None else prompter.encode(prompt, where, **options)
        if "input_ids" not in row or is_chat(prompt):
            if ids is None:
                raise _unreadable(where, f"has no prompt and answer in its columns {list(row)}")
            return _Content(ids, source, references, labels)
        # The user's own tokenizing may have put an instruction or a template around the text.
        if prompter.is_encoder_decoder or not (references or "labels" in row):
            ids = columns.ids_of(row, "input_ids")
            return _Content(ids, self.prompter.plain_text(ids), references, labels)
        return self._split(row, _Content(ids or [], source, references, []), where)

    def _split(self, row: Row, texts: _Content, where: str) -> _Content:
        """Split a decoder's `input_ids` into prompt and answer, as training has seen them."""
        whole = columns.ids_of(row, "input_ids")
        shared = sum(takewhile(bool, map(operator.eq, whole, texts.ids)))
        # The text's last token may have merged with the answer's first.
        begins_with_text = shared >= max(1, len(texts.ids) - 1)
        if len(whole) == self.cut_at and not (begins_with_text and texts.references):
            if self._is_part_of(whole, texts):
                return texts
            raise ValueError(
                f"the trainer has cut {where} at its max_length of {self.cut_at} tokens; raise "
                "that, or give attach the whole rows as dataset="
            )
        try:
            start, end = self._answer_span(row, whole, where)
        except ValueError:  # it is trained on the whole text, so only the text's prompt tells
            if not begins_with_text:
                raise
            start, end = shared, len(whole)
        if begins_with_text:
            start = max(start, shared)
        is_the_text = begins_with_text and start <= len(texts.ids)
        source = texts.source if is_the_text else self.prompter.plain_text(whole[:start])
        labels, references = whole[start:end], texts.references
        if "completion" in row and len(references) == 1 and len(whole) != self.cut_at:
            references = self._rest_of(references[0], labels)
        return _Content(whole[:start], source, references, labels)

    def _answer_span(self, row: Row, whole: Ids, where: str) -> tuple[int, int]:
        if "labels" not in row:
            raise _unreadable(where, "has no labels that tell its answer from its prompt")
        labels, prompter = columns.ids_of(row, "labels"), self.prompter
        marked = [position for position, label in enumerate(labels) if label >= 0]
        start, end = (marked[0], marked[-1] + 1) if marked else (0, 0)
        if any(
            position >= len(whole) or labels[position] != whole[position] for position in marked
        ):
            raise _unreadable(where, "has labels that differ from its input_ids")
        # One masked token is no prompt: collators mask the first, since nothing predicts it.
        if start < 2 or not self.prompter.plain_text(whole[:start]):
            raise _unreadable(where, "has no masked prompt before a first label")
        # An answer ends at a stop or a masked token. A collator masks a stop that equals padding.
        ends = (k for k in range(start, end) if labels[k] < 0 or whole[k] in prompter.stop_ids)
        stop = next(ends, end)
        if (
            len(row.get("seq_lengths", ())) > 1
            or self.prompter.plain_text(whole[stop + 1 : end]).strip()
        ):
            raise _unreadable(where, "holds several answers, as in a packed set")
        return start, min(stop + 1, end)

    def _rest_of(self, completion: str, labels: Ids) -> tuple[str]:
        """The completion, or the labels' text if the labels begin before it or inside it."""
        text = self._label_text(labels)
        ours = text.strip()
        theirs = completion.removesuffix(self.prompter.tokenizer.eos_token or "").strip()
        is_shifted = ours != theirs and (ours.endswith(theirs) or theirs.endswith(ours))
        is_whole = ours and self.prompter.unknown_id not in labels
        return (text if is_shifted and is_whole else completion,)

    def _is_part_of(self, ids: Ids, texts: _Content) -> bool:
        """Whether these ids were cut out of the row's prompt and answer, with nothing added."""
        if not (texts.ids and texts.references):
            return False
        joined = self.prompter.plain_text(texts.ids + self.prompter.token_ids(texts.references[0]))
        return "".join(self.prompter.plain_text(ids[1:-1]).split()) in "".join(joined.split())


def _unreadable(where: str, problem: str) -> ValueError:
    return ValueError(
        f"{where} {problem}, so prompt and answer can't be told apart. Give attach dataset=, with "
        "rows that have 'messages', or 'prompt' and one of 'completion', 'chosen' and 'references'"
    )
