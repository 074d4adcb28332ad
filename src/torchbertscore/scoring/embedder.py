"""From texts to a bank of weighted embeddings, with the retries that this can need."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntFlag
from functools import cached_property
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchbertscore.encoder.building import Recipe
from torchbertscore.encoder.device import Plan, is_out_of_memory, release_memory
from torchbertscore.encoder.encoder import Embeds, Encoder
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.sharing import shared_encoder
from torchbertscore.encoder.spans import Span
from torchbertscore.matching.bank import Bank
from torchbertscore.matching.weights import Weighting, normalized_weights
from torchbertscore.notices import Once
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.text.tokenizer import Tokenizes, Tokens
from torchbertscore.text.windows import split_windows

T = TypeVar("T")
Rows = NDArray[np.intp]

_SMALLEST_PACK = 16


class Flag(IntFlag):
    """What was unusual about a text."""

    EMPTY = 1
    TRUNCATED = 2
    MOSTLY_UNKNOWN = 4
    WEIGHTLESS = 8
    PAIR_CUT = 16  # together with its partner, it was too long for the NLI model


# As plain numbers, since arithmetic on an enum is slow.
_EMPTY, _TRUNCATED, _MOSTLY_UNKNOWN = map(int, (Flag.EMPTY, Flag.TRUNCATED, Flag.MOSTLY_UNKNOWN))


class Embedded(NamedTuple):
    bank: Bank | None  # None if every text is empty
    numbers: dict[str, int]  # each text's number in the bank. An empty text has none
    spans: dict[str, Span]
    flags: dict[str, int]


@dataclass
class Embedder:
    """A tokenizer, an encoder and a reference cache, working together on one device."""

    tokenizer: Tokenizes
    model: Recipe | Embeds  # an encoder that is given runs as it is, with nothing to fall back on
    cache: ReferenceCache
    batch_tokens: int
    offload: bool
    name: str = "the encoder"  # for messages
    _once: Once = field(default_factory=Once)
    # The embedders that stand in for this one, and how many callers keep the weights uploaded.
    _stand_ins: dict[Plan, "Embedder"] = field(default_factory=dict, init=False)
    _keepers: int = field(default=0, init=False)

    @cached_property
    def encoder(self) -> Embeds:
        return shared_encoder(self.model) if isinstance(self.model, Recipe) else self.model

    @property
    def is_loaded(self) -> bool:
        return "encoder" in vars(self) or any(e.is_loaded for e in self._stand_ins.values())

    @property
    def plan(self) -> Plan:
        """How the encoder runs, or until it is loaded, how it is meant to."""
        if isinstance(encoder := vars(self).get("encoder"), Encoder):
            return encoder.plan
        return self.model.plan if isinstance(self.model, Recipe) else Plan(self.model.device)

    @property
    def faults(self) -> list[str]:
        """Every reason so far for which work has not run as it was planned."""
        was_full = self.plan.is_accelerated and not all(p.is_accelerated for p in self._stand_ins)
        return [*self.plan.faults, *[f"the weights did not fit on {self.plan.device}"] * was_full]

    def load(self) -> None:
        """Load the encoder and prove it on its device, without leaving anything there."""
        self._or_on_cpu(lambda embedder: embedder.encoder)

    @contextmanager
    def keep_weights(self) -> Iterator[None]:
        """Within the block, weights that a call has uploaded stay on the device."""
        with self.cache.lock:
            self._keepers += 1
        try:
            yield
        finally:
            with self.cache.lock:
                self._keepers -= 1
                encoder = vars(self).get("encoder")
                if self.offload and not self._keepers and isinstance(encoder, Encoder):
                    encoder.offload()

    def _stand_in(self, plan: Plan) -> "Embedder":
        """A fallback with another plan. It gets no cache, since ours may hold an overflow."""
        if not isinstance(self.model, Recipe) or plan == self.plan:
            return self
        if plan not in self._stand_ins:
            model = replace(self.model, plan=replace(plan, faults=()))
            self._stand_ins[plan] = replace(self, model=model, cache=ReferenceCache(0, False))
        return self._stand_ins[plan]

    def tokenize(self, texts: Iterable[str], known: Mapping[str, Tokens]) -> dict[str, Tokens]:
        """Each distinct text's tokens. Those in `known` or the cache are not made again."""
        found = {text: known.get(text) or self.cache.tokens.get(text) for text in texts}
        missing = [text for text, tokens in found.items() if tokens is None]
        made = dict(zip(missing, self.tokenizer(missing), strict=True)) if missing else {}
        return {text: tokens or made[text] for text, tokens in found.items()}

    def embed(
        self, texts: Mapping[str, Tokens], weighting: Weighting, known: Mapping[str, Span]
    ) -> Embedded:
        """Embed and weigh the texts. Spans in `known` or the cache are not made again."""
        flags = {text: _flags_of(tokens) for text, tokens in texts.items()}
        real = {text: tokens for text, tokens in texts.items() if not flags[text] & _EMPTY}
        if not real:
            return Embedded(None, {}, {}, flags)
        spans = self.spans_of(real, known)
        weights, weightless = normalized_weights(list(real.values()), weighting)
        for text in compress(real, weightless.tolist()):
            flags[text] |= Flag.WEIGHTLESS.value
        bank = Bank.of(list(spans.values()), weights, self.encoder.device)
        return Embedded(bank, {text: number for number, text in enumerate(real)}, spans, flags)

    def spans_of(self, texts: Mapping[str, Tokens], known: Mapping[str, Span]) -> dict[str, Span]:
        cached = self.cache.spans
        found = {text: cached.get(text) or known.get(text) for text in texts}
        made = iter(self._encode([texts[text] for text, span in found.items() if span is None]))
        return {text: span or next(made) for text, span in found.items()}

    def _encode(self, texts: Sequence[Tokens]) -> list[Span]:
        limit, inputs = self.tokenizer.max_length, [text.ids for text in texts]
        if max(map(len, inputs), default=0) <= limit:
            return self.encoder.embed(inputs, self.batch_tokens)
        short = [ids for ids in inputs if len(ids) <= limit]
        outputs = iter(self.encoder.embed(short, self.batch_tokens))
        return [next(outputs) if len(t.ids) <= limit else self._in_windows(t) for t in texts]

    def _in_windows(self, text: Tokens) -> Span:
        """A pack of windows at a time, so that only the rows that are used stay in memory."""
        limit, slab, filled = self.tokenizer.max_length, None, 0
        windows = split_windows(text, limit, self.encoder.causal)
        at_once = max(1, self.batch_tokens // limit)
        for first in range(0, len(windows), at_once):
            some = windows[first : first + at_once]
            spans = self.encoder.embed([window.ids for window in some], self.batch_tokens)
            if slab is None:
                slab = spans[0].slab.new_empty(len(text.ids), *spans[0].slab.shape[1:])
            for (_, start, stop), span in zip(some, spans, strict=True):
                slab[filled : filled + stop - start] = span.rows[start:stop]
                filled += stop - start
        assert slab is not None
        return Span(slab, 0, filled)

    def retry_on_overflow(
        self, count: int, work: Callable[["Embedder", Rows], NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        """Run `work` on rows 0 to `count`, and again in float32 on those that came out as NaN."""
        values = self.run(work, np.arange(count))
        overflowed = np.flatnonzero(np.isnan(values).any(tuple(range(1, values.ndim))))
        if len(overflowed):
            exact = self._stand_in(self.plan.in_float32("a lower dtype overflowed"))
            values[overflowed] = exact.run(work, overflowed)
        if np.isnan(values).any():
            raise ValueError("the encoder gives NaN even in float32; its weights must be damaged")
        return values

    def run(self, work: Callable[["Embedder", Rows], T], rows: Rows) -> T:
        """Run `work` with the encoder on its device, apart from the trainer's global settings."""
        return self._or_on_cpu(lambda embedder: embedder.run_on_device(work, rows))

    def run_on_device(self, work: Callable[["Embedder", Rows], T], rows: Rows) -> T:
        with self.cache.lock:  # one thread at a time changes the cache and the size of a pack
            batch_tokens, offload = self.batch_tokens, self.offload and not self._keepers
            try:
                with isolated(self.encoder.device), self.encoder.resident(offload):
                    return work(self, rows)
            finally:
                self.batch_tokens = batch_tokens  # the next call may find more memory free

    def _or_on_cpu(self, work: Callable[["Embedder"], T]) -> T:
        """Run `work`, on the CPU if the device is too full. The next call tries it again."""
        try:
            result = work(self)
        except RuntimeError as error:
            has_way_out = self.plan.is_accelerated and isinstance(self.model, Recipe)
            if not (has_way_out and is_out_of_memory(error)):
                raise
        else:
            self.warn_of_faults()
            return result
        if isinstance(encoder := vars(self).get("encoder"), Encoder):
            encoder.offload()
        release_memory(self.plan.device)  # outside the handler, whose traceback holds tensors
        self._once.warn(
            "full",
            f"{self.name} does not fit into the free memory of {self.plan.device}, so it runs on "
            "the CPU until it does. The scores are right, but take far longer. Free some memory, "
            "take a smaller model, or name another GPU as device",
        )
        return work(self._stand_in(self.plan.on_cpu(f"{self.plan.device} was full")))

    def warn_of_faults(self) -> None:
        if faults := self.plan.faults:
            self._once.warn(
                "; ".join(faults),
                f"{self.name} failed its check at load: {'; then '.join(faults)}. It has stepped "
                f"down to {self.plan.summary}, which is right but slower. `torchbertscore check` "
                "gives the details for a bug report",
            )

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Run `work`, and again with half the pack each time that memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.batch_tokens <= _SMALLEST_PACK:
                    raise
            # Outside the handler, whose traceback still holds the failed pack's tensors.
            self.batch_tokens //= 2
            release_memory(self.encoder.device)


def _flags_of(tokens: Tokens) -> int:
    _, start, stop, truncated, mostly_unknown = tokens
    return _EMPTY * (start == stop) | _TRUNCATED * truncated | _MOSTLY_UNKNOWN * mostly_unknown
