"""Running a natural-language-inference (NLI) model on pairs of texts, with a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.encoder.families import FAMILIES
from torchbertscore.encoder.location import checksum, is_folder
from torchbertscore.encoder.model_files import ModelFiles, open_model
from torchbertscore.io.formats import digest
from torchbertscore.notices import progress_bar
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.scoring.embedder import Embedder, Rows
from torchbertscore.scoring.stream import Pair, blocks_of
from torchbertscore.settings import Settings
from torchbertscore.text.tokenizer import SECOND_TYPE, Ids, Tokenizer

# The labels that a model must have, by the setting that names it.
LABELS = {"entailment": ("entailment", "contradiction"), "support": ("entailment",)}

_CHARACTERS_PER_BLOCK = 2**18  # tokenized and sorted by length together


def open_nli(settings: Settings, setting: str) -> ModelFiles:
    """Find the model that a setting names, and refuse one that is no NLI model."""
    name = getattr(settings, setting)
    files = open_model(replace(settings, model=name, known_as=None, revision=None))
    if not set(LABELS[setting]) <= (labels := _columns(files)).keys():
        raise ValueError(
            f"{setting} is {name!r}, whose labels are {list(labels)[:6]}; expected an NLI model, "
            f"with {' and '.join(map(repr, LABELS[setting]))} in its config's id2label"
        )
    if files.family.head is None:
        known = ", ".join(kind for kind, family in FAMILIES.items() if family.head)
        raise ValueError(
            f"{setting} is {name!r}, a {files.config.model_type} model; the check runs on these "
            f"families: {known}"
        )
    return files


def _columns(files: ModelFiles) -> dict[str, int]:
    return {str(label).lower(): int(k) for k, label in files.config.id2label.items()}


def nli_tokenizer(files: ModelFiles) -> Tokenizer:
    """As transformers tokenizes, which is how the model was trained."""
    return Tokenizer(files.vocabulary.with_prefix_space(False), files.max_length)


@dataclass(frozen=True)
class NliModel:
    name: str
    files: ModelFiles
    labels: tuple[str, ...]
    embedder: Embedder  # whose encoder gives each label's probability
    cache: ReferenceCache  # the main encoder's, so that one budget covers both

    @cached_property
    def identity(self) -> str:
        """For the signature."""
        files = self.files
        parts = [checksum(files.states), files.config_digest, files.tokenizer_digest]
        # 0.2.0 ignored token types and other activations, so its scores with these differ.
        parts += ["token types"] * (self._second_type_from is not None)
        parts += {getattr(files.config, "pooler_hidden_act", "gelu")} - {"gelu"}
        name = files.folder.name if is_folder(self.name) else self.name
        return f"{name},{digest([*parts, self._wanted])[:8]}"

    @property
    def _wanted(self) -> list[int]:
        return [_columns(self.files)[label] for label in self.labels]

    @property
    def _second_type_from(self) -> int | None:
        """How many tokens after the first text the second token type begins, if there is one."""
        has_types = getattr(self.files.config, "type_vocab_size", 0) > 1
        return self.files.vocabulary.second_type_from if has_types else None

    @property
    def room(self) -> int:
        """How many tokens the two texts may have together."""
        vocabulary = self.files.vocabulary
        added = vocabulary.prefix + vocabulary.separator + vocabulary.suffix
        return self.files.max_length - len(added)

    def read(
        self, pairs: Sequence[Pair], progress: bool | None
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """For each premise and hypothesis: `[pairs, labels]`, and whether they had to be cut."""
        keys = {pair: (self.identity, *pair) for pair in pairs}
        records = dict(zip(keys, self.cache.find_scores(list(keys.values())), strict=True))
        if new := [pair for pair, record in records.items() if record is None]:
            records.update(zip(new, map(bytes, self._classify(new, progress)), strict=True))
        self.cache.keep_scores({keys[pair]: record or b"" for pair, record in records.items()})
        found = np.frombuffer(b"".join(records[pair] or b"" for pair in pairs))
        found = found.reshape(-1, len(self.labels) + 1)
        return found[:, :-1], found[:, -1] > 0

    def _classify(self, pairs: Sequence[Pair], progress: bool | None) -> NDArray[np.float64]:
        """A row for each pair: its labels' probabilities, then 1 if it was cut."""

        def classify(embedder: Embedder, rows: Rows) -> NDArray[np.float64]:
            found, cut = [], []
            for block in blocks_of([pairs[row] for row in rows], _CHARACTERS_PER_BLOCK):
                inputs, was_cut = self._inputs(block)
                found.append(embedder.retry_on_oom(partial(_probabilities, embedder, inputs)))
                cut += was_cut
                advance(len(block))
            return np.column_stack([torch.cat(found).cpu().double().numpy()[:, self._wanted], cut])

        with progress_bar(len(pairs), progress) as advance:
            return np.ascontiguousarray(self.embedder.retry_on_overflow(len(pairs), classify))

    def _inputs(self, pairs: Sequence[Pair]) -> tuple[list[Ids], list[bool]]:
        tokens, room = self.embedder.tokenize(chain.from_iterable(pairs), {}), self.room
        vocabulary = self.files.vocabulary
        before, between, after = vocabulary.prefix, vocabulary.separator, vocabulary.suffix
        inputs, cut, second = [], [], self._second_type_from
        for pair in pairs:
            a, b = (t.ids[t.start : t.stop] for t in map(tokens.__getitem__, pair))
            cut.append(len(a) + len(b) > room)
            # Each keeps at least half of the room, and may take what the other leaves.
            a, b = (own[: max(room // 2, room - len(other))] for own, other in ((a, b), (b, a)))
            inputs.append(np.r_[before, a, between, b, after].astype(np.int64))
            if second is not None:
                inputs[-1][len(before) + len(a) + second :] += SECOND_TYPE
        return inputs, cut


def _probabilities(embedder: Embedder, inputs: Sequence[Ids]) -> torch.Tensor:
    spans = embedder.encoder.embed(inputs, embedder.batch_tokens)
    return torch.cat([span.rows for span in spans])[:, 0]
