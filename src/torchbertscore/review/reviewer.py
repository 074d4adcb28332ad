"""What any trainer does with an evaluation's scores: figures, the best epoch, tables, a folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchbertscore.analysis.comparison import in_fixed_order
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import check_stamp, stamp
from torchbertscore.notices import Once
from torchbertscore.results.scores import Scores
from torchbertscore.review.example_tables import Row, Table, rows_of, tables_of
from torchbertscore.review.runs import Moment, RunKeeper, Stage, examples_digest
from torchbertscore.review.summary import Summary
from torchbertscore.scorer import Scorer
from torchbertscore.settings import check_confidence, check_count

_VERSION = 3  # older states may lack `run`, `branch`, and a best epoch's signature and figures
_MOST_EPOCHS = 100  # in the table `followed`, which is logged whole every time

Record = dict[str, Any]  # of a best epoch: see `Summary.record`


@dataclass(frozen=True)
class Review:
    """What a `Reviewer` found in one evaluation of one metric on one data set."""

    summary: Summary
    when: Moment
    figures: dict[str, float]  # by name, such as "f1_low"
    rival: Record | None  # the best earlier epoch, if it can be compared
    best: Record | None  # the best epoch, now that this one is known
    aliases: tuple[str, ...]

    @property
    def values(self) -> dict[str, float]:
        """The scalars to log, by key, such as "eval_bertscore_f1_low"."""
        return {self.summary.key(name): value for name, value in self.figures.items()}


class Reviewer:
    """Follows the evaluations of one training run. It needs no trainer, and no other rank.

    `BERTScoreCallback` describes the arguments. A trainer calls `start_training` once. After each
    evaluation, every rank calls `review` and logs its `values`. The main rank then calls `save`
    and `tables`, and hands the tables to `dashboards`, inside `tolerating`.
    """

    def __init__(
        self,
        worst: int = 5,
        followed: int = 5,
        confidence: float = 0.95,
        *,
        save_dir: PathLike | None = None,
    ) -> None:
        self.worst = check_count("worst", worst, least=0)
        self.followed = check_count("followed", followed, least=0)
        self.confidence = check_confidence(confidence)
        self.save_dir = None if save_dir is None else os.fspath(save_dir)
        self.best: dict[str, Record] = {}  # by F1's key
        self._keeper = None if save_dir is None else RunKeeper(save_dir)
        self._best_scores: dict[str, Scores] = {}  # with their text, on the main rank
        self._histories: dict[tuple[str, str], dict[int, list[Row]]] = {}  # of `followed`, by step
        self._once = Once()

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints: plain values and each best epoch's tensor of F1, and no text.

        The main rank's is the one to keep. `load_state_dict` also takes the tensors as lists.
        """
        keeper = self._keeper
        return stamp("callback", _VERSION) | {
            "best": dict(self.best),
            "run": keeper and keeper.id,
            "branch": keeper and keeper.branch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_stamp(state, "callback", _VERSION, "the state of BERTScore's callback")
        self.best = {
            key: record | {"f1": torch.as_tensor(record["f1"], dtype=torch.float32, device="cpu")}
            for key, record in state["best"].items()
        }
        if self._keeper and state.get("run"):
            self._keeper.id, self._keeper.branch = state["run"], state.get("branch") or ""

    def start_training(self, step: int) -> None:
        """On the main rank, when training starts or resumes at this step."""
        self._histories = {}
        if self._keeper:
            with self.tolerating(f"save to {self.save_dir}"):
                self._keeper.start_training(step)

    def review(
        self,
        scores: Scores,
        scorer: Scorer,
        *,
        step: int,
        epoch: float = 0,
        stage: Stage = "fit",
        prefix: str = "bertscore_",
        suffix: str = "",
        checkpoint: str | None = None,
        aliases: Sequence[str] = (),
    ) -> Review:
        """Sum up the scores and test them against the best epoch. Call it on every rank.

        It runs no encoder and touches no file.

        Args:
            scores: Of all ranks' examples, and not empty.
            scorer: The one that made them.
            step: The optimizer steps made so far.
            epoch: As the trainer counts it.
            stage: "fit" for an evaluation during training, and only that can become the best.
                "validate" for one outside training, and "test" for one on the test set.
            prefix: Stands before each figure's name in its key, and `suffix` after it.
            checkpoint: The path that was loaded for an evaluation outside training.
            aliases: Other keys of this F1, which `compare --key` and older checkpoints may use.
        """
        summary = Summary.of(scorer, scores, prefix, suffix)
        key = summary.key("f1")
        records = (self.best[name] for name in (key, *aliases) if name in self.best)
        rival = next(filter(summary.pairs_with, records), None)
        figures = summary.scalars(rival, self.confidence)
        if stage == "fit" and (rival is None or figures["f1_vs_best"] > 0):
            overall = {k: v for k, v in figures.items() if "/" not in k and "vs_best" not in k}
            self.best[key] = summary.record(epoch) | {"figures": overall | {"step": step}}
        elif stage == "fit" and rival is not None:
            self.best[key] = rival
        when = Moment(stage, step, epoch, checkpoint)
        return Review(summary, when, figures, rival, self.best.get(key), tuple(aliases))

    def save(self, review: Review) -> None:
        """On the main rank: add the scores to the run's folder, if any. A failure only warns."""
        if keeper := self._keeper:
            summary, when = review.summary, review.when
            scores, settings, key = summary.as_given, summary.scorer.settings, summary.key("f1")
            with self.tolerating(f"save to {self.save_dir}"):
                keeper.run.add(scores, settings, key, when, keeper.branch, review.aliases)

    def tables(self, review: Review) -> dict[str, Table]:
        """On the main rank, once for each review: the tables of examples, by key.

        The encoder runs only if a table's alignments are read.
        """
        summary, key = review.summary, review.summary.key("f1")
        rival = self._scores_of(key, review.rival) if review.rival and self.worst else None
        if self.worst and review.best and _are_those_of(summary.scores, review.best):
            self._best_scores[key] = summary.scores
        earlier = self._followed_before(review) if self.followed else []
        return tables_of(summary, review.when, self.worst, self.followed, rival, earlier)

    @contextmanager
    def tolerating(self, action: str) -> Iterator[None]:
        """Turn a failure into one warning, since no logger or folder may end a run."""
        try:
            yield
        except Exception as error:
            self._once.warn(action, f"BERTScore could not {action}: {error!r}")

    def _followed_before(self, review: Review) -> list[list[Row]]:
        """The followed examples in each earlier epoch of training. It records this epoch's."""
        summary, when = review.summary, review.when
        if when.stage != "fit":
            return []
        subject = summary.key("f1"), examples_digest(summary.scores)
        if subject not in self._histories:
            self._histories[subject] = self._saved_history(summary, subject[1])
        history = self._histories[subject]
        for step in sorted(history)[1 : 2 - _MOST_EPOCHS]:  # the first and the latest stay
            del history[step]
        earlier = [rows for step, rows in sorted(history.items()) if step < when.step]
        history[when.step] = rows_of(summary.followed(self.followed), when)
        return earlier

    def _saved_history(self, summary: Summary, examples: str) -> dict[int, list[Row]]:
        """A checkpoint holds no text, so after a resume the earlier epochs come from the folder."""
        history = {}
        if keeper := self._keeper:
            with self.tolerating(f"read earlier epochs from {self.save_dir}"):
                entries = keeper.run.training(summary.key("f1"), keeper.branch)
                entries = [e for e in entries if e.examples == examples]
                for entry in entries[:1] + entries[1:][-_MOST_EPOCHS:]:
                    then = Summary.of(summary.scorer, keeper.run.load(entry), "", "")
                    when = Moment(entry.stage, entry.step, entry.epoch)
                    history[entry.step] = rows_of(then.followed(self.followed), when)
        return history

    def _scores_of(self, key: str, record: Record) -> Scores | None:
        """A best epoch with its text: from memory, or after a resume from `save_dir`."""
        if key in self._best_scores and _are_those_of(self._best_scores[key], record):
            return self._best_scores[key]
        if self._keeper:
            with self.tolerating(f"read the best epoch from {self.save_dir}"):
                run, step = self._keeper.run, record.get("figures", {}).get("step")
                for entry in (entry for entry in run.entries if entry.step == step):
                    if _are_those_of(scores := in_fixed_order(run.load(entry)), record):
                        self._best_scores[key] = scores
                        return scores
        return None


def _are_those_of(scores: Scores, record: Record) -> bool:
    return torch.equal(scores.f1, record["f1"])
