"""How far a source supports each sentence of a prediction.

Token matching picks a few sentences of the source as evidence, so that the NLI model need not read
all of it. Each sentence is embedded alone, so a source may be far longer than the encoder's limit.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from torchbertscore.measures.base import ExtraMeasure, Share
from torchbertscore.text.prose import claims_in, phrases_of, sentences_in, share_in, words_of

if TYPE_CHECKING:
    from torchbertscore.encoder import Span
    from torchbertscore.results.scores import Scores
    from torchbertscore.scoring.embedder import Embedder
    from torchbertscore.scoring.engine import Engine
    from torchbertscore.text.tokenizer import Tokenizer

_FORMULA_VERSION = 2  # a change to any constant here, or to the splitting, needs a new one

_EVIDENCE = 4  # sentences, at most
# Most entailment probabilities are near 0 or 1, so shared word pairs order the claims among those.
# They only scale the probability, so that copying words earns a false claim nothing.
OVERLAP_WEIGHT = 0.5
_LEAST_GAIN = 1e-4  # of a mean cosine. Batching moves one by less, and must not decide a choice
_PACKS_PER_STEP = 8

Question = tuple[str, str]  # a source, and a claim that it may support


class Claim(TypedDict):
    """A sentence of a prediction."""

    text: str
    evidence: list[str]  # sentences of the source, in its order
    support: float


class Support(ExtraMeasure):
    name = setting = title = "support"
    description = (
        "is not BERTScore. From 0 to 1, it says how far the source backs the prediction's "
        "sentences, by their shared wording and by an NLI model that reads each with its evidence: "
        "the source's sentences that match it best. It ignores the reference."
    )
    columns: ClassVar = {"support": float, "claims": list}
    signature_fields = ("support",)
    needs_references, needs_sources = False, True
    nli_labels = ("entailment",)

    def score(self, share: Share) -> dict[str, list[Any]]:
        nli = share.nli_models[self.setting]
        cutting = replace(cast("Tokenizer", share.embedder.tokenizer), long_text="truncate")
        most = nli.room // (_EVIDENCE + 1) - 2  # joining sentences may add a token or two

        def fit(pieces: Sequence[str]) -> list[bool]:
            """Whether each is short enough that a claim and its evidence are never cut."""
            both = zip(cutting(pieces), nli.tokenizer(pieces), strict=True)
            return [not ours.truncated and read.stop - read.start <= most for ours, read in both]

        claims = {text: claims_in(text, fit, share.lang) for text in set(share.predictions)}
        sentences = {text: sentences_in(text, fit, share.lang) for text in set(share.sources)}
        asked: dict[str, dict[str, None]] = {}  # each source's claims, in order and each once
        for prediction, source in zip(share.predictions, share.sources, strict=True):
            asked.setdefault(source, {}).update(dict.fromkeys(claims[prediction]))
        questions = [(s, claim) for s, own in asked.items() for claim in own if sentences[s]]
        chosen = share.embedder.run(partial(_choose_evidence, sentences), questions)
        evidence = {
            (source, claim): [sentences[source][int(k)] for k in sorted(places) if k >= 0]
            for (source, claim), places in zip(questions, chosen, strict=True)
        }
        premises = [(" ".join(found), claim) for (_, claim), found in evidence.items()]
        entailed = dict(zip(questions, nli.read(premises, share.progress)[0][:, 0], strict=True))
        judged: dict[Question, Claim] = {}
        for source, own in asked.items():
            for claim, overlap in zip(own, overlaps(own, source), strict=True):
                key = source, claim
                value = float(entailed.get(key, 0.0)) * (1 - OVERLAP_WEIGHT * (1 - overlap))
                judged[key] = Claim(text=claim, evidence=evidence.get(key, []), support=value)
        found = [
            [judged[source, claim].copy() for claim in claims[prediction]]
            for prediction, source in zip(share.predictions, share.sources, strict=True)
        ]
        means = [sum(claim["support"] for claim in own) / max(1, len(own)) for own in found]
        return {"support": means, "claims": found}

    def signature(self, engine: "Engine") -> dict[str, str]:
        parts = [engine.nli_models[self.setting].identity, str(_FORMULA_VERSION)]
        if (lang := engine.settings.lang) and not lang.startswith("en"):  # it splits the sentences
            parts.append(lang)
        return {"support": ",".join(parts), "sentencex": version("sentencex")}

    def source_refusal(self, engine: "Engine", source: str) -> str | None:
        return replace(cast("Tokenizer", engine.tokenizer), long_text="window").refusal(source)

    def tables(self, scores: "Scores") -> dict[str, list[int]]:
        least = {row: min(own)[0] for row, own in enumerate(self.sentences(scores)) if own}
        return {"unsupported": sorted(least, key=least.__getitem__)}

    def cells(self, scores: "Scores", row: int) -> dict[str, str | float | None]:
        claim = min(scores.extra["claims"][row], key=lambda claim: claim["support"], default=None)
        return {
            "least_supported": claim and claim["text"],
            "evidence": claim and " [...] ".join(claim["evidence"]),
            "least_support": claim["support"] if claim else 0.0,
        }

    def sentences(self, scores: "Scores") -> list[list[tuple[float, str, list[str]]]]:
        claims = scores.extra["claims"]
        return [[(c["support"], c["text"], c["evidence"]) for c in own] for own in claims]


def overlaps(claims: Iterable[str], source: str) -> list[float]:
    """The share of each claim's word pairs that the source has. A lone word stands for itself."""
    words = words_of(source, marks=False)
    known = {*phrases_of(words, 1), *phrases_of(words, 2)}
    each = (words_of(claim, marks=False) for claim in claims)
    return [share_in(phrases_of(own, 2) or phrases_of(own, 1), known) for own in each]


