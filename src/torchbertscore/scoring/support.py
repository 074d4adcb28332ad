"""How far a source supports each sentence of a prediction.

Token matching picks a few sentences of the source as evidence, so that the NLI model need not read
all of it. Each sentence is embedded alone, so a source may be far longer than the encoder's limit.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.encoder.spans import Span, join
from torchbertscore.results.scores import Claim
from torchbertscore.scoring.embedder import Embedder, Rows
from torchbertscore.scoring.nli import NliModel
from torchbertscore.scoring.stream import Pair
from torchbertscore.text.phrases import phrases_of, share_in, words_of
from torchbertscore.text.sentences import split_sentences
from torchbertscore.text.tokenizer import Tokenizer, Tokens

FORMULA_VERSION = 1  # a change to any constant here, or to the splitting, needs a new one

_EVIDENCE = 4  # sentences, at most
# Most entailment probabilities are near 0 or 1, so shared word pairs order the claims among those.
# They only scale the probability, so that copying words earns a false claim nothing.
OVERLAP_WEIGHT = 0.5
_LEAST_GAIN = 1e-4  # of a mean cosine. Batching moves one by less, and must not decide a choice
_PACKS_PER_STEP = 8


@dataclass(frozen=True)
class Support:
    embedder: Embedder  # the main encoder
    nli: NliModel
    cutting: Tokenizer  # the main encoder's, with long_text="truncate"
    windowing: Tokenizer  # and with "window", which sets the limit of a source

    def refuse_long(self, source: str, index: int) -> None:
        if reason := self.windowing.refusal(source):
            raise ValueError(f"with support, sources[{index}] is read whole, but it {reason}")

    def claims_of(self, pairs: Sequence[Pair], progress: bool | None) -> list[list[Claim]]:
        """For each prediction and source, the prediction's sentences with their evidence."""
        texts = dict.fromkeys(text for pair in pairs for text in pair)
        sentences = {text: self._sentences(text) for text in texts}
        wanted: dict[str, dict[str, None]] = {}  # each source's claims, in order and each once
        for prediction, source in pairs:
            wanted.setdefault(source, {}).update(dict.fromkeys(sentences[prediction]))
        keys = [(s, claim) for s, claims in wanted.items() for claim in claims if sentences[s]]
        evidence = dict(zip(keys, self._evidence(keys, sentences), strict=True))
        premises = [(" ".join(found), claim) for (_, claim), found in evidence.items()]
        entailed = dict(zip(keys, self.nli.read(premises, progress)[0][:, 0].tolist(), strict=True))
        supports = {}
        for source, claims in wanted.items():
            for claim, overlap in zip(claims, overlaps(claims, source), strict=True):
                entailment = entailed.get((source, claim), 0.0)
                supports[source, claim] = entailment * (1 - OVERLAP_WEIGHT * (1 - overlap))
        return [
            [
                Claim(text=text, evidence=evidence.get((s, text), []), support=supports[s, text])
                for text in sentences[prediction]
            ]
            for prediction, s in pairs
        ]

    def _sentences(self, text: str) -> list[str]:
        """Those with a word in them, short enough that a claim and its evidence are never cut."""
        most = self.nli.room // (_EVIDENCE + 1) - 2  # joining sentences may add a token or two

        def fit(pieces: Sequence[str]) -> list[bool]:
            both = zip(self.cutting(pieces), self.nli.embedder.tokenizer(pieces), strict=True)
            return [not ours.truncated and nli.stop - nli.start <= most for ours, nli in both]

        return [piece for piece in split_sentences(text, fit) if any(map(str.isalnum, piece))]

    def _evidence(self, keys: list[Pair], sentences: dict[str, list[str]]) -> list[list[str]]:
        """For each source and claim, the sentences that together best cover the claim's tokens."""

        def choose(embedder: Embedder, rows: Rows) -> NDArray[np.float64]:
            chosen: list[NDArray[np.float64]] = []
            held: dict[str, Span] = {}  # the last step's sources, which the next may go on with
            for step in _steps([keys[row] for row in rows], embedder.batch_tokens):
                chosen += embedder.retry_on_oom(partial(_choose, embedder, step, sentences, held))
            return np.array(chosen)

        chosen = self.embedder.retry_on_overflow(len(keys), choose) if keys else np.empty(0)
        return [
            [sentences[source][int(place)] for place in sorted(places) if place >= 0]
            for (source, _), places in zip(keys, chosen, strict=True)
        ]


