"""The check by a natural-language-inference (NLI) model, and `checked_f1`.

After Chen and Eger's MENLI (TACL 2023), which mixes a similarity score with entailment.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.encoder.families import FAMILIES
from torchbertscore.encoder.location import checksum, is_folder
from torchbertscore.encoder.source import Source, open_source
from torchbertscore.io.formats import digest
from torchbertscore.notices import Advance
from torchbertscore.scoring.embedder import Embedder, Flag, Rows
from torchbertscore.scoring.stream import Pair, blocks_of
from torchbertscore.settings import Settings
from torchbertscore.text.tokenizer import Ids, Tokenizer

FORMULA_VERSION = 1

_CHARACTERS_PER_BLOCK = 2**17  # tokenized and sorted by length together


def checked_f1(
    rescaled_f1: NDArray[np.float64],
    entailment: NDArray[np.float64],
    contradiction: NDArray[np.float64],
) -> NDArray[np.float64]:
    """From 0 to 1. A change here needs a new `FORMULA_VERSION`."""
    z = rescaled_f1.clip(0, 1)
    lowered: NDArray[np.float64] = z - contradiction * np.maximum(z - 0.5, 0)
    return 0.85 * lowered + 0.15 * entailment


def open_nli(settings: Settings) -> Source:
    """Find the model that the setting `entailment` names, and refuse one that is no NLI model."""
    name = str(settings.entailment)
    source = open_source(replace(settings, model=name, known_as=None, revision=None))
    _label_columns(source, name)
    if source.family.head is None:
        known = ", ".join(kind for kind, family in FAMILIES.items() if family.head)
        raise ValueError(
            f"entailment is {name!r}, a {source.config.model_type} model; the check runs on these "
            f"families: {known}"
        )
    return source


def _label_columns(source: Source, name: str) -> list[int]:
    labels = {str(label).lower(): int(k) for k, label in source.config.id2label.items()}
    if not {"entailment", "contradiction"} <= labels.keys():
        raise ValueError(
            f"entailment is {name!r}, whose labels are {list(labels)[:6]}; expected an NLI model, "
            "with 'entailment' and 'contradiction' in its config's id2label"
        )
    return [labels["entailment"], labels["contradiction"]]


@dataclass(frozen=True)
class Checker:
    """An NLI model, which reads each pair in both orders."""

    name: str
    source: Source
    embedder: Embedder  # whose encoder gives each label's probability

    @staticmethod
    def tokenizer_for(source: Source) -> Tokenizer:
        """As transformers tokenizes, which is how the model was trained."""
        return Tokenizer(source.vocabulary.with_prefix_space(False), source.max_length)

    @property
    def identity(self) -> str:
        """For the signature."""
        source = self.source
        parts = [checksum(source.files), source.config_digest, source.tokenizer_digest]
        name = source.folder.name if is_folder(self.name) else self.name
        return f"{name},{digest([*parts, _label_columns(source, name)])[:8]}"

    def check(
        self, pairs: Sequence[Pair], advance: Advance
    ) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
        """Each pair's flags, after `[pairs, 2]`: entailment and contradiction.

        Entailment is the mean over both orders, and contradiction the smaller: an omission often
        reads as a contradiction in one order only.
        """
        columns, flags = _label_columns(self.source, self.name), np.zeros(len(pairs), np.uint8)

        def classify(embedder: Embedder, rows: Rows) -> NDArray[np.float64]:
            found, cut = [], []
            for block in blocks_of([pairs[row] for row in rows], _CHARACTERS_PER_BLOCK):
                inputs, was_cut = self._both_orders(block)
                found.append(embedder.retry_on_oom(partial(_probabilities, embedder, inputs)))
                cut += was_cut
                advance(len(block))
            flags[rows] = Flag.PAIR_CUT.value * np.array(cut)
            return torch.cat(found).cpu().double().numpy()[:, columns].reshape(-1, 2, 2)

        both = self.embedder.retry_on_overflow(len(pairs), classify)  # [pairs, order, label]
        return np.stack([both[:, :, 0].mean(1), both[:, :, 1].min(1)], 1), flags

    def _both_orders(self, pairs: Sequence[Pair]) -> tuple[list[Ids], list[bool]]:
        tokens = self.embedder.tokenize(chain.from_iterable(pairs), {})
        vocabulary = self.source.vocabulary
        before, between, after = vocabulary.prefix, vocabulary.separator, vocabulary.suffix
        room = self.source.max_length - len(before) - len(between) - len(after)
        inputs, cut = [], []
        for pair in pairs:
            pred, ref = (t.ids[t.start : t.stop] for t in map(tokens.__getitem__, pair))
            cut.append(len(pred) + len(ref) > room)
            # Each keeps at least half of the room, and may take what the other leaves.
            pred, ref = (a[: max(room // 2, room - len(b))] for a, b in ((pred, ref), (ref, pred)))
            for first, second in ((ref, pred), (pred, ref)):
                inputs.append(np.r_[before, first, between, second, after].astype(np.int64))
        return inputs, cut


def _probabilities(embedder: Embedder, inputs: Sequence[Ids]) -> torch.Tensor:
    spans = embedder.encoder.embed(inputs, embedder.batch_tokens)
    return torch.cat([span.rows for span in spans])[:, 0]
