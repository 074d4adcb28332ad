"""From prompts to answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from torchbertscore.distributed import Ranks
from torchbertscore.encoder import is_out_of_memory, release_memory
from torchbertscore.hf import borrowing
from torchbertscore.hf.batching import Queue
from torchbertscore.hf.options import Options, merge_options
from torchbertscore.hf.prompting import DEFAULT_LIMIT, Prompt, Prompter
from torchbertscore.hf.questions import Reader
from torchbertscore.hf.rows import Rows
from torchbertscore.inputs import Texts, check_rows
from torchbertscore.notices import progress_bar, warn
from torchbertscore.scoring.keywords import uncompiled
from torchbertscore.settings import check_count
from torchbertscore.text.chat import without_reasoning

Prompts = dict[int, Prompt]  # by row

_BATCH_SIZE = 16
_FIRST_LIMIT = 32  # new tokens, in the first try at a row with a short reference
_REASONING_LIMIT = 4096  # tokens that a reasoning block may add to a default limit
SHARDED_MEDIA = (
    "images and speech are not supported under FSDP and ZeRO-3, where all ranks must run the same "
    "layers in step; evaluate the checkpoints with hf.generate on a model that is not sharded"
)


@uncompiled
def generate(
    model: Any,
    tokenizer: Any,
    prompts: Texts | Mapping[str, Any],
    *,
    batch_size: int = _BATCH_SIZE,
    progress: bool | None = None,
    **generation: Any,
) -> list[str]:
    """Each prompt's answer alone, as text, in the prompts' order.

    The model, the tokenizer and the random generators are left as they were. Each call that
    samples still draws new samples. Under FSDP and ZeRO-3 every rank must call it, each with any
    number of prompts.

    Args:
        model: A decoder-only or encoder-decoder model of transformers. It may be inside PEFT, DDP,
            FSDP, DeepSpeed or `torch.compile`.
        tokenizer: The model's tokenizer, or for images and speech its processor. Its chat template
            is applied to chats.
        prompts: Texts, chats, lists of token ids without padding, or the rows that `attach` takes,
            such as features of speech or chats with images. Rows need no answer, and may come as a
            data set or as one collated batch.
        batch_size: How many prompts of similar length run together. It is halved if they run out
            of memory.
        progress: Whether to show a progress bar. By default long work does, on a terminal.
        **generation: The keywords of transformers' `generate`. Decoding is greedy by default. If
            neither these nor the model set a limit, an answer may have 1,024 tokens, and 4,096
            more if it reasons first.
    """
    generator = Generator(model, tokenizer, batch_size=batch_size, progress=progress, **generation)
    read = Reader(generator.prompter).prompts(Rows(_as_rows(prompts), "prompts"))
    for row, prompt in enumerate(read):
        generator.options.check(prompt, f"prompts[{row}]")
    answers = generator.answer(dict(enumerate(read)))
    if message := generator.cut_warning(list(answers.values())):
        warn(message)
    return [answers[row].text for row in range(len(read))]


def _as_rows(prompts: Any) -> Any:
    """Something with a row for each prompt. A data set stays one, so its media are not loaded."""
    if isinstance(prompts, torch.Tensor):
        if not prompts.is_floating_point():
            raise TypeError("prompts is a tensor, whose padding is unknown; pass lists of ids")
        return list(prompts)
    if isinstance(prompts, Mapping):
        columns = {name: column for name, column in prompts.items() if column is not None}
        is_batch = all(hasattr(c, "__len__") and not isinstance(c, str) for c in columns.values())
        if not is_batch or len({len(column) for column in columns.values()}) != 1:
            raise TypeError(
                "prompts is a dict, but no batch with an entry for each row in every column; put a "
                "single row in a list"
            )
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, cells, strict=True)) for cells in rows]
    is_indexed_only = hasattr(prompts, "__getitem__") and not isinstance(prompts, Iterable)
    if (
        is_indexed_only
        or isinstance(prompts, torch.utils.data.Dataset)
        or hasattr(prompts, "features")
    ):
        return prompts
    return check_rows(prompts, "prompts")


@dataclass(frozen=True)
class Answer:
    text: str
    is_cut: bool  # a limit ended it, and not the model
    room: int  # the most tokens that it could have had
    opening: str = ""  # if it was cut, the tag with which its prompt opened a reasoning block

    @property
    def reasons(self) -> bool:
        return without_reasoning(self.opening + self.text) != self.opening + self.text


class Generator:
    """A model with checked options. In a batch, each prompt gets the answer that it gets alone."""

    def __init__(
        self, model: Any, tokenizer: Any, *, batch_size: int, progress: bool | None, **options: Any
    ) -> None:
        self._model = borrowing.unwrapped(model)
        self._batch_size, self._progress = check_count("batch_size", batch_size, least=1), progress
        options = merge_options(options)
        self.prompter = Prompter(self._model, tokenizer, options.get("eos_token_id"))
        self.options = Options(self.prompter, options)
        self._is_sharded = borrowing.is_sharded(self._model) and dist.get_world_size() > 1

    def answer(self, prompts: Prompts, memory: int | None = None) -> dict[int, Answer]:
        """Each prompt's answer. One that was cut with less room than it may have is tried again.

        Given the bytes of `memory` that are free, batches may grow beyond `batch_size`. A sharded
        model's never do, since it can't try again if the estimate was wrong.
        """
        model = self._model
        memory = None if self._is_sharded else memory
        ranks = Ranks.of(model.device) if self._is_sharded else Ranks()
        if self._is_sharded and any(ranks.gather(lambda: any(p.load for p in prompts.values()))):
            raise ValueError(SHARDED_MEDIA)
        with borrowing.evaluating(model):
            if self.options.samples:
                borrowing.seed_sampling(model)
            answers: dict[int, Answer] = {}
            waiting = {row: self._first_try(prompt) for row, prompt in prompts.items()}
            while any(ranks.gather(partial(bool, waiting))):
                answers |= self._answer_in_batches(waiting, ranks, memory)
                again = {row: self._next_try(waiting[row], answers[row]) for row in waiting}
                waiting = {row: prompt for row, prompt in again.items() if prompt}
            return answers

    def try_out(self, prompt: Prompt) -> None:
        """Generate one token, so that transformers raises whatever it has against the options."""
        with borrowing.evaluating(self._model):
            self._run([prompt], 1)

    def cut_warning(self, answers: Sequence[Answer]) -> str | None:
        """What to say if a limit that the user did not choose has cut answers short."""
        rooms = [answer.room for answer in answers if answer.is_cut]
        if not rooms or self.options.is_limit_given:
            return None
        return (
            f"{len(rooms)} of {len(answers)} answers had not ended within {min(rooms)} tokens, so "
            "they count as runaways, and were cut. That is where an answer ends by default, or by "
            "the model's own limit or context; max_new_tokens sets another limit"
        )

    def _first_try(self, prompt: Prompt) -> Prompt:
        """Less room allows larger batches, and changes no greedy answer that ends within it."""
        if prompt.expected and not self.options.samples and self.options["num_beams"] == 1:
            return replace(prompt, limit=_doubled(_FIRST_LIMIT, 2 * prompt.expected))
        return replace(prompt, limit=_default_limit(prompt))

    def _next_try(self, prompt: Prompt, answer: Answer) -> Prompt | None:
        """The prompt with its whole limit, if its answer was cut short of that."""
        limit = _default_limit(prompt) + (_REASONING_LIMIT if answer.reasons else 0)
        whole, room = replace(prompt, limit=max(limit, prompt.limit)), self.options.room
        if not answer.is_cut or room(whole) <= answer.room:
            return None
        # A batch has the room that its longest prompt leaves. Only without padding is there more.
        return replace(whole, may_pad=room(whole) > room(prompt))

    def _answer_in_batches(
        self, prompts: Prompts, ranks: Ranks, memory: int | None
    ) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        queue = Queue(prompts, self.options, self._batch_size, memory)
        shown = self._progress if prompts else False
        with progress_bar(len(prompts), shown, "Generating", "prompt") as advance:
            while any(ranks.gather(lambda: bool(queue.rows))):
                if not (batch := queue.next_batch()):
                    self._run([Prompt([0])], 1)  # the other ranks need this one's weights
                elif (found := self._run_if_it_fits(batch)) is None:
                    queue.halve(batch)
                else:
                    answers.update(zip(queue.rows, found, strict=False))
                    del queue.rows[: len(batch)]
                    advance(len(batch))
        return answers

    def _run_if_it_fits(self, batch: list[Prompt]) -> list[Answer] | None:
        try:
            return self._run(batch, min(map(self.options.room, batch)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if self._is_sharded or len(batch) == 1:  # the other ranks are inside a collective
                advice = "batch_size" if len(batch) > 1 else "max_new_tokens, or shorten it"
                error.add_note(f"In generating for a prompt of {len(batch[0].ids)} tokens.")
                error.add_note(f"Lower {advice}.")
                raise
        release_memory(self._model.device)  # out here, since the error's frames held the tensors
        return None

    def _run(self, batch: Sequence[Prompt], room: int) -> list[Answer]:
        model, base = self._model, self.prompter.model
        keywords = self.options.for_batch(batch[0], room)
        keywords.setdefault("synced_gpus", self._is_sharded)
        if isinstance(start := keywords.get("decoder_input_ids"), tuple):
            keywords["decoder_input_ids"] = torch.tensor([start] * len(batch), device=model.device)
        for name, value in self.prompter.inputs(batch).items():
            if isinstance(value, torch.Tensor):
                value = value.to(model.device, base.dtype if value.is_floating_point() else None)
            keywords[name] = value
        with borrowing.module_state_kept(model):  # training and later batches must not see it
            output = borrowing.as_forward(model, lambda: model.generate(**keywords))
        width = keywords["input_ids"].shape[1] if "input_ids" in keywords else 0
        rows = output[:, self.options.answer_start(batch[0], width) :].tolist()
        return [self._answer(prompt, ids, room) for prompt, ids in zip(batch, rows, strict=True)]

    def _answer(self, prompt: Prompt, ids: list[int], room: int) -> Answer:
        text, end = self.prompter.decode(ids)
        if end is None:
            is_cut = len(ids) >= room
        else:  # BART and others put an end token in the last place, whatever the model says
            is_cut = end == room - 1 and self.options["forced_eos_token_id"] is not None
        return Answer(text, is_cut, room, self.prompter.opened_reasoning(prompt) if is_cut else "")


def _default_limit(prompt: Prompt) -> int:
    """It lies so far past the reference that only a runaway answer meets it."""
    return _doubled(DEFAULT_LIMIT, 4 * prompt.expected)


def _doubled(limit: int, needed: int) -> int:
    """Limits double, so that few differ, and rows can share a batch."""
    while limit < needed:
        limit *= 2
    return limit
