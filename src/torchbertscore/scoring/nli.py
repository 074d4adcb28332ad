"""Running a natural-language-inference (NLI) model on pairs of texts, with a cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.encoder import FAMILIES, ModelFiles, upload
from torchbertscore.io.formats import digest
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.pairs import Pair, blocks_of
from torchbertscore.text.tokenizer import SECOND_TYPE, Ids

_CHARACTERS_PER_BLOCK = 2**18  # tokenized and sorted by length together


def label_columns(files: ModelFiles, labels: Sequence[str], origin: str) -> list[int]:
    """Where the model's output has these labels. It refuses a model that is no NLI model."""
    columns = {str(label).lower(): int(k) for k, label in files.config.id2label.items()}
    if not set(labels) <= columns.keys():
        raise ValueError(
            f"{origin}, whose labels are {list(columns)[:6]}; expected an NLI model, "
            f"with {' and '.join(map(repr, labels))} in its config's id2label"
        )
    if files.family.head is None:
        known = ", ".join(kind for kind, family in FAMILIES.items() if family.head)
        raise ValueError(
            f"{origin}, a {files.config.model_type} model; the check runs on these "
            f"families: {known}"
        )
    return [columns[label] for label in labels]


@dataclass(frozen=True, kw_only=True)
class NliModel(Embedder):
    """Its encoder gives each label's probability, and it keeps them in the main encoder's cache."""

    name: str
    files: ModelFiles
    columns: list[int]  # of the labels that are wanted
    windows: bool  # whether a long pair is read whole, or else cut

    @cached_property
    def identity(self) -> str:
        """For the signature."""
        files = self.files
        parts = [files.checksum, files.config_digest, files.tokenizer_digest]
        # 0.2.0 ignored token types and other activations, so its scores with these differ.
        if self._second_type_from is not None:
            parts.append("token types")
        if (activation := getattr(files.config, "pooler_hidden_act", "gelu")) != "gelu":
            parts.append(activation)
        name = files.folder.name if files.is_local else self.name
        return f"{name},{digest([*parts, self.columns])[:8]}"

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
        stored = zip(keys, self.cache.find_scores(list(keys.values())), strict=True)
        records = {pair: record for pair, record in stored if record}
        new = [pair for pair in keys if pair not in records]
        records.update(zip(new, map(bytes, self.run(_classify, new, progress)), strict=True))
        self.cache.keep_scores({key: records[pair] for pair, key in keys.items()})
        found = np.frombuffer(b"".join(records[pair] for pair in pairs))
        found = found.reshape(-1, len(self.columns) + 1)
        return found[:, :-1], found[:, -1] > 0

    def inputs(self, a: Ids, b: Ids) -> list[Ids]:
        """The model's input for two texts, or one for each window if they are too long together.

        The windows lie evenly over each text, so that both are read at the same stage.
        """
        room, lengths = self.room, np.array([len(a), len(b)])
        # Each has at least half of the room, and may take what the other leaves.
        sizes = np.minimum(lengths, np.maximum(room // 2, room - lengths[::-1]))
        count = int(np.ceil(lengths / sizes.clip(min=1)).max(initial=1)) if self.windows else 1
        vocabulary, second, inputs = self.files.vocabulary, self._second_type_from, []
        for i, j in np.linspace(0, lengths - sizes, count, dtype=int):
            first = np.r_[vocabulary.prefix, a[i : i + sizes[0]]]
            ids = np.r_[first, vocabulary.separator, b[j : j + sizes[1]], vocabulary.suffix]
            inputs.append(ids.astype(np.int64))
            if second is not None:
                inputs[-1][len(first) + second :] += SECOND_TYPE
        return inputs


def _classify(nli: NliModel, pairs: list[Pair]) -> Iterator[Tensor]:
    """A row for each pair: its labels' probabilities, as the mean of its windows, then 1 if cut."""
    for block in blocks_of(pairs, _CHARACTERS_PER_BLOCK):
        texts = list(set(chain.from_iterable(block)))
        ids = {k: t.ids[t.start : t.stop] for k, t in zip(texts, nli.tokenizer(texts), strict=True)}
        inputs = [nli.inputs(ids[a], ids[b]) for a, b in block]
        spans = nli.encoder.network.embed(list(chain.from_iterable(inputs)), nli.batch_tokens)
        found = torch.cat([span.rows for span in spans])[:, 0]
        if len(found) > len(block):
            found = torch.stack([own.mean(0) for own in found.split(list(map(len, inputs)))])
        was_cut = [not nli.windows and len(ids[a]) + len(ids[b]) > nli.room for a, b in block]
        cut = upload(np.array(was_cut, np.float32), found.device)
        yield torch.stack([*(found[:, column] for column in nli.columns), cut], 1)
