"""bert-score's hash code, which the drop-ins return and the command line prints."""

from importlib.metadata import version

from torchbertscore.settings import Settings
from torchbertscore.version import __version__


def hashcode(model: object, layer: int | None, settings: Settings, fast_tokenizer: bool) -> str:
    parts = [
        f"{model}_L{layer}_{'idf' if settings.idf else 'no-idf'}",
        f"_version=torchbertscore-{__version__}(hug_trans={version('transformers')})",
    ]
    if settings.rescale_with_baseline:
        parts.append("-custom-rescaled" if settings.baseline_path else "-rescaled")
    if fast_tokenizer:
        parts.append("_fast-tokenizer")
    return "".join(parts)
