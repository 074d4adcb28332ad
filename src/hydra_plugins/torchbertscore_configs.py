"""Puts torchbertscore's configs on the search path of every Hydra app.

Hydra imports this file in each app on the machine, so it finds the package without importing it.
"""

from importlib.util import find_spec
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class TorchBERTScoreConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        spec = find_spec("torchbertscore")
        if spec is None or spec.origin is None:
            return
        package = Path(spec.origin).parent
        # Inside the package in a wheel, and at the top of the checkout in an editable install.
        for folder in (package / "configs", package.parents[1] / "configs"):
            if (folder / "metric" / "bertscore.yaml").is_file():
                search_path.append("torchbertscore", f"file://{folder}")
                return
