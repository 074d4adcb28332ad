"""BERTScore as a stateful torchmetrics metric, exact on any batching and any number of ranks.

The public names are those in ``__all__`` here and in ``calibrate``, ``hf``, ``lightning`` and
the ``compat`` modules. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from torchbertscore import _moved
from torchbertscore.version import __version__

if TYPE_CHECKING:
    from torchbertscore.analysis.comparison import Comparison, compare
    from torchbertscore.inputs import collate
    from torchbertscore.metric.metric import BERTScore
    from torchbertscore.notices import BERTScoreWarning
    from torchbertscore.results.alignment import Alignment, TokenMatch
    from torchbertscore.results.scores import PairwiseScores, Scores
    from torchbertscore.reward import BERTScoreReward
    from torchbertscore.scorer import Scorer, bert_score
    from torchbertscore.settings import Settings
    from torchbertscore.sweeps.results import RunComparison, compare_runs
    from torchbertscore.text.cells import read_examples
    from torchbertscore.text.idf import IdfTable

__all__ = [
    "Alignment",
    "BERTScore",
    "BERTScoreReward",
    "BERTScoreWarning",
    "Comparison",
    "IdfTable",
    "PairwiseScores",
    "RunComparison",
    "Scorer",
    "Scores",
    "Settings",
    "TokenMatch",
    "__version__",
    "bert_score",
    "collate",
    "compare",
    "compare_runs",
    "read_examples",
]

# Names load on first use, so that `torchbertscore --help` does not wait for torch.
_HOMES = {
    "Alignment": "results.alignment",
    "BERTScore": "metric.metric",
    "BERTScoreReward": "reward",
    "BERTScoreWarning": "notices",
    "Comparison": "analysis.comparison",
    "IdfTable": "text.idf",
    "PairwiseScores": "results.scores",
    "RunComparison": "sweeps.results",
    "Scorer": "scorer",
    "Scores": "results.scores",
    "Settings": "settings",
    "TokenMatch": "results.alignment",
    "bert_score": "scorer",
    "collate": "inputs",
    "compare": "analysis.comparison",
    "compare_runs": "sweeps.results",
    "read_examples": "text.cells",
}

_moved.forward_old_modules()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, getattr(home, name))  # so that this runs once a name

    def __dir__() -> list[str]:
        return list(__all__)
