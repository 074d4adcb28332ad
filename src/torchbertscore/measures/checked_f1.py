"""F1, checked by a natural-language-inference (NLI) model.

After Chen and Eger's MENLI (TACL 2023), which mixes a similarity score with entailment.
"""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from torchbertscore.catalog.baselines import rescale
from torchbertscore.measures.base import ExtraMeasure, Share
from torchbertscore.notices import warn

if TYPE_CHECKING:
    from torchbertscore.results.scores import Scores
    from torchbertscore.scoring.engine import Engine

_FORMULA_VERSION = 1  # a change to `score` needs a new one


class CheckedF1(ExtraMeasure):
    name, setting, title = "checked_f1", "entailment", "checked F1"
    description = (
        "is not BERTScore. It is rescaled F1, from 0 to 1, corrected by a "
        "natural-language-inference (NLI) model that reads the prediction with its reference. A "
        "prediction that contradicts its reference loses score, and is flagged as contradicted."
    )
    columns: ClassVar = {
        "checked_f1": float,
        "entailment": float,
        "contradiction": float,
        "is_pair_cut": bool,
    }
    signature_fields = ("nli", "formula", "long_pairs")
    nli_labels = ("entailment", "contradiction")
    derived: ClassVar = {"is_contradicted": lambda scores: scores.extra["contradiction"] > 0.5}
    shares: ClassVar = {"contradicted": "is_contradicted"}
    flags: ClassVar = {"is_contradicted": "contradicted", "is_pair_cut": "cut for the NLI model"}
    warnings: ClassVar = {
        "is_pair_cut": "were together too long for the NLI model, which read only the start of "
        "each; long_text='window' would read all of them"
    }

    def score(self, share: Share) -> dict[str, list[Any]]:
        # The model reads each pair twice, with either text as the premise. A pair with an empty
        # text, whose F1 is 0, is not read.
        rows = np.flatnonzero(share.f1)
        pairs = [(share.predictions[row], share.references[row]) for row in rows]
        readings = [order for pair in pairs for order in (pair[::-1], pair)]
        found, was_cut = share.nli_models[self.setting].read(readings, share.progress)
        both = found.reshape(-1, 2, 2)  # [pairs, order, label]
        entailment, contradiction, is_cut = np.zeros((3, len(share.f1)))
        entailment[rows], is_cut[rows] = both[:, :, 0].mean(1), was_cut[::2]
        # A text that only omits something is often read as a contradiction in one order, and a
        # false text in both.
        contradiction[rows] = both[:, :, 1].min(1)
        # A contradiction pulls a high F1 down towards one half, so that a false text on the right
        # topic still beats an unrelated one. Entailment lifts a paraphrase with few shared words.
        f1 = rescale(share.f1, np.array(share.unrelated_f1 or 0.0)).clip(0, 1)
        lowered = f1 - contradiction * np.maximum(f1 - 0.5, 0)
        return {
            "checked_f1": (0.85 * lowered + 0.15 * entailment).tolist(),
            "entailment": entailment.tolist(),
            "contradiction": contradiction.tolist(),
            "is_pair_cut": (is_cut > 0).tolist(),
        }

    def signature(self, engine: "Engine") -> dict[str, str]:
        nli = engine.nli_models[self.setting]
        formula = f"{_FORMULA_VERSION},{engine.unrelated_f1 or 0:.8g}"
        fields = {"nli": nli.identity, "formula": formula}
        return fields | {"long_pairs": "window"} if nli.windows else fields

    def idle_fields(self, scores: "Scores") -> set[str]:
        may_have_long = "|long_pairs:" in scores.signature or scores.extra["is_pair_cut"].any()
        return set() if may_have_long else {"long_pairs"}

    def check_encoder(self, engine: "Engine") -> None:
        if engine.unrelated_f1 is None:
            warn(
                f"{engine.name} has no baseline, so checked_f1 uses its raw F1, whose narrow range "
                "gives the NLI model more weight; make one with `torchbertscore calibrate baseline`"
            )

    def tables(self, scores: "Scores") -> dict[str, list[int]]:
        rows = np.flatnonzero(self.derived["is_contradicted"](scores).numpy()).tolist()
        most_overrated = sorted(rows, key=scores.f1.tolist().__getitem__, reverse=True)
        return {"contradicted_examples": most_overrated}

    def cells(self, scores: "Scores", row: int) -> dict[str, str | float | None]:
        return {"contradiction": float(scores.extra["contradiction"][row])}
