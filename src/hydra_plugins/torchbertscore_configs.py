"""Puts torchbertscore's `metric` configs on the search path of every Hydra app.

Hydra imports this file in each app on the machine, so it finds the package without importing it.
"""

from importlib.util import find_spec
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class TorchBERTScoreConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        spec = find_spec("torchbertscore")
        if spec is not None and spec.origin is not None:
            folder = Path(spec.origin).with_name("configs")
            search_path.append("torchbertscore", f"file://{folder}")