def _steps(questions: list[Question], tokens: int) -> Iterator[dict[str, list[str]]]:
    """The sources that are embedded together, with claims. Four characters stand for a token."""
    step: dict[str, list[str]] = {}
    size = 0
    for source, claim in questions:
        # A long source does not count against its own claims, or each would be a step.
        if size > 4 * _PACKS_PER_STEP * tokens + (len(source) if source in step else 0):
            yield step
            step, size = {}, 0
        size += len(claim) + (0 if source in step else len(source))
        step.setdefault(source, []).append(claim)
    if step:
        yield step


def _choose_evidence(
    sentences: dict[str, list[str]], embedder: "Embedder", questions: list[Question]
) -> Iterator[NDArray[np.float64]]:
    """For each claim, the places of the source's sentences that together best cover its tokens."""
    spans: dict[str, Span] = {}
    for step in _steps(questions, embedder.batch_tokens):
        of_sources = [sentence for source in step for sentence in sentences[source]]
        tokens = embedder.tokenize([*of_sources, *(c for own in step.values() for c in own)], {})
        # This step may go on with the last step's source.
        spans = {text: spans[text] for text in of_sources if text in spans}
        spans = embedder.embed(tokens, spans)
        embedder.cache.keep_tokens({sentence: tokens[sentence] for sentence in of_sources})
        embedder.cache.keep_spans({sentence: spans[sentence] for sentence in of_sources})
        for source, claims in step.items():
            slab, starts = embedder.join([spans[sentence] for sentence in sentences[source]])
            in_slab = starts.argsort()
            for claim in claims:
                rows, own = embedder.join([spans[claim]])[0][:, -1], tokens[claim]
                # The special tokens are left out, unless there are no others.
                content = rows if own.empty else rows[own.start : own.stop]
                cosines = (content @ slab[:, -1].T).cpu().numpy()
                best = np.empty((len(cosines), len(starts)))
                best[:, in_slab] = np.maximum.reduceat(cosines, starts[in_slab], axis=1)
                yield _cover(best)[None]


def _cover(best: NDArray[np.float64]) -> NDArray[np.float64]:
    """Choose greedily, from each token's best cosine in each sentence: `[tokens, sentences]`.

    The places are filled up with -1, and NaN marks an overflow.
    """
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
