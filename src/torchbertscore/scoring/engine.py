"""The one scorer behind the metric, `Scorer`, the reward, the drop-ins and the commands."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray

from torchbertscore.catalog import models
from torchbertscore.catalog.baselines import find_baselines, rescale
from torchbertscore.distributed import Ranks, share
from torchbertscore.encoder import (
    Encoder,
    ModelFiles,
    Output,
    check_device,
    choose_device,
    is_folder,
    is_out_of_memory,
)
from torchbertscore.inputs import Examples
from torchbertscore.measures import measures_on
from torchbertscore.measures.base import Share
from torchbertscore.notices import Once, collected_warnings
from torchbertscore.results.alignment import Alignment
from torchbertscore.results.scores import Scores, extra_columns, host_tensor
from torchbertscore.results.signature import differences, signature_of
from torchbertscore.scoring import resolving
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.explain import explain_pairs, scored_lengths
from torchbertscore.scoring.matching import Frequencies, Weighting, weighting_for
from torchbertscore.scoring.nli import NliModel
from torchbertscore.scoring.pairs import Flag, score_examples
from torchbertscore.settings import Settings
from torchbertscore.text.idf import IdfTable
from torchbertscore.text.tokenizer import MAX_WINDOWED_TOKENS, Tokenizer, Tokenizes

_TEXTS_PER_BLOCK = 1024  # tokenized at a time, to count them
_FULL_RANKS = (
    "the GPUs of ranks {} have no room for BERTScore's models, so the other ranks score their "
    "share. The scores are right, but take longer. Free some memory, or take a smaller model"
)

_last_used: list[Encoder] = []


class TextTooLongError(ValueError):
    """A text has more tokens than the setting `long_text` allows."""


class LayerScores(NamedTuple):
    """The results of some examples, as arrays."""

    values: NDArray[np.float64]  # [examples, layers, 3]
    best_reference: NDArray[np.int64]  # [examples]
    flags: NDArray[np.uint8]  # [examples]
    extra: dict[str, list[Any]]  # the extra measures' columns
    dtype: str  # of the ranks' encoders, joined by + where they differ
    frequencies: Frequencies | None = None  # if they were counted from the references


class _Part(NamedTuple):
    """What one rank found for its share."""

    rank: int
    rows: list[int]
    scores: LayerScores
    warnings: list[str]


class Engine:
    """Settings resolved against a model, which score checked examples on any number of ranks.

    Construction finds the models and checks the settings, and the first use loads the weights. A
    shallow copy shares the embedders, and so the cache, but may follow another device.
    """

    settings: Settings  # with the models, layer and length filled in
    name: str  # the model's, as the catalog spells it
    output: Output
    baseline: NDArray[np.float64] | None  # [layers, 3]
    idf: IdfTable | None
    is_known = False  # whether `name` stands for the model of that name, and not for a folder's
    _language_checks: Mapping[str, models.LanguageCheck] = {}  # by the setting that was left open

    def __init__(self, settings: Settings, output: Output = "last") -> None:
        self._start(resolving.with_default_models(settings), output)
        if settings.device is not None:
            check_device(settings.device, settings.encoder_dtype)
        self._resolve()
        # Where the user named no model, a language that the default lacks is refused.
        self._check_languages([k for k in self._files if getattr(settings, k) in (None, True)])
        for measure in self.measures:
            measure.check_encoder(self)

    def _start(self, settings: Settings, output: Output) -> None:
        self.settings, self.output = settings, output
        self.default_device: torch.device | None = None  # where an owning metric lives
        self.measures, self.once = measures_on(settings), Once()
        self._files: dict[str, ModelFiles] = {}  # by the setting that names the model
        self._built: dict[tuple[Any, ...], dict[str, Embedder]] = {}  # by device and files
        self._own: dict[str, Embedder] = {}  # in their place, for a model that was given

    def _check_languages(self, settings: Iterable[str]) -> None:
        self._language_checks = {
            k: models.LanguageCheck(getattr(self.settings, k), k) for k in settings
        }

    @classmethod
    def with_own_model(cls, settings: Settings, tokenizer: Tokenizes, model: Any) -> Self:
        """An engine with no model files, of which only `score_layers` can be used."""
        self = cls.__new__(cls)
        self._start(replace(settings, long_text="error"), "hidden")  # the tokenizer decides
        self.baseline = self.idf = None
        encoder, cache = Encoder.given(model), ReferenceCache(0, on_host=False)
        embedder = Embedder(tokenizer, encoder, cache, encoder.plan.batch_tokens, self.once)
        self._own = {"encoder": embedder}
        self._use(tokenizer)
        return self

    # Finding and loading the models

    def _resolve(self) -> None:
        """Find the models, and fill in and check what depends on their files."""
        self._files = resolving.open_models(self.settings, self._files)
        settings, files = self.settings, self._files["model"]
        entry = resolving.catalog_entry(settings, files)
        name = entry.name if entry else str(settings.model)
        self.is_known = entry is not None or not files.is_local
        self.name = name if self.is_known else files.folder.name
        layer = resolving.layer(settings, files, entry) if self.output == "last" else files.depth
        tokenizer = resolving.tokenizer(settings, files)
        self.baseline = None
        if settings.rescale_with_baseline:
            layers = range(layer if self.output == "last" else 0, layer + 1)
            self.baseline = find_baselines(name, settings.lang, settings.baseline_path, layers)
        self.settings = replace(settings, num_layers=layer, max_length=tokenizer.max_length)
        self.idf = resolving.idf_table(settings, files)
        self._use(tokenizer)

    def _use(self, tokenizer: Tokenizes) -> None:
        table = Frequencies(self.idf.documents, self.idf.frequencies) if self.idf else None
        self._tokenizer = tokenizer
        # With `idf=True`, the weights come from the references instead.
        self._weighting = None if self.settings.idf is True else weighting_for(tokenizer, table)

    def _refresh(self) -> None:
        """Find a pickle's models on this machine, or read files that changed before they loaded."""
        if self._own:
            return
        if not self._files:
            files = resolving.open_models(self.settings, {})
            self._use(resolving.tokenizer(self.settings, files["model"]))
            self._files = files  # last, since another thread may be looking
            return
        current = (*self._files.values(),)
        ours = (built.values() for key, built in list(self._built.items()) if key[1:] == current)
        is_loaded = any(embedder.encoder.is_loaded for embedder in chain(*ours))
        if not is_loaded and any(files.has_changed() for files in current):
            self._resolve()

    @property
    def files(self) -> ModelFiles:
        """The model's files as they are now, or as they were when the weights loaded."""
        self._refresh()
        return self._files["model"]

    @property
    def device(self) -> torch.device:
        return choose_device(self.settings.device, self.default_device)[0]

    @property
    def embedders(self) -> dict[str, Embedder]:
        """On the current device: "encoder", then each NLI model by its setting. None is loaded."""
        if self._own:
            return self._own
        self._refresh()
        device = choose_device(self.settings.device, self.default_device)
        key = device[0], *self._files.values()
        if key not in self._built:
            built = resolving.embedders(self.settings, self._files, self.output, device, self.once)
            self._built.setdefault(key, built)  # another thread may be quicker
        return self._built[key]

    @property
    def embedder(self) -> Embedder:
        return self.embedders["encoder"]

    @property
    def nli_models(self) -> dict[str, NliModel]:
        return {key: found for key, found in self.embedders.items() if isinstance(found, NliModel)}

    @property
    def tokenizer(self) -> Tokenizes:
        """The encoder's. Asking for it starts no GPU."""
        self._refresh()
        return self._tokenizer

    def load(self) -> None:
        """Load and check the encoder and the NLI models now. No other rank takes part."""
        for embedder in self.embedders.values():
            embedder.load()

    @contextmanager
    def keep_weights(self) -> Iterator[None]:
        """Offloaded weights are uploaded at most once in the block, and then freed."""
        with ExitStack() as stack:
            for embedder in self.embedders.values():
                stack.enter_context(embedder.encoder.keep_weights())
            yield

    def keep_loaded(self) -> None:
        """Keep the models in host memory, until another engine's take their place."""
        _last_used[:] = [embedder.encoder for embedder in self.embedders.values()]
        if self.settings.offload is not False:
            for encoder in _last_used:
                encoder.offload()

    # Scoring

    def check_examples(self, examples: Examples, afresh: bool = False) -> None:
        """Refuse now what `score` could not give the right number for. It loads no weights."""
        self.check_language(examples.references, afresh)
        if self.settings.long_text == "window":  # a runaway prediction is cut, and ends no run
            rows = enumerate(examples.references)
            # A character makes at most four tokens, so few texts need a closer look.
            long = ((k, t) for k, own in rows for t in own if 4 * len(t) >= MAX_WINDOWED_TOKENS)
            self.refuse_long_texts("target", long)
        for measure in self.measures:
            sources = examples.required_sources() if measure.needs_sources else []
            for source, row in {text: row for row, text in enumerate(sources)}.items():
                if reason := measure.source_refusal(self, source):
                    raise TextTooLongError(
                        f"with {measure.setting}, sources[{row}] is read whole, but it {reason}"
                    )

    def check_language(self, references: Sequence[Sequence[str]], afresh: bool = False) -> None:
        """Refuse references that a default model can't read, if they are the first or `afresh`."""
        for check in self._language_checks.values():
            check(references, self._count_unknown, afresh)

    def _count_unknown(self, texts: list[str]) -> int:
        cutting = replace(cast(Tokenizer, self.tokenizer), long_text="truncate")
        return sum(tokens.mostly_unknown for tokens in cutting(texts))

    def score(self, examples: Examples, ranks: Ranks) -> Scores:
        """Score together with the other ranks. Of a repeated id, the first example counts."""
        notes = {"ids": message} if (message := examples.repeated_ids_warning()) else {}
        if examples.ids:
            examples = examples.select(examples.first_of_each_id())
        notes |= examples.leftover_warnings()
        if self.is_known and (message := models.language_warning(self.name, examples.references)):
            notes["language"] = message
        with collected_warnings() as warned:
            found = self.score_layers(examples, ranks)
            for topic, message in notes.items():
                self.once.warn(topic, message)
        precision, recall, f1 = map(host_tensor, found.values[:, -1].T)
        cut = examples.select(np.flatnonzero(found.flags & Flag.TRUNCATED).tolist())
        cut_texts = list(chain(cut.predictions, *cut.references))
        return Scores(
            precision=precision,
            recall=recall,
            f1=f1,
            predictions=list(examples.predictions),
            references=[list(texts) for texts in examples.references],
            ids=examples.ids,
            groups=examples.groups,
            best_reference=host_tensor(found.best_reference, torch.int64),
            is_empty=host_tensor(found.flags & Flag.EMPTY, torch.bool),
            is_truncated=host_tensor(found.flags & Flag.TRUNCATED, torch.bool),
            signature=self.signature(found.dtype),
            sources=examples.sources,
            is_unknown=host_tensor(found.flags & Flag.MOSTLY_UNKNOWN, torch.bool),
            scored_lengths=scored_lengths(self.embedder, cut_texts) if cut_texts else None,
            warnings=tuple(warned),
            frequencies=found.frequencies and (*found.frequencies,),
            all_fit=not (found.flags & (Flag.TRUNCATED | Flag.WINDOWED)).any(),
            extra=extra_columns(found.extra),
        )

    def score_layers(
        self, examples: Examples, ranks: Ranks, weighting: Weighting | None = None
    ) -> LayerScores:
        """Every rank passes the same examples, and gets their scores at each scored layer."""
        # Share. With idf, the ranks add up their counts of tokens.
        mine, frequencies = share(examples.references, ranks.rank, ranks.size), None
        embedder, weighting = self.embedder, weighting or self._weighting
        if weighting is None:
            references = [text for row in mine for text in examples.references[row]]
            frequencies = Frequencies.total(ranks.split(partial(self.count, references)))
            weighting = weighting_for(embedder.tokenizer, frequencies)
        # Cached scores hold only for the same weights. These keys keep no table in memory.
        key = frequencies.digest() if frequencies else weakref.ref(weighting)

        # Embed and match. A rank whose GPU is full leaves its share to the others, since on the
        # CPU it would keep them waiting until their collective times out.
        takers, may_use_cpu, parts = list(range(ranks.size)), ranks.size == 1, list[_Part]()
        while True:
            work = partial(
                self._score_share, examples, mine, ranks.rank, weighting, key, may_use_cpu
            )
            answers = ranks.gather(work)[: ranks.size]
            parts += filter(None, answers)
            if all(answers):
                break
            takers = [rank for rank in takers if answers[rank]]
            if takers:
                full = [rank for rank in range(ranks.size) if rank not in takers]
                self.once.warn("full ranks", _FULL_RANKS.format(full))
            else:
                takers, may_use_cpu = list(range(ranks.size)), True
            mine = _share_of_rest(examples, parts, takers, ranks.rank)

        # Gather. Users often see only rank 0's output, so each rank repeats the others' warnings.
        own = [message for part in parts if part.rank == ranks.rank for message in part.warnings]
        for part in parts:
            for message in part.warnings:
                if message not in own:
                    self.once.warn(message, f"on rank {part.rank}, {message}")
        found = _in_order(parts)
        self.warn_of(found.flags, found.extra)

        # Rescale.
        if self.baseline is not None:
            found = found._replace(values=rescale(found.values, self.baseline))
        return found._replace(frequencies=frequencies)

    def _score_share(
        self,
        examples: Examples,
        rows: list[int],
        rank: int,
        weighting: Weighting,
        key: Hashable,
        may_use_cpu: bool,
    ) -> _Part | None:
        """Score these rows, with the extra measures. None if the device has no room for that."""
        progress = rank == 0 and self.settings.progress
        mine = examples.select(rows)
        embedder = replace(self.embedder, may_use_cpu=may_use_cpu)
        if self.settings.long_text == "error":
            self.refuse_long_texts("preds", zip(rows, mine.predictions, strict=True))
            both = ((row, text) for row in rows for text in examples.references[row])
            self.refuse_long_texts("target", (x for x in both if x[1] not in embedder.cache.tokens))
        nli_models = {k: replace(v, may_use_cpu=may_use_cpu) for k, v in self.nli_models.items()}
        try:
            with collected_warnings() as warned:
                values, best, flags = score_examples(embedder, mine, weighting, key, progress)
                given = Share(
                    mine.predictions,
                    [texts[k] for texts, k in zip(mine.references, best.tolist(), strict=True)],
                    [source or "" for source in mine.sources or [None] * len(mine)],
                    values[:, -1, 2],
                    self.unrelated_f1,
                    self.settings.lang,
                    embedder,
                    nli_models,
                    progress,
                )
                extra = {k: v for m in self.measures for k, v in m.score(given).items()}
                embedder.warn_of_faults()  # even if the cache had every pair
        except RuntimeError as error:
            if may_use_cpu or not is_out_of_memory(error):
                raise
            return None
        return _Part(rank, rows, LayerScores(values, best, flags, extra, self._dtype()), warned)

    def refuse_long_texts(self, argument: str, texts: Iterable[tuple[int, str]]) -> None:
        """Raise before anything is embedded. Each text comes with its index in the argument."""
        tokenizer = self.tokenizer
        for index, text in texts:
            if reason := tokenizer.refusal(text):
                raise TextTooLongError(f"{argument}[{index}] {reason}")

    def warn_of(
        self, flags: NDArray[np.uint8], extra: dict[str, list[Any]], unit: str = "examples"
    ) -> None:
        if not (flags.any() or extra):
            return
        cut = f"were cut at {MAX_WINDOWED_TOKENS:,} tokens, the most that windows take"
        if self.settings.long_text != "window":
            cut = (
                f"were cut at {self.tokenizer.max_length} tokens, and the rest is not scored; "
                "torchbertscore's setting long_text='window' would score all of it"
            )
        messages = {
            Flag.TRUNCATED: cut,
            Flag.MOSTLY_UNKNOWN: "consist mostly of characters unknown to the model. These match "
            "each other, so the scores are too high; use a model for the language",
            Flag.WEIGHTLESS: "have only tokens of weight 0, as when each occurs in every "
            "reference, and were weighted evenly",
        }
        counts = {text: int(np.count_nonzero(flags & flag)) for flag, text in messages.items()}
        for measure in self.measures:
            counts |= {text: sum(extra.get(mask, ())) for mask, text in measure.warnings.items()}
        for message, count in counts.items():
            if count:
                self.once.warn(message, f"texts in {count} of {len(flags)} {unit} {message}")

    def explain(self, scores: Scores) -> list[Alignment]:
        """Align each example with its best reference, weighted as its whole run was."""
        if unlike := differences(scores, self.signature()):
            raise ValueError(f"the scores come from other settings: {'; '.join(unlike)}")
        best = zip(scores.references, scores.best_reference.tolist(), strict=True)
        pairs = list(zip(scores.predictions, (texts[k] for texts, k in best), strict=True))
        if scores.frequencies is None:
            weighting = self.weighting_among(list(chain.from_iterable(scores.references)))
        else:
            weighting = weighting_for(self.embedder.tokenizer, Frequencies(*scores.frequencies))
        return explain_pairs(self, pairs, weighting)[0]

    # Weighing tokens

    def weighting_among(self, references: Sequence[str]) -> Weighting:
        """The fixed weighting, or with `idf=True` that of these references."""
        tokenizer = self.tokenizer
        return self._weighting or weighting_for(tokenizer, self.count(references))

    def count(self, texts: Sequence[str]) -> Frequencies:
        """The document frequencies of these texts, repeats included."""
        embedder, repeats, counts = self.embedder, Counter(texts), Counter[int]()
        distinct = list(repeats)
        for start in range(0, len(distinct), _TEXTS_PER_BLOCK):
            found = embedder.tokenize(distinct[start : start + _TEXTS_PER_BLOCK], {})
            embedder.cache.keep_tokens(found)
            for text, tokens in found.items():
                present, times = set(tokens.ids.tolist()), repeats[text]
                counts.update(present if times == 1 else dict.fromkeys(present, times))
        return Frequencies(len(texts), dict(counts))

    # Describing and storing

    @property
    def unrelated_f1(self) -> float | None:
        """The raw F1 of unrelated sentences, by the baseline in use or else the catalog's."""
        if self.baseline is not None:
            return float(self.baseline[-1, 2])
        known = self.catalog_baselines()
        row = known.get(self.settings.lang or "en") or next(iter(known.values()), None)
        return row[2] if row else None

    def catalog_baselines(self) -> dict[str, Sequence[float]]:
        """By language, the precision, recall and F1 of unrelated sentences at the scored layer."""
        tables = models.baselines(self.name) if self.is_known else {}
        layer = self.settings.num_layers or 0
        return {lang: rows[layer] for lang, rows in tables.items() if layer < len(rows)}

    def _dtype(self) -> str:
        """The encoder's, then any NLI model's that is neither that nor float32."""
        own, *others = (embedder.encoder.plan.dtype for embedder in self.embedders.values())
        return ",".join([own, *sorted(set(others) - {own, "float32"})])

    def signature(self, dtype: str | None = None) -> str:
        """Of scores that were computed in `dtype`, which by default is the planned one."""
        return signature_of(self, dtype or self._dtype())

    def shown_settings(self) -> dict[str, Any]:
        """For a `repr`: the settings, without a length that is the model's own limit."""
        settings = dict(vars(self.settings))
        if self._files and settings["max_length"] == self._files["model"].max_length:
            del settings["max_length"]
        return settings

    def to_plain(self) -> dict[str, Any]:
        """The values that a pickle holds, which `torch.load(weights_only=True)` can read.

        `trust_remote_code` must not be readable in that way, or a checkpoint could run code. It
        is stored as a `Settings` object, a class that `weights_only` refuses.
        """
        settings = vars(self.settings) | {"trust_remote_code": False}
        return {
            "settings": settings | ({"idf": None} if self.settings.idf is self.idf else {}),
            "trust": Settings(trust_remote_code=True) if self.settings.trust_remote_code else None,
            "name": self.name,
            "is_known": self.is_known,
            "default_models": list(self._language_checks),
            "output": self.output,
            "baseline": None if self.baseline is None else self.baseline.tolist(),
            "idf": self.idf and vars(self.idf) | {"frequencies": dict(self.idf.frequencies)},
        }

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> Self:
        """It keeps the stored settings, and looks for the models only when it is first used."""
        self = cls.__new__(cls)
        self.idf = IdfTable(**values["idf"]) if values["idf"] else None
        stored = values["settings"] | {
            "idf": values["settings"]["idf"] or self.idf,
            "trust_remote_code": isinstance(values["trust"], Settings),
        }
        self._start(Settings(**stored), values["output"])
        self.name = values["name"]
        # Older releases stored neither of these two.
        is_known = values.get("is_known") or stored["known_as"] or not is_folder(stored["model"])
        self.is_known = bool(is_known)
        self._check_languages(values.get("default_models", []))
        self.baseline = None if values["baseline"] is None else np.array(values["baseline"])
        return self


def _share_of_rest(
    examples: Examples, done: list[_Part], takers: list[int], rank: int
) -> list[int]:
    """This rank's share of the examples that no rank has scored yet."""
    if rank not in takers:
        return []
    rest = sorted(set(range(len(examples))).difference(*(part.rows for part in done)))
    references = [examples.references[row] for row in rest]
    return [rest[k] for k in share(references, takers.index(rank), len(takers))]


def _in_order(parts: list[_Part]) -> LayerScores:
    """From the order of the ranks' shares back to that of the examples."""
    order = np.argsort([row for part in parts for row in part.rows]).tolist()
    found = [part.scores for part in parts if part.rows] or [parts[0].scores]
    values, best, flags = (np.concatenate([own[k] for own in found])[order] for k in range(3))
    extra = {name: [v for own in found for v in own.extra[name]] for name in found[0].extra}
    extra = {name: [column[row] for row in order] for name, column in extra.items()}
    return LayerScores(values, best, flags, extra, "+".join(sorted({own.dtype for own in found})))
