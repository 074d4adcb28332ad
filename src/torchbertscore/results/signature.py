"""Signatures, `name:value|name:value`, which name everything that can change a score.

bert-score's hash code, which the drop-ins return and the command line prints, is here too.
"""

from importlib.metadata import version
from typing import TYPE_CHECKING

from torchbertscore.io.formats import digest
from torchbertscore.measures import EXTRA_MEASURES
from torchbertscore.settings import Settings
from torchbertscore.version import __version__

if TYPE_CHECKING:
    from torchbertscore.results.scores import Scores
    from torchbertscore.scoring.engine import Engine

# Given the weights, these barely move a score, so scores that differ only in them can be compared.
_INCIDENTAL = frozenset({"revision", "dtype", "sentencex", "transformers", "torchbertscore"})
# 0.1.0 did not write these, so they count only between two signatures that both have them.
_ADDED = frozenset({"checksum", "config", "tokenization"})


def signature_of(engine: "Engine", dtype: str) -> str:
    import transformers

    files, settings = engine.files, engine.settings
    idf = "references" if settings.idf else "no"
    if engine.idf is not None:
        idf = digest([engine.idf.documents, sorted(engine.idf.frequencies.items())])
    baseline = "no"
    if engine.baseline is not None:
        baseline = ",".join(f"{value:.8g}" for value in engine.baseline[-1])
    prefix_space = None
    if files.vocabulary.changed_by(settings.prefix_space):
        prefix_space = "yes" if settings.prefix_space else "no"
    fields = {
        "model": engine.name,
        "layer": settings.num_layers if engine.output == "last" else engine.output,
        "idf": idf,
        "baseline": baseline,
        "long_text": settings.long_text,
        "max_length": settings.max_length,
        "tokenizer": "fast" if files.lacks_sentencepiece else None,
        "prefix_space": prefix_space,
        "weights": files.weights,
        "checksum": files.checksum,
        "config": files.config_digest,
        "tokenization": files.tokenizer_digest,
        **{k: v for m in engine.measures for k, v in m.signature(engine).items()},
        "revision": settings.revision,
        "dtype": dtype,
        "transformers": transformers.__version__,
        "torchbertscore": __version__,
    }
    present = {name: str(value) for name, value in fields.items() if value is not None}
    return "|".join(f"{name}:{value.replace('|', '_')}" for name, value in present.items())


def _fields(signature: str, measure: str | None = "f1") -> dict[str, str]:
    others = (other for name, other in EXTRA_MEASURES.items() if measure not in (name, None))
    left_out = _INCIDENTAL.union(*(other.signature_fields for other in others))
    fields = (field.partition(":") for field in signature.split("|"))
    return {name: value for name, _, value in fields if name not in left_out}


def definition(signature: str) -> dict[str, str]:
    """The defining fields that every release writes alike. Checkpoints hold a digest of them."""
    return {name: value for name, value in _fields(signature).items() if name not in _ADDED}


def differences(a: "Scores | str", b: "Scores | str", measure: str | None = "f1") -> list[str]:
    """What stands against comparing this measure (None: any) between two signatures or `Scores`."""
    first, second = (_fields(x if isinstance(x, str) else x.signature, measure) for x in (a, b))
    ignored = {name for name in _ADDED if name not in first or name not in second}
    if all(name in first and first[name] == second.get(name) for name in ("weights", *_ADDED)):
        ignored.add("model")  # the same files, under two names
    ignored |= _idle_fields(a) | _idle_fields(b)
    return [
        f"{name} is {first.get(name, 'unset')} against {second.get(name, 'unset')}"
        for name in first | second
        if first.get(name) != second.get(name) and name not in ignored
    ]


def _idle_fields(scores: "Scores | str") -> set[str]:
    """The fields under whose other values these scores would be the same."""
    if isinstance(scores, str):
        return set()
    extras = (measure for name, measure in EXTRA_MEASURES.items() if name in scores.extra)
    idle = {name for measure in extras for name in measure.idle_fields(scores)}
    # Older scores show that no text was over the limit only by having none cut.
    if scores.all_fit or not (scores.truncated or "|long_text:window|" in scores.signature):
        idle.add("long_text")
    return idle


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
