"""From prompts to answers."""

import inspect
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist

from torchbertscore.distributed import Ranks
from torchbertscore.encoder.device import is_out_of_memory, release_memory
from torchbertscore.entry_points import uncompiled
from torchbertscore.hf.borrowing import as_forward, evaluating, is_sharded, unwrapped
from torchbertscore.hf.prompting import Prompter
from torchbertscore.inputs import Texts, check_prompts
from torchbertscore.notices import progress_bar, warn
from torchbertscore.settings import check_count

Ids = list[int]

_BATCH_SIZE = 16
_DEFAULT_LIMIT = 256  # new tokens. transformers' own 20 would cut most answers short
# These take the place of the model's `generation_config`, which often samples or searches beams.
_DEFAULTS = {"do_sample": False, "num_beams": 1, "use_cache": True}
_FIXED = {"num_return_sequences": 1, "return_dict_in_generate": False}


@uncompiled
def generate(
    model: Any,
    tokenizer: Any,
    prompts: Texts,
    *,
    batch_size: int = _BATCH_SIZE,
    progress: bool | None = None,
    **generation: Any,
) -> list[str]:
    """Each prompt's answer alone, as text, in the prompts' order.

    The model's mode, the tokenizer and the random generators are left as they were. So two calls
    in a row draw the same samples: for several, repeat the prompt within one call. Under FSDP and
    ZeRO-3 every rank must call it, each with any number of prompts.

    Args:
        model: A decoder-only or encoder-decoder model of transformers. It may be inside PEFT, DDP,
            FSDP, DeepSpeed or `torch.compile`.
        tokenizer: The model's tokenizer. Its chat template is applied to chats.
        prompts: Texts, chats, or lists of token ids without padding.
        batch_size: How many prompts of similar length run together. It is halved if they run out
            of memory.
        progress: Whether to show a progress bar. By default long work does, on a terminal.
        **generation: The keywords of transformers' `generate`. The defaults are greedy decoding,
            and 256 new tokens with a warning if they cut an answer short.
    """
    generator = Generator(model, tokenizer, batch_size=batch_size, progress=progress, **generation)
    ids = []
    for index, prompt in enumerate(check_prompts(prompts)):
        ids.append(generator.prompter.encode(prompt, f"prompts[{index}]"))
        generator.check(ids[-1], f"prompts[{index}]")
    answers = generator.answer(ids)
    if message := generator.cut_warning(answers):
        warn(message)
    return [text for text, _ in answers]


