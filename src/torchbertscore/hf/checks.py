"""What `attach` refuses, so that no evaluation can fail after hours of training."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torchbertscore.distributed import Ranks
from torchbertscore.hf.extra_metrics import ExtraMetrics
from torchbertscore.hf.questions import Question
from torchbertscore.metric.metric import BERTScore
from torchbertscore.notices import BERTScoreWarning


def check_parallelism(trainer: Any) -> None:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    split = getattr(layout, "non_data_parallel_size", 1), getattr(trainer.model, "tp_size", 1) or 1
    if max(split) > 1:
        raise ValueError(
            "attach gives each rank its own prompts, which tensor, context and sequence "
            "parallelism do not allow; evaluate the checkpoints with hf.generate instead"
        )


def check_same_rows(ranks: Ranks, questions: Sequence[Question], name: str) -> None:
    """Each rank answers a share of the rows by their position, so all must have the same ones."""
    if ranks.size == 1:
        return

    def checksums() -> dict[int, int]:
        rows = {q.id: (q.prompt.ids, q.prompt.start, q.references) for q in questions}
        return {row: zlib.crc32(ascii(content).encode()) for row, content in rows.items()}

    first, *others = ranks.gather(checksums)
    for rank, other in enumerate(others, start=1):
        if other != first:
            row = min(row for row in first | other if first.get(row) != other.get(row))
            raise ValueError(
                f"{name}[{row}] differs between rank 0 and rank {rank}, which have {len(first)} "
                f"and {len(other)} rows to score. Give every rank the whole set, in the same "
                "order: attach shares the work out itself"
            )


def check_scorable(metric: BERTScore, questions: Sequence[Question], name: str) -> None:
    """Raise, with the row, for a reference or a source that the metric will refuse."""
    trial = metric.clone()
    with _naming(name):  # `update` judges only the first set that it gets
        trial.engine.check_language([row.references for row in questions], afresh=True)

    def update(rows: Sequence[Question]) -> None:
        references = [list(row.references) for row in rows]
        sources = [row.source for row in rows]
        trial.reset()
        trial.update([texts[0] for texts in references], references, sources=sources)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BERTScoreWarning)  # they would be about made-up answers
        try:
            update(questions)
        except (TypeError, ValueError):
            for row in questions:
                with _naming(f"{name}[{row.id}]"):
                    update([row])
            raise
        # Some limits are in the encoder's tokens, and show only in scoring.
        longest = (
            max(questions, key=lambda row: max(map(len, row.references))),
            max(questions, key=lambda row: row.prompt.expected),
            max(questions, key=lambda row: len(row.source or "")),
        )
        for row in {row.id: row for row in longest}.values():
            with _naming(f"{name}[{row.id}]"):
                trial.scorer.score([row.references[0]], [row.references], sources=[row.source])


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} can't be scored: {error}") from error


def check_watched_key(
    args: Any, starts: Sequence[str], own: Sequence[str], extra: ExtraMetrics, is_alone: bool
) -> None:
    """Refuse a `metric_for_best_model` that is meant for us, and would pick no or the worst model.

    Args:
        starts: What each evaluation set puts before a key.
        own: The metric's keys. More figures begin with them, such as an interval's ends.
        is_alone: Whether nothing else adds figures to an evaluation.
    """
    watched = args.metric_for_best_model or ""
    full = f"eval_{watched.removeprefix('eval_')}"
    extra_keys = {
        s + key: name for s in starts for name, keys in extra.keys.items() for key in keys
    }
    if full in extra_keys and extra.prefers_lower(extra_keys[full]) and args.greater_is_better:
        raise ValueError(
            f"metric_for_best_model is {watched!r}, for which lower is better; set "
            "greater_is_better=False"
        )
    own_keys = [start + key for start in starts for key in own]
    is_logged = full in extra_keys or full.startswith(tuple(own_keys))
    names = tuple(start + name for start in ("eval_", *starts) for name in extra.keys)
    is_meant = "bertscore" in watched.lower() or full.startswith(names)
    if is_meant and is_alone and not is_logged and not full.endswith("_loss"):
        raise ValueError(
            f"metric_for_best_model is {watched!r}; expected one of {[*own_keys, *extra_keys]}"
        )
