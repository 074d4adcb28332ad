"""bert-score's hash code, which the drop-ins return and the command line prints."""

from importlib.metadata import version

from torchbertscore.settings import Settings
from torchbertscore.version import __version__


def get_hash(
    model: object,
    num_layers: int | None,
    idf: object,
    rescale_with_baseline: bool,
    use_custom_baseline: bool,
    use_fast_tokenizer: bool,
) -> str:
    """bert-score's name for a set-up, with our version in place of its own."""
    parts = [
        f"{model}_L{num_layers}_{'idf' if idf else 'no-idf'}",
        f"_version=torchbertscore-{__version__}(hug_trans={version('transformers')})",
    ]
    if rescale_with_baseline:
        parts.append("-custom-rescaled" if use_custom_baseline else "-rescaled")
    if use_fast_tokenizer:
        parts.append("_fast-tokenizer")
    return "".join(parts)


def hashcode(settings: Settings) -> str:
    """The hash code of our own settings."""
    rescaling = settings.rescale_with_baseline, bool(settings.baseline_path)
    code = get_hash(settings.model, settings.num_layers, settings.idf, *rescaling, False)
    return code if settings.prefix_space is None else f"{code}_prefix_space={settings.prefix_space}"
