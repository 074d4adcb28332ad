"""The modules that stored pickles name, forwarded to where their classes live today."""

import sys
from importlib import import_module
from types import ModuleType

# Each old module's new one, and any classes that were renamed.
_MOVED = {
    "alignment": "results.alignment",
    "comparison": "analysis.comparison",
    "definition": "scoring.engine",
    "idf": "text.idf",
    "layers": "scorer",
    "metric.views": "metric.base",
    "scores": "results.scores",
}
_RENAMED = {"Definition": "Engine", "HiddenStatesScorer": "Scorer"}


class _Forward(ModuleType):
    def __getattr__(self, name: str) -> object:
        package, _, module = self.__name__.partition(".")
        if not name[0].isupper():  # tools that look through all modules must not import torch
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{_MOVED[module]}"), _RENAMED.get(name, name))


def forward_old_modules() -> None:
    for name in (f"torchbertscore.{module}" for module in _MOVED):
        sys.modules[name] = _Forward(name)
