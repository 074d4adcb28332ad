"""bert-score's `BERTScorer`, which turns its attributes into an `Engine` when it scores."""

import numbers
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbertscore.catalog import models
from torchbertscore.compat import translation
from torchbertscore.compat.bert_score import parts
from torchbertscore.compat.translation import ValueAndAssertionError, raised_as
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import best_device
from torchbertscore.inputs import check_texts
from torchbertscore.io.formats import Pickled
from torchbertscore.measures import EXTRA_MEASURES
from torchbertscore.notices import warn
from torchbertscore.results.figures import pyplot, save_figure
from torchbertscore.results.scores import host_tensor
from torchbertscore.results.signature import get_hash
from torchbertscore.scorer import Scorer
from torchbertscore.scoring.engine import Engine
from torchbertscore.scoring.keywords import uncompiled
from torchbertscore.settings import SETTING_NAMES, Settings
from torchbertscore.text.idf import IdfTable

__all__ = ["BERTScorer"]

# Our settings that change scores, and that bert-score's hash has no place for.
_HASHED = ("revision", "long_text", "max_length", "encoder_dtype", "prefix_space")


class BERTScorer(Pickled):
    """bert-score's `BERTScorer`. Its attributes are read each time that it scores.

    `batch_size` and `nthreads` have no effect. Further keywords are torchbertscore's `Settings`.
    """

    _idf_dict: Mapping[Any, float] | None = None
    _baseline_vals: Any = None  # if the user assigns them
    # These two are caches. Each is a pair: the attributes that it depends on, and the value.
    _found_baseline: tuple[Any, list[list[float]]] | None = None
    _made: tuple[Any, Engine] | None = None
    _users_tokenizer: Any = None

    def __init__(
        self,
        model_type: str | None = None,
        num_layers: int | None = None,
        batch_size: int = 64,
        nthreads: int = 4,
        all_layers: bool = False,
        idf: Any = False,
        idf_sents: Any = None,
        device: Any = None,
        lang: str | None = None,
        rescale_with_baseline: bool = False,
        baseline_path: Any = None,
        use_fast_tokenizer: bool = False,
        **settings: Any,
    ) -> None:
        for name in settings.keys() - set(SETTING_NAMES[1:]):
            raise TypeError(f"{name!r} is neither an argument of bert-score's nor one of Settings")
        for name in filter(settings.get, (measure.setting for measure in EXTRA_MEASURES.values())):
            raise TypeError(f"bert-score's results have no place for {name}; use our Scorer")
        if lang is None and model_type is None:
            raise ValueAndAssertionError("pass lang or model_type")
        if rescale_with_baseline and lang is None and baseline_path is None:
            raise ValueAndAssertionError("rescale_with_baseline=True needs lang or baseline_path")
        self._model_type = model_type or parts.lang2model[str(lang).lower()]
        if num_layers is None:
            name = str(settings.get("known_as") or self._model_type)
            entry = models.find(name)
            num_layers = parts.model2layers.get(name, entry.layer if entry else None)
        self._num_layers, self.all_layers = num_layers, all_layers
        self.device = str(best_device()) if device is None else device
        self._lang, self._use_fast_tokenizer, self._settings = lang, use_fast_tokenizer, settings
        self._rescale_with_baseline, self.baseline_path = rescale_with_baseline, baseline_path
        self.batch_size, self.nthreads = batch_size, nthreads
        self._idf = IdfTable.load(idf) if isinstance(idf, str | os.PathLike) else idf
        if isinstance(idf, Mapping) and idf:
            parts.plain_weights(idf)  # fails now, and not at the first score
            self._idf_dict = idf
        with raised_as(ValueAndAssertionError):
            engine = self._engine()
        if num_layers is None:
            self._num_layers = engine.settings.num_layers
        if idf_sents is not None:
            self.compute_idf(idf_sents)

    # Read-only, as in bert-score. Its users assign the underscored names.
    lang = property(attrgetter("_lang"))
    idf = property(attrgetter("_idf"))
    model_type = property(attrgetter("_model_type"))
    num_layers = property(attrgetter("_num_layers"))
    rescale_with_baseline = property(attrgetter("_rescale_with_baseline"))
    use_fast_tokenizer = property(attrgetter("_use_fast_tokenizer"))

    @property
    def use_custom_baseline(self) -> bool:
        return self.baseline_path is not None or self._baseline_vals is not None

    @use_custom_baseline.setter
    def use_custom_baseline(self, value: bool) -> None:
        """Does nothing. bert-score's users set this to correct its hash, which ours derives."""

    @property
    def baseline_vals(self) -> Tensor:
        """`[3]`, or `[layers, 1, 3]` with `all_layers`."""
        values = host_tensor(self._baseline())
        return values[:, None] if self.all_layers else values[0]

    @property
    def hash(self) -> str:
        flags = self.rescale_with_baseline, self.use_custom_baseline, self.use_fast_tokenizer
        ours = (f"_{k}={self._settings[k]}" for k in _HASHED if self._settings.get(k) is not None)
        return get_hash(self.model_type, self.num_layers, self.idf, *flags) + "".join(ours)

    @property
    def _tokenizer(self) -> Any:
        if self._users_tokenizer is None:
            self._users_tokenizer = parts.open_tokenizer(self._engine())
            self._vocabulary_size = len(self._users_tokenizer)
        return self._users_tokenizer

    @_tokenizer.setter
    def _tokenizer(self, tokenizer: Any) -> None:
        if tokenizer.get_vocab() != self._tokenizer.get_vocab():
            raise ValueError(f"this tokenizer has another vocabulary; {parts.USE_A_FOLDER}")
        self._users_tokenizer = tokenizer

    @property
    def _model(self) -> parts.ModelHandle:
        engine = self._engine() if self._made is None else self._made[1]
        return parts.ModelHandle(self, engine.files.config)

    @_model.setter
    def _model(self, model: Any) -> None:
        if not (isinstance(model, parts.ModelHandle) and model.owner is self):
            raise AttributeError(f"_model cannot be replaced; {parts.USE_A_FOLDER}")

    def _engine(self, verbose: bool = False) -> Engine:
        """The engine for the attributes as they are now. It gives raw scores."""
        keywords: dict[str, Any] = {"progress": bool(verbose), "long_text": "truncate"}
        settings = Settings(
            self.model_type,
            num_layers=self.num_layers,
            idf=_idf_setting(self.idf),
            device=self.device,
            **(keywords | self._settings),
        )
        limit = self._length_limit()
        key = settings, limit, bool(self.all_layers), bool(self.use_fast_tokenizer)
        if self._made is None or self._made[0] != key:
            files = translation.model_files(settings)
            if limit is not None:
                settings = replace(settings, max_length=parts.capped(limit, files))
            if self.use_fast_tokenizer and settings.prefix_space is None:
                space = parts.prefix_space_of_fast_tokenizer(files)
                settings = replace(settings, prefix_space=space)
            self._made = key, Engine(settings, "hidden" if self.all_layers else "last")
        return self._made[1]

    def _length_limit(self) -> int | None:
        """The limit that `_tokenizer` states. Other changes to it cannot take effect."""
        if (tokenizer := self._users_tokenizer) is None:
            return None
        if len(tokenizer) != self._vocabulary_size:
            raise ValueError(f"tokens added to _tokenizer cannot be used; {parts.USE_A_FOLDER}")
        if tokenizer.truncation_side != "right":
            raise ValueError("_tokenizer.truncation_side cannot be changed; cut the texts first")
        return int(tokenizer.model_max_length)

    def _rescaling(self) -> dict[str, Any]:
        """The settings that choose the baseline."""
        path = self.baseline_path and os.fspath(self.baseline_path)
        lang = None if path else self.lang
        return {"rescale_with_baseline": True, "baseline_path": path, "lang": lang}

    def _baseline_key(self) -> list[Any]:
        return [str(self.model_type), self.num_layers, bool(self.all_layers), self._rescaling()]

    def _baseline(self) -> NDArray[np.float64]:
        """`[layers, 3]`. It is found when first needed, so `baseline_path` may be set late."""
        if self._baseline_vals is not None:
            return torch.as_tensor(self._baseline_vals).double().cpu().numpy().reshape(-1, 3)
        if self._found_baseline is None or self._found_baseline[0] != self._baseline_key():
            raw = self._engine()
            found = Engine(replace(raw.settings, **self._rescaling()), raw.output)
            self._found_baseline = self._baseline_key(), np.asarray(found.baseline).tolist()
        return np.array(self._found_baseline[1])

    @uncompiled
    def compute_idf(self, sents: Any) -> None:
        """Take the idf weights from these texts."""
        if self._idf_dict is not None or isinstance(self.idf, IdfTable):
            warn("compute_idf replaces the earlier idf weights")
        self._idf_dict = parts.idf_dict(self._engine(), check_texts(sents, "sents"))

    @uncompiled
    def score(
        self,
        cands: Any,
        refs: Any,
        verbose: bool = False,
        batch_size: int = 64,
        return_hash: bool = False,
    ) -> Any:
        """`(P, R, F)`, each `[examples]`, or `[layers, examples]` with `all_layers`."""
        if _idf_setting(self.idf) is True and self._idf_dict is None:
            raise ValueAndAssertionError(
                "idf=True needs weights: pass idf_sents, or call compute_idf first"
            )
        result = self._score(cands, refs, verbose)
        return (result, self.hash) if return_hash else result

    def _score(self, cands: Any, refs: Any, verbose: bool) -> tuple[Tensor, ...]:
        with raised_as(ValueAndAssertionError):
            examples, start = translation.checked(cands, refs), time.perf_counter()
        baseline = self._baseline() if self.rescale_with_baseline else None
        weights = self._idf_dict
        if weights is None and isinstance(self.idf, Mapping):
            weights = self.idf
        weighting = parts.weighting_of(weights) if self.idf and weights is not None else None
        engine = self._engine(verbose)
        values = translation.as_tensor(engine.score_layers(examples, Ranks(), weighting), baseline)
        self._last_used = engine  # so that changing an attribute does not unload the weights
        if verbose:
            seconds = time.perf_counter() - start
            print(f"done in {seconds:.2f} seconds, {len(examples) / seconds:.2f} sentences/sec")
        return tuple(torch.unbind(values if self.all_layers else values[:, 0]))

    @uncompiled
    def plot_example(self, candidate: str, reference: str, fname: str = "") -> None:
        """Show the similarity matrix of one pair, and save it if `fname` is given."""
        changes = self._rescaling() if self.rescale_with_baseline else {}
        settings = self._engine().settings
        scorer = Scorer(settings, num_layers=self.num_layers, idf=False, **changes)
        figure = scorer.align(candidate, reference).plot()
        if fname:
            save_figure(figure, fname)
            print(f"Saved figure to file: {fname}")
        pyplot().show()

    def _pickled_values(self) -> dict[str, Any]:
        derived = ("_made", "_last_used", "_users_tokenizer", "_vocabulary_size")
        values = {name: _plain(value) for name, value in vars(self).items() if name not in derived}
        values["_settings"] = {k: _plain(v) for k, v in self._settings.items() if k != "token"}
        if self._users_tokenizer is not None:
            values["_settings"]["max_length"] = self._engine().settings.max_length
        for name in ("_idf", "_idf_dict"):
            if isinstance(values.get(name), Mapping):
                values[name] = parts.plain_weights(values[name])
        return values

    def _restore_values(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        for name in ("_idf", "_idf_dict"):
            if isinstance(weights := getattr(self, name), tuple):
                setattr(self, name, parts.with_default(*weights))

    def _from_first_release(self, state: dict[str, Any]) -> dict[str, Any]:
        baseline = state.pop("_scorer").__getstate__()["values"]["baseline"]
        kept = {k: v for k, v in state.items() if k not in ("_weights", "use_custom_baseline")}
        vars(self).update(kept, _settings={}, _rescale_with_baseline=baseline is not None)
        return {"_found_baseline": baseline and (self._baseline_key(), baseline)}

    def __repr__(self) -> str:
        sizes = f"batch_size={self.batch_size}, nthreads={self.nthreads}"
        return f"{type(self).__name__}(hash={self.hash}, {sizes})"


def score_once(scorer: BERTScorer, cands: Any, refs: Any, verbose: bool) -> tuple[Tensor, ...]:
    """As bert-score's function `score`: `idf=True` counts `refs`. The model stays loaded."""
    result = scorer._score(cands, refs, verbose)  # noqa: SLF001 (this module's class)
    scorer._last_used.keep_loaded()  # noqa: SLF001
    return result


def is_outdated(scorer: BERTScorer) -> bool:
    """Whether the model's folder holds other weights by now."""
    made = scorer._made  # noqa: SLF001 (this module's class)
    return made is not None and made[1].files.has_changed()


def _idf_setting(idf: Any) -> Any:
    """Our setting for bert-score's `idf`. A dict's weights go to the scorer with each call."""
    if idf is None or isinstance(idf, Mapping):
        return False
    if isinstance(idf, numbers.Integral | np.bool_) and idf in (0, 1):
        return bool(idf)
    if isinstance(idf, IdfTable | str | os.PathLike):
        return idf
    raise TypeError(
        f"idf is {idf!r:.60}; expected True, False, a dict of weights, an IdfTable or its path. "
        "BERTScorer takes texts to count as idf_sents"
    )


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | torch.device | torch.dtype) else value
