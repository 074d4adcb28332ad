"""Module paths that the pickles of 0.1.0 name, forwarded to where their classes live today."""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
    "alignment": {"Alignment": "Alignment", "TokenMatch": "TokenMatch"},
    "comparison": {"Comparison": "Comparison"},
    "idf": {"IdfTable": "IdfTable"},
    "layers": {"HiddenStatesScorer": "Scorer"},
    "scores": {"PairwiseScores": "PairwiseScores", "Scores": "Scores"},
}


class _Forward(ModuleType):
    def __getattr__(self, name: str) -> object:
        package, _, module = self.__name__.partition(".")
        if name not in _MOVED[module]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(package), _MOVED[module][name])


def forward_old_modules() -> None:
    for name in (f"torchbertscore.{module}" for module in _MOVED):
        sys.modules[name] = _Forward(name)
