"""From a prompt to the ids that a model is given, and from the ids that it adds to an answer."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torchbertscore.hf.borrowing import tokenizer_state_kept
from torchbertscore.inputs import Prompt
from torchbertscore.text.chat import is_chat

_PROBE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Probe answer"}]


class Prompter:
    """Encodes prompts and decodes answers for one model."""

    def __init__(self, model: Any, tokenizer: Any, stop_ids: Any = None) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if not (hasattr(self.tokenizer, "encode") and hasattr(self.tokenizer, "eos_token_id")):
            raise TypeError(
                f"the tokenizer is of type {type(tokenizer).__name__}; expected the model's "
                "tokenizer from transformers"
            )
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        end_ids, self._end_text = self._end_of_turn()
        if stop_ids is None:
            known = model.generation_config.eos_token_id, self.tokenizer.eos_token_id, end_ids
            stop_ids = [token for ids in known for token in _as_list(ids)]
        self.stop_ids: list[int] = list(dict.fromkeys(_as_list(stop_ids)))

    def _end_of_turn(self) -> tuple[list[int], str]:
        """What the chat template puts after an answer: a token of its own, or else plain text."""
        tokenizer, after = self.tokenizer, ""
        if getattr(tokenizer, "chat_template", None):
            with suppress(Exception):  # a template that needs other messages tells nothing
                text = tokenizer.apply_chat_template(_PROBE, tokenize=False)
                after = text.partition(_PROBE[1]["content"])[2].strip()
        ids = self.token_ids(after)
        if ids and ids[0] in tokenizer.get_added_vocab().values():
            return ids[:1], ""
        return [], tokenizer.decode(ids, skip_special_tokens=True).strip()

    def token_ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        with tokenizer_state_kept(self.tokenizer):
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode(self, prompt: Prompt, where: str, **template_options: Any) -> list[int]:
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            ids = self.token_ids(prompt, add_special_tokens=True)
            # A tokenizer that closes each text would tell a decoder that nothing follows.
            is_closed = ids[-1:] == [tokenizer.eos_token_id] != self.token_ids(prompt)[-1:]
            return ids[:-1] if is_closed and not self.is_encoder_decoder else ids
        if not is_chat(prompt):
            return prompt
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                f"{where} is a chat, and the tokenizer has no chat template; set "
                "tokenizer.chat_template, or pass texts"
            )
        options = template_options | {"add_generation_prompt": True, "tokenize": False}
        return self.token_ids(tokenizer.apply_chat_template(prompt, **options))

    def decode(self, ids: Sequence[int]) -> tuple[str, bool]:
        """The text up to the end of the turn, and whether that end was reached."""
        end = next((k for k, token in enumerate(ids) if token in self.stop_ids), None)
        text, marker = self.tokenizer.decode(ids[:end], skip_special_tokens=True), ""
        if self._end_text:
            text, marker, _ = text.partition(self._end_text)
        return text, end is not None or bool(marker)


def _as_list(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
