"""From a prompt to the tensors that a model is given, and from the ids that it adds to text."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

import torch
from torch import Tensor

from torchbertscore.hf.borrowing import base_model, tokenizer_state_kept
from torchbertscore.text.chat import is_chat, is_reasoning_tag, reasoning_opened_by, with_parts

Ids = list[int]
Inputs = dict[str, Tensor]  # a batch, by the model's keywords
Start = tuple[tuple[str, Any], ...]  # keywords of `generate` that say how an answer begins

DEFAULT_LIMIT = 1024  # new tokens. transformers' own 20 would cut most answers short
_PROBE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Probe answer"}]


@dataclass(frozen=True)
class Prompt:
    """What a model is to answer. Media are read from their data set only when `load` is called."""

    ids: Ids  # with an image's tokens, and empty for features alone
    start: Start = ()
    limit: int = DEFAULT_LIMIT  # of this try, unless the user or the model has set one
    expected: int = 0  # the tokens of its reference, which tell how long the answer may take
    load: Callable[[], Any] | None = None  # gives features as `Inputs`, or a text and its images
    shapes: tuple[tuple[int, ...], ...] = ()  # of the features
    is_streamed: bool = False  # whether `load` reads from a stream
    may_pad: bool = True


class Prompter:
    """Encodes prompts and decodes answers for one model, with its tokenizer or processor."""

    def __init__(self, model: Any, processor: Any, stop_ids: Any = None) -> None:
        self.model, self._processor = base_model(model), processor
        adapter = getattr(model, "active_peft_config", None)
        self.has_learned_prompt = bool(getattr(adapter, "is_prompt_learning", False))
        self.tokenizer = getattr(processor, "tokenizer", processor)
        if not is_tokenizer(self.tokenizer):
            raise TypeError(
                f"the tokenizer is of type {type(processor).__name__}; expected the model's "
                "tokenizer or processor from transformers"
            )
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        # Such a model puts its own tokens before an answer, and doesn't return them.
        self.takes_language = "language" in inspect.signature(self.model.generate).parameters
        self._added = self.tokenizer.get_added_vocab()
        self._reasoning_tags = {k: tag for tag, k in self._added.items() if is_reasoning_tag(tag)}
        self._languages = set(getattr(self.tokenizer, "lang_code_to_id", {}).values())
        self.unknown_id = unknown_id(self.tokenizer)
        end_ids, self._end_text = self._end_of_turn()
        if stop_ids is None:
            known = model.generation_config.eos_token_id, self.tokenizer.eos_token_id, end_ids
            stop_ids = [token for ids in known for token in _as_list(ids)]
        self.stop_ids: Ids = list(dict.fromkeys(_as_list(stop_ids)))

    def _end_of_turn(self) -> tuple[Ids, str]:
        """What the chat template puts after an answer: a token of its own, or else plain text."""
        after = ""
        with suppress(Exception):  # no template, or one that needs other messages, tells nothing
            text = self.render(_PROBE, "", add_generation_prompt=False)
            after = text.partition(_PROBE[1]["content"])[2].strip()
        ids = self.token_ids(after)
        if ids and ids[0] in self._added.values():
            return ids[:1], ""
        return [], self.plain_text(ids).strip()

    def token_ids(self, text: str, add_special_tokens: bool = False) -> Ids:
        with tokenizer_state_kept(self.tokenizer):
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def render(self, chat: Any, where: str, **template_options: Any) -> str:
        """A chat as the text that the model is to continue."""
        options = {"add_generation_prompt": True} | template_options | {"tokenize": False}
        if self._processor is not self.tokenizer and self._processor.chat_template:
            return str(self._processor.apply_chat_template(with_parts(chat), **options))
        if not getattr(self.tokenizer, "chat_template", None):
            raise ValueError(
                f"{where} is a chat, and the tokenizer has no chat template; set "
                "tokenizer.chat_template, or pass texts"
            )
        return str(self.tokenizer.apply_chat_template(chat, **options))

    def encode(self, prompt: str | list[Any], where: str, **template_options: Any) -> Ids:
        """The ids of a text or a chat. Ids stay as they are."""
        if isinstance(prompt, str):
            ids = self.token_ids(prompt, add_special_tokens=True)
            # A tokenizer that closes each text would tell a decoder that nothing follows.
            is_closed = ids[-1:] == [self.tokenizer.eos_token_id] != self.token_ids(prompt)[-1:]
            return ids[:-1] if is_closed and not self.is_encoder_decoder else ids
        if is_chat(prompt):
            return self.token_ids(self.render(prompt, where, **template_options))
        return prompt

    def inputs(self, batch: Sequence[Prompt]) -> Inputs:
        """The tensors for prompts of one kind. Features must have the same shapes."""
        loaded = [prompt.load() for prompt in batch if prompt.load]
        if not loaded:
            return self._padded([prompt.ids for prompt in batch])
        if batch[0].shapes:
            return {name: torch.cat([row[name] for row in loaded]) for name in loaded[0]}
        return self.process(*map(list, zip(*loaded, strict=True)))

    def _padded(self, rows: list[Ids]) -> Inputs:
        width, ids, mask = max(map(len, rows)), [], []
        for row in rows:
            ones, gap = [1] * len(row), width - len(row)
            if self.is_encoder_decoder:  # not every encoder can start at a later position
                ids.append(row + [self.tokenizer.pad_token_id or 0] * gap)
                mask.append(ones + [0] * gap)
            else:  # `repetition_penalty` sees the padding, so it must hold no new token
                ids.append(row[:1] * gap + row)
                mask.append([0] * gap + ones)
        return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}

    def process(self, texts: list[str], images: list[list[Any]]) -> Inputs:
        """Texts with their images, through the processor, as TRL passes them in training."""
        if self._processor is self.tokenizer:
            raise ValueError("images need the model's processor in place of its tokenizer")
        options = {"padding": True, "padding_side": "right" if self.is_encoder_decoder else "left"}
        options |= {"add_special_tokens": False, "return_tensors": "pt"}
        with tokenizer_state_kept(self.tokenizer):
            return dict(self._processor(text=texts, images=images, **options))

    def start_of(self, labels: Ids) -> Start:
        """How an encoder-decoder must begin, to answer in the language that these labels name."""
        config, tokenizer = self.model.generation_config, self.tokenizer
        marks = list(takewhile(self._is_mark, labels))
        if self.takes_language:
            names = {"language": "lang_to_id", "task": "task_to_id"}
            tables = {keyword: getattr(config, name, {}) for keyword, name in names.items()}
            return tuple(
                (k, name) for k in tables for name in tables[k] if tables[k][name] in marks
            )
        usual = {tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.pad_token_id}
        first = config.decoder_start_token_id
        usual |= {first, *self.stop_ids}
        is_last = len(labels) > 1 and labels[-2] in self.stop_ids and labels[-1] not in usual
        if is_last and self._is_mark(labels[-1]):  # mBART's labels end with their language
            return (("decoder_start_token_id", labels[-1]),)
        if set(marks) <= usual:
            return ()
        if len(marks) == 1:
            return (("forced_bos_token_id", marks[0]),)
        return (("decoder_input_ids", tuple(marks if marks[0] == first else [first, *marks])),)

    def _is_mark(self, token: int) -> bool:
        """Whether this is a special token that stands for no text."""
        if token in self._reasoning_tags or token == self.unknown_id:
            return False
        return bool(self.tokenizer.decode([token]).strip() and not self.plain_text([token]))

    def plain_text(self, ids: Iterable[int]) -> str:
        """Without special tokens. M2M100's tokenizer may not count its languages among those."""
        kept = [token for token in ids if token not in self._languages]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    def decode(self, ids: Sequence[int]) -> tuple[str, int | None]:
        """The text up to the end of the turn, and a position by which it had ended, if it has."""
        end = next((k for k, token in enumerate(ids) if token in self.stop_ids), None)
        text = ""
        # The tags of a reasoning block stay, also where they are special tokens.
        for tag, run in groupby(ids[:end], self._reasoning_tags.get):
            text += tag or self.plain_text(run)
        if self._end_text and self._end_text in text:
            return text.partition(self._end_text)[0], 0
        return text, end

    def opened_reasoning(self, prompt: Prompt) -> str:
        """The tag with which the prompt itself has opened a reasoning block, or nothing."""
        if self.is_encoder_decoder:
            return ""
        return reasoning_opened_by(self.tokenizer.decode(prompt.ids[-8:]))


def is_tokenizer(value: Any) -> bool:
    return hasattr(value, "encode") and hasattr(value, "eos_token_id")


def unknown_id(tokenizer: Any) -> int | None:
    """The id that stands for text outside the vocabulary. GPT-2's only names its end token so."""
    unknown: int | None = getattr(tokenizer, "unk_token_id", None)
    others = (getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "bos", "pad"))
    return None if unknown in others else unknown


def _as_list(ids: Any) -> Ids:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