class Generator:
    """A model with checked options for generating."""

    def __init__(
        self, model: Any, tokenizer: Any, *, batch_size: int, progress: bool | None, **options: Any
    ) -> None:
        self._model = model = unwrapped(model)
        self._batch_size, self._progress = check_count("batch_size", batch_size, least=1), progress
        options = _checked(model, options)
        self.prompter = prompter = Prompter(model, tokenizer, options.get("eos_token_id"))
        self.default_limit = _DEFAULT_LIMIT
        self._limit, self._total = (
            None if options.get(name) is None else check_count(name, options[name], least=1)
            for name in ("max_new_tokens", "max_length")
        )
        self._total = None if self._limit else self._total  # as in transformers
        if not (self._limit or self._total):
            self._limit = model.generation_config.max_new_tokens
        config = getattr(model.config, "text_config", model.config)
        self._context: int = getattr(config, "max_position_embeddings", 0) or 0
        if prompter.stop_ids:  # finished rows are filled with a stop, so `decode` cuts there too
            options |= {"eos_token_id": prompter.stop_ids, "pad_token_id": prompter.stop_ids[0]}
        if options.get("stop_strings") or getattr(model.generation_config, "stop_strings", None):
            options["tokenizer"] = prompter.tokenizer
        self._options = _DEFAULTS | options | _FIXED | {"max_length": None}
        # `min_length` counts padding, and prompt tuning gives it positions.
        self._may_pad = prompter.is_encoder_decoder or not (
            options.get("min_length", model.generation_config.min_length)
            or getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        )

    def check(self, ids: Ids, where: str) -> None:
        """Raise if the model cannot answer this prompt."""
        if not ids:
            raise ValueError(f"{where} is empty, so the model has nothing to continue")
        if self._room(ids) < 1 or 0 < self._context < len(ids):
            is_total = self._total is not None and len(ids) >= self._total
            raise ValueError(
                f"{where} has {len(ids)} tokens, which leaves no room for an answer within "
                + (
                    f"max_length={self._total}; pass max_new_tokens instead"
                    if is_total
                    else f"the model's {self._context} positions; shorten it"
                )
            )

    def _room(self, prompt: Ids) -> int:
        """The most tokens that this prompt's answer may have."""
        used = 1 if self.prompter.is_encoder_decoder else len(prompt)
        room = self._total - used if self._total else self._limit or self.default_limit
        return min(room, self._context - used) if self._context > 0 else room

    def answer(self, prompts: Sequence[Ids]) -> list[tuple[str, bool]]:
        """Each prompt's answer, and whether the model ended it."""
        answers: dict[int, tuple[str, bool]] = {}
        # The longest come first, so that a lack of memory shows at once.
        waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        in_step = is_sharded(self._model) and dist.get_world_size() > 1
        ranks = Ranks.of(self._model.device) if in_step else Ranks()
        bar = progress_bar(len(prompts), self._progress, "Generating", "prompt")
        with evaluating(self._model), bar as advance:
            while any(ranks.gather(lambda: bool(waiting))):
                batch = self._next_batch([prompts[row] for row in waiting[: self._batch_size]])
                if not batch:  # the other ranks still need this one's part of the weights
                    self._run([[0]], 1, in_step)
                elif (outputs := self._run_or_halve(batch, in_step)) is not None:
                    answers.update(zip(waiting, map(self.prompter.decode, outputs), strict=False))
                    del waiting[: len(batch)]
                    advance(len(batch))
        return [answers[row] for row in range(len(prompts))]

    def try_out(self, prompt: Ids) -> None:
        """Generate one token, so that transformers raises whatever it has against the options."""
        with evaluating(self._model):
            self._run([prompt], 1, in_step=False)

    def cut_warning(self, answers: Sequence[tuple[str, bool]]) -> str | None:
        """What to say if a limit that the user did not choose has cut answers short."""
        count = sum(not has_ended for _, has_ended in answers)
        if not count or self._limit or self._total:
            return None
        return (
            f"{count} of {len(answers)} answers had not ended within {self.default_limit} tokens, "
            "and were cut; choose the limit with max_new_tokens"
        )

    def _next_batch(self, prompts: list[Ids]) -> list[Ids]:
        """The first of these, as long as each gets the answer that it would get alone."""
        kind = self._room if self._may_pad else len
        return list(takewhile(lambda prompt: kind(prompt) == kind(prompts[0]), prompts))

    def _run_or_halve(self, batch: list[Ids], in_step: bool) -> list[Ids] | None:
        try:
            return self._run(batch, self._room(batch[0]), in_step)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if in_step or len(batch) == 1:  # the other ranks are inside a collective by now
                advice = "batch_size" if len(batch) > 1 else "max_new_tokens, or shorten it"
                error.add_note(f"In generating for a prompt of {len(batch[0])} tokens.")
                error.add_note(f"Lower {advice}.")
                raise
        release_memory(self._model.device)  # out here, since the error's frames held the tensors
        self._batch_size = len(batch) // 2
        return None

    def _run(self, batch: list[Ids], room: int, in_step: bool) -> list[Ids]:
        """The ids that the model adds to each prompt. The first prompt is the longest."""
        width, is_encoder_decoder = len(batch[0]), self.prompter.is_encoder_decoder
        ids, mask = [], []
        for prompt in batch:
            ones, gap = [1] * len(prompt), width - len(prompt)
            if is_encoder_decoder:  # not every encoder can start at a later position
                ids.append(prompt + [self.prompter.tokenizer.pad_token_id or 0] * gap)
                mask.append(ones + [0] * gap)
            else:  # `repetition_penalty` sees the padding, so it must hold no new token
                ids.append(prompt[:1] * gap + prompt)
                mask.append([0] * gap + ones)
        options = {"synced_gpus": in_step} | self._options | {"max_new_tokens": room}
        if least := options.get("min_new_tokens"):
            options["min_new_tokens"] = min(least, room)
        inputs = torch.tensor([ids, mask], device=self._model.device)
        options |= {"input_ids": inputs[0], "attention_mask": inputs[1]}
        output = as_forward(self._model, lambda: self._model.generate(**options))
        return list(output[:, 1 if is_encoder_decoder else width :].tolist())


def _checked(model: Any, generation: dict[str, Any]) -> dict[str, Any]:
    """The options as plain keywords, including those inside a `generation_config`."""
    from transformers import GenerationConfig, GenerationMixin

    options, config = dict(generation), generation.get("generation_config")
    options.pop("generation_config", None)
    known = {name for name in GenerationConfig().to_dict() if not name.startswith("_")}
    known.discard("transformers_version")
    if config is not None:
        options = {k: getattr(config, k) for k in config.to_diff_dict() if k in known} | options
    for function in (GenerationMixin.generate, model.forward):
        known |= set(inspect.signature(function).parameters)
    for name, value in options.items():
        if name not in known | {"tokenizer", "assistant_tokenizer", "trust_remote_code"}:
            close = get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{name} is no keyword of transformers' generate{hint}")
        if name in _FIXED and value not in (None, _FIXED[name]):
            raise ValueError(
                f"{name} is {value!r}, but each prompt gets one text; for several samples, repeat "
                "the prompt"
            )
    return options
