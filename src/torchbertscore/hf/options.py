"""The keywords of transformers' `generate`: which ones hold, and how long an answer may be."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from torchbertscore.hf.prompting import Prompt, Prompter
from torchbertscore.settings import check_count

TRANSFORMERS_DEFAULT_LENGTH = 20  # a model's `max_length` of this value states nothing
ONE_TEXT = {"num_return_sequences": 1, "return_dict_in_generate": False}

_LIMITS = ("max_new_tokens", "max_length")
# These take the place of the model's `generation_config`, which often samples or searches beams.
_DEFAULTS = {"do_sample": False, "num_beams": 1, "use_cache": True}
_ASSISTED = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")
_OWN_START = 4  # the most tokens that a model which takes `language` puts before an answer
_CONTEXT_FIELDS = (
    "max_target_positions",
    "max_decoder_position_embeddings",
    "max_position_embeddings",
    "max_seq_len",
)
# Decoders that take `position_ids` are not disturbed by padding on the left. Most others are, and
# RWKV even mixes the rows of a batch, so they get one prompt at a time. These are the exceptions.
_TAKES_BATCHES = {
    "bloom": True,
    "falcon_mamba": True,
    "mamba": True,
    "mpt": True,
    "recurrent_gemma": False,
}


def merge_options(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and a keyword wins over the `generation_config` beside it."""
    options: dict[str, Any] = {}
    for layer in layers:
        keywords = {name: value for name, value in layer.items() if name != "generation_config"}
        for part in (_keywords_of(layer.get("generation_config")), keywords):
            if any(part.get(name) is not None for name in _LIMITS):  # either replaces both
                options = {name: value for name, value in options.items() if name not in _LIMITS}
            options |= part
    return options


def _keywords_of(config: Any) -> dict[str, Any]:
    from transformers import GenerationConfig

    if config is None:
        return {}
    blank = GenerationConfig()
    names = _config_fields() & set(config.to_diff_dict())
    keywords = {name: getattr(config, name) for name in names}
    # transformers 4 has no unset values, so only the config itself can reset one of the model's.
    return keywords if blank.num_beams is None else keywords | {"generation_config": config}


def _config_fields() -> set[str]:
    from transformers import GenerationConfig

    names = {name for name in GenerationConfig().to_dict() if not name.startswith("_")}
    return names - {"transformers_version"}


