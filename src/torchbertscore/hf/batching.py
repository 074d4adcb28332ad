"""Which prompts run together, and how many of them."""

import heapq
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchbertscore.hf.options import Options
from torchbertscore.hf.prompting import Prompt

_STEP_WEIGHT = 8  # an answer's token needs a step of its own, so it counts as so many of a prompt's
_SCORE_BYTES = 24  # for each word of the vocabulary: a step's logits, and their working copies


def work_of(prompt: Prompt) -> int:
    """About how long this prompt's answer will take, in a prompt's tokens."""
    return len(prompt.ids) + _STEP_WEIGHT * prompt.expected


@contextmanager
def logits_watched(model: Any) -> Iterator[list[int]]:
    """Collect the bytes of each batch's logits. Compiled code and fused losses show none."""
    sizes: list[int] = []

    def watch(module: Any, inputs: Any, logits: Any) -> None:
        if not torch.compiler.is_compiling() and isinstance(logits, torch.Tensor):
            sizes.append(logits.nbytes)

    with ExitStack() as undo:
        if isinstance(head := model.get_output_embeddings(), torch.nn.Module):
            undo.callback(head.register_forward_hook(watch).remove)
        yield sizes


class Queue:
    """The prompts that wait for an answer, with the slowest first.

    A batch has `size` prompts. Given `memory`, in bytes, a batch of texts may grow to fill that
    memory, or what `size` of the longest prompts need if that is more.
    """

    def __init__(
        self, prompts: Mapping[int, Prompt], options: Options, size: int, memory: int | None
    ) -> None:
        self._prompts, self._options = prompts, options
        self._size = size if options.may_batch else 1
        self.rows = sorted(prompts, key=self._place)
        self._footprint = _Footprint(options)
        self._budget = 0
        if memory is not None and options.may_batch and self._footprint.is_known:
            texts = (prompt for prompt in prompts.values() if not prompt.load)
            needs = (self._footprint.bytes(len(text.ids), options.room(text)) for text in texts)
            self._budget = max(memory, sum(heapq.nlargest(size, needs)))

    def next_batch(self) -> list[Prompt]:
        """The first prompts that can run together. They stay in the queue."""
        batch: list[Prompt] = []
        width = 0
        for prompt in map(self._prompts.__getitem__, self.rows):
            width = max(width, len(prompt.ids))
            if batch and self._kind(prompt) != self._kind(batch[0]):
                break
            if len(batch) >= self._size and not self._may_grow(batch, prompt, width):
                break
            batch.append(prompt)
        return batch

    def halve(self, batch: list[Prompt]) -> None:
        """Keep all later batches at half the size of this one, which ran out of memory."""
        self._size, self._budget = len(batch) // 2, 0

    def _may_grow(self, batch: list[Prompt], prompt: Prompt, width: int) -> bool:
        if prompt.load:  # what an encoder of media needs is unknown
            return False
        need = (len(batch) + 1) * self._footprint.bytes(width, self._options.room(batch[0]))
        # A much quicker prompt would spend most of the batch as padding.
        return 0 < need <= self._budget and 2 * work_of(prompt) >= work_of(batch[0])

    def _kind(self, prompt: Prompt) -> tuple[Any, ...]:
        """What all prompts of a batch have in common."""
        limit, start = self._options.limit(prompt), repr(prompt.start)
        width = 0 if prompt.may_pad and self._options.may_pad(prompt) else len(prompt.ids)
        return prompt.load is None, -limit, start, -width, prompt.shapes

    def _place(self, row: int) -> tuple[Any, ...]:
        """A batch waits for its longest answer, so similar answers stand together."""
        prompt = self._prompts[row]
        if prompt.is_streamed:  # a stream keeps its order, since it can't go back
            return *self._kind(prompt)[:3], row
        return *self._kind(prompt), -work_of(prompt), row


class _Footprint:
    """An estimate of the memory that generating needs for a row, from the model's config."""

    def __init__(self, options: Options) -> None:
        model, config = options.prompter.model, options.decoder_config
        # Where layers differ, as Gemma 4's do, the config itself refuses to tell their sizes.
        is_mixed = getattr(config, "is_heterogeneous", False)
        parts = list(config.per_layer_config) if is_mixed else [config]

        def size(*names: str) -> int:
            """The largest of these fields that is a single number, or else 0."""
            values = (getattr(part, name, None) for part in parts for name in names)
            return max((value for value in values if isinstance(value, int)), default=0)

        hidden, heads, words = size("hidden_size"), size("num_attention_heads"), size("vocab_size")
        layers = size("num_hidden_layers", "num_decoder_layers", "decoder_layers")
        self.is_known = all((hidden, heads, words, layers))
        head = size("head_dim", "d_kv") or hidden // max(heads, 1)
        inner = size("intermediate_size", "d_ff", "encoder_ffn_dim") or 4 * hidden
        value, is_seq2seq = model.dtype.itemsize, options.prompter.is_encoder_decoder
        self._beams: int = options["num_beams"]
        self._per_row = _SCORE_BYTES * words
        cached = 2 * layers * (size("num_key_value_heads") or heads) * head  # keys and values
        self._per_token: int = cached * value
        self._per_prompt_token: int = (3 * inner + 4 * hidden) * value  # a layer's activations
        parameters = inspect.signature(model.forward).parameters
        if not (is_seq2seq or any(name.endswith("logits_to_keep") for name in parameters)):
            self._per_prompt_token += 8 * words  # it makes logits for the whole prompt
        # Fused attention needs only a mask. Other kinds, and T5's bias, hold each head's scores.
        is_fused = getattr(config, "_attn_implementation", "eager") != "eager" and not is_seq2seq
        self._per_pair = 8 if is_fused else 12 * heads

    def bytes(self, width: int, room: int) -> int:
        """For a prompt that is padded to `width` tokens, and an answer of `room`."""
        reading = width * (self._per_prompt_token + width * self._per_pair)
        answering = room * self._per_token  # by then, the prompt's activations are freed
        return self._beams * (self._per_row + width * self._per_token + max(reading, answering))