def overlaps(claims: Iterable[str], source: str) -> list[float]:
    """The share of each claim's word pairs that the source has. A lone word stands for itself."""
    words = words_of(source, marks=False)
    known = {*phrases_of(words, 1), *phrases_of(words, 2)}
    each = (words_of(claim, marks=False) for claim in claims)
    return [share_in(phrases_of(own, 2) or phrases_of(own, 1), known) for own in each]


def _steps(keys: list[Pair], tokens: int) -> Iterator[list[Pair]]:
    """Runs of sources and claims that are embedded together. Four characters stand for a token."""
    step: list[Pair] = []
    size = 0
    for source, claim in keys:
        is_next_source = not step or step[-1][0] != source
        # A long source does not count against its own claims, or each would be a step.
        if size > 4 * _PACKS_PER_STEP * tokens + (0 if is_next_source else len(source)):
            yield step
            step, size, is_next_source = [], 0, True
        step.append((source, claim))
        size += len(claim) + is_next_source * len(source)
    yield step


def _choose(
    embedder: Embedder, step: list[Pair], sentences: dict[str, list[str]], held: dict[str, Span]
) -> list[NDArray[np.float64]]:
    """For each claim, the places of its evidence, filled up with -1. NaN marks an overflow."""
    sources: dict[str, list[str]] = {}
    for source, claim in step:
        sources.setdefault(source, []).append(claim)
    of_sources = [sentence for source in sources for sentence in sentences[source]]
    tokens = embedder.tokenize([*of_sources, *(claim for _, claim in step)], {})
    spans = embedder.spans_of(tokens, held)
    embedder.cache.keep_tokens({sentence: tokens[sentence] for sentence in of_sources})
    embedder.cache.keep_spans({sentence: spans[sentence] for sentence in of_sources})
    held.clear()
    held.update({sentence: spans[sentence] for sentence in sentences[step[-1][0]]})
    chosen = []
    for source, claims in sources.items():
        slab, starts = join([spans[text] for text in sentences[source]], embedder.encoder.device)
        in_slab = starts.argsort()
        for claim in claims:
            cosines = (_content(spans[claim], tokens[claim], slab) @ slab[:, -1].T).cpu().numpy()
            best = np.empty((len(cosines), len(starts)))
            best[:, in_slab] = np.maximum.reduceat(cosines, starts[in_slab], axis=1)
            chosen.append(_cover(best))
    return chosen


def _content(span: Span, tokens: Tokens, beside: torch.Tensor) -> torch.Tensor:
    """`[tokens, width]`, without the special tokens unless there are no others."""
    rows = join([span], beside.device)[0][:, -1]
    return rows if tokens.empty else rows[tokens.start : tokens.stop]


def _cover(best: NDArray[np.float64]) -> NDArray[np.float64]:
    """Greedily, from `[claim's tokens, sentences]`: each token's best cosine in each sentence."""
    places, covered = np.full(_EVIDENCE, -1.0), np.full((len(best), 1), -1.0)
    if np.isnan(best).any():
        return np.full(_EVIDENCE, np.nan)
    for turn in range(_EVIDENCE):
        gains = (np.maximum(best, covered) - covered).mean(0)
        if gains.max() < _LEAST_GAIN:
            break
        places[turn] = place = np.argmax(gains > gains.max() - _LEAST_GAIN)
        covered = np.maximum(covered, best[:, [place]])
    return places