class Options:
    """Checked keywords for one model, and what follows from them for each prompt."""

    def __init__(self, prompter: Prompter, keywords: Mapping[str, Any]) -> None:
        self.prompter, model = prompter, prompter.model
        _check_names(model, keywords)
        self._config = keywords.get("generation_config", model.generation_config)
        defaults = {name: value for name, value in _DEFAULTS.items() if keywords.get(name) is None}
        self._keywords = dict(keywords) | defaults | ONE_TEXT
        if stops := prompter.stop_ids:  # finished rows are filled with a stop, where `decode` cuts
            self._keywords["eos_token_id"] = stops if len(stops) > 1 else stops[0]
            self._keywords["pad_token_id"] = stops[0]
        if self["stop_strings"]:
            self._keywords["tokenizer"] = prompter.tokenizer
        self.is_limit_given = any(keywords.get(name) is not None for name in _LIMITS)
        limits = [keywords.get(name) for name in _LIMITS]
        self._new_tokens, self._total = (
            None if limit is None else check_count(name, limit, least=1)
            for name, limit in zip(
                _LIMITS, limits if self.is_limit_given else limits_of(self._config), strict=True
            )
        )
        self._total = None if self._new_tokens else self._total  # as in transformers
        decoder = getattr(model.config, "decoder", None) or model.config
        self.decoder_config = getattr(decoder, "text_config", decoder)
        contexts = (getattr(self.decoder_config, name, None) or 0 for name in _CONTEXT_FIELDS)
        self._context = next((context for context in contexts if context > 0), None)

    def __getitem__(self, name: str) -> Any:
        """The value that `generate` will go by."""
        return self._keywords.get(name, getattr(self._config, name, None))

    def limit(self, prompt: Prompt) -> int:
        """The limit in force: the user's, the model's, or else the prompt's own."""
        return self._new_tokens or self._total or prompt.limit

    @property
    def samples(self) -> bool:
        """Whether answers are random. Whisper samples whenever it is given a temperature."""
        return bool(self["do_sample"] or self._keywords.get("temperature"))

    def room(self, prompt: Prompt) -> int:
        """The most tokens that this prompt's answer may have."""
        positions = self.answer_start(prompt, len(prompt.ids))
        room = self._total - positions if self._total else self.limit(prompt)
        if self.prompter.takes_language:
            prompt_ids = self["prompt_ids"]
            positions = _OWN_START + (0 if prompt_ids is None else len(prompt_ids))
        return min(room, self._context - positions) if self._context else room

    def answer_start(self, prompt: Prompt, width: int) -> int:
        """Where the answer begins in the output for a batch of this width."""
        if not self.prompter.is_encoder_decoder:
            return width
        if self.prompter.takes_language:
            return 0
        return len(self._start(prompt).get("decoder_input_ids", [None]))

    def check(self, prompt: Prompt, where: str) -> None:
        """Raise if the model cannot answer this prompt."""
        count = len(prompt.ids)
        if not (count or prompt.shapes):
            raise ValueError(f"{where} is empty, so the model has nothing to continue")
        context = self._context
        if self.prompter.is_encoder_decoder:
            context = getattr(self.prompter.model.config, "max_position_embeddings", None)
        if self.room(prompt) < 1 or 0 < (context or 0) < count:
            is_total = self._total is not None and self.answer_start(prompt, count) >= self._total
            raise ValueError(
                f"{where} has {count} tokens, which leaves no room for an answer within "
                + (
                    f"max_length={self._total}; pass max_new_tokens instead"
                    if is_total
                    else f"the model's {context} positions; shorten it"
                )
            )

    @cached_property
    def may_batch(self) -> bool:
        """Whether the model gives a prompt the same answer beside others."""
        if any(self[name] for name in _ASSISTED):  # transformers refuses a batch with these
            return False
        model = self.prompter.model
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        is_usual = self.prompter.is_encoder_decoder or takes_positions
        return _TAKES_BATCHES.get(model.config.model_type, is_usual)

    def may_pad(self, prompt: Prompt) -> bool:
        """Whether these options give the prompt the same answer when it is padded."""
        # These count or read the padding, and prompt tuning gives it positions.
        is_seen = (
            self["min_length"]
            or self["no_repeat_ngram_size"]
            or (prompt.load and self["repetition_penalty"] not in (None, 1))
            or self.prompter.has_learned_prompt
        )
        # With LongRoPE, a batch's last position chooses the frequencies for all of its rows.
        switch = getattr(self.decoder_config, "original_max_position_embeddings", None)
        is_long = switch and len(prompt.ids) + self.room(prompt) > switch
        # A longer prompt beside it would leave it less room, and another beam might then win.
        is_tight = self["num_beams"] > 1 and self.room(prompt) < self.limit(prompt)
        return self.prompter.is_encoder_decoder or not (is_seen or is_long or is_tight)

    def for_batch(self, prompt: Prompt, room: int) -> dict[str, Any]:
        """The keywords for prompts that start as this one does."""
        keywords = self._start(prompt) | self._keywords
        keywords |= {"max_new_tokens": room, "max_length": None}
        if self.prompter.takes_language and not self._config.max_new_tokens:
            # To such a model both mean the same, and it logs a warning for the first.
            keywords |= {"max_new_tokens": None, "max_length": room}
        if least := self["min_new_tokens"]:
            keywords["min_new_tokens"] = min(least, room)
        return keywords

    def _start(self, prompt: Prompt) -> dict[str, Any]:
        """A language that the user has forced takes the place of the labels'."""
        is_forced = self._keywords.get("forced_bos_token_id") is not None
        return {} if is_forced else dict(prompt.start)


def limits_of(config: Any) -> tuple[int | None, int | None]:
    """The `max_new_tokens` and the `max_length` that a model's `generation_config` states."""
    is_stated = config.max_length != TRANSFORMERS_DEFAULT_LENGTH
    return config.max_new_tokens, config.max_length if is_stated else None


def _check_names(model: Any, keywords: Mapping[str, Any]) -> None:
    from transformers import GenerationMixin

    known = _config_fields() | {"tokenizer", "assistant_tokenizer", "trust_remote_code"}
    for function in (GenerationMixin.generate, model.generate, model.forward):
        known |= set(inspect.signature(function).parameters)
    for name, value in keywords.items():
        if name not in known:
            close = get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{name} is no keyword of transformers' generate{hint}")
        if name in ONE_TEXT and value not in (None, ONE_TEXT[name]):
            raise ValueError(
                f"{name} is {value!r}, but each prompt gets one text; for several samples, repeat "
                "the prompt"
            )
