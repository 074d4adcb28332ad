"""What any trainer does with an evaluation's scores: figures, the best epoch, tables, a folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchbertscore.analysis.comparison import in_fixed_order
from torchbertscore.io.files import PathLike
from torchbertscore.io.formats import check_stamp, stamp
from torchbertscore.notices import Once
from torchbertscore.results.scores import Scores
from torchbertscore.review import summary
from torchbertscore.review.runs import Moment, RunKeeper, examples_digest
from torchbertscore.review.summary import BestEpoch, Review, Row, Table, followed_in, table_rows
from torchbertscore.scorer import Scorer
from torchbertscore.settings import check_confidence, check_count

_VERSION = 3  # older states may lack `run`, `branch`, and a best epoch's signature and figures
_MOST_EPOCHS = 100  # in the table `followed`, which is logged whole every time


class Reviewer:
    """Follows the evaluations of one training run. It needs no trainer, and no other rank.

    `BERTScoreCallback` describes the arguments. A trainer calls `start_training` once. After each
    evaluation, every rank calls `review` and logs its `values`. The main rank then calls `save`
    and `tables`, and hands the tables to `dashboards`, inside `tolerating`.
    """

    def __init__(
        self,
        worst: int = 0,
        followed: int = 0,
        confidence: float = 0.95,
        *,
        save_dir: PathLike | None = None,
    ) -> None:
        self.worst = check_count("worst", worst, least=0)
        self.followed = check_count("followed", followed, least=0)
        self.confidence = check_confidence(confidence)
        self.save_dir = None if save_dir is None else os.fspath(save_dir)
        self.best: dict[str, BestEpoch] = {}  # by F1's key
        self._old_keys: list[str] = []  # in `best`, of a release that named metrics otherwise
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
        self._old_keys = list(self.best) if state["version"] < _VERSION else []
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
        when: Moment,
        *,
        prefix: str = "bertscore_",
        suffix: str = "",
        aliases: Sequence[str] = (),
        more: Mapping[str, float] | None = None,
    ) -> Review:
        """Sum up the scores and test them against the best epoch. Call it on every rank.

        It runs no encoder and touches no file.

        Args:
            scores: Of all ranks' examples, and not empty.
            scorer: The one that made them.
            when: Only an evaluation during training can become the best.
            prefix: Stands before each figure's name in its key, and `suffix` after it.
            aliases: The names under which the user logs this F1, which `compare --key` takes too.
            more: The trainer's own figures by name, which are logged like the others.
        """
        ordered, key = in_fixed_order(scores), f"{prefix}f1{suffix}"
        rival = self._rival(key, ordered)
        figures = summary.figures_of(ordered, rival, self.confidence) | dict(more or {})
        if when.stage == "fit" and (rival is None or figures["f1_vs_best"] > 0):
            self.best[key] = summary.stored_epoch(ordered, when, figures)
        best = self.best.get(key)
        return Review(scorer, ordered, scores, prefix, suffix, aliases, when, figures, rival, best)

    def save(self, review: Review) -> None:
        """On the main rank: add the scores to the run's folder, if any. A failure only warns."""
        if keeper := self._keeper:
            scores, settings, key = review.as_given, review.scorer.settings, review.key("f1")
            with self.tolerating(f"save to {self.save_dir}"):
                keeper.run.add(scores, settings, key, review.when, keeper.branch, review.aliases)

    def tables(self, review: Review) -> dict[str, Table]:
        """On the main rank, once for each review: the tables of examples, by key."""
        key = review.key("f1")
        rival = self._scores_of(key, review.rival) if review.rival and self.worst else None
        if self.worst and review.best and torch.equal(review.scores.f1, review.best["f1"]):
            self._best_scores[key] = review.scores
        earlier = self._followed_before(review) if self.followed else []
        return summary.tables_of(review, self.worst, self.followed, rival, earlier)

    @contextmanager
    def tolerating(self, action: str) -> Iterator[None]:
        """Turn a failure into one warning, since no logger or folder may end a run."""
        try:
            yield
        except Exception as error:
            self._once.warn(action, f"BERTScore could not {action}: {error!r}")

    def _rival(self, key: str, scores: Scores) -> BestEpoch | None:
        """The best earlier epoch on the same examples. An old checkpoint's moves to today's key."""
        candidates = [key] if key in self.best else [k for k in self._old_keys if k in self.best]
        found = next((k for k in candidates if summary.is_comparable(scores, self.best[k])), None)
        if found in self._old_keys:
            self._old_keys.remove(found)
            self.best[key] = self.best.pop(found)
        return None if found is None else self.best[key]

    def _followed_before(self, review: Review) -> list[list[Row]]:
        """The followed examples in each earlier epoch of training. It records this epoch's."""
        when = review.when
        if when.stage != "fit":
            return []
        subject = review.key("f1"), examples_digest(review.scores)
        if subject not in self._histories:
            self._histories[subject] = self._saved_history(*subject)
        history = self._histories[subject]
        for step in sorted(history)[1 : 2 - _MOST_EPOCHS]:  # the first and the latest stay
            del history[step]
        earlier = [rows for step, rows in sorted(history.items()) if step < when.step]
        history[when.step] = table_rows(followed_in(review.scores, self.followed), when)
        return earlier

    def _saved_history(self, key: str, examples: str) -> dict[int, list[Row]]:
        """A checkpoint holds no text, so after a resume the earlier epochs come from the folder."""
        history = {}
        if keeper := self._keeper:
            with self.tolerating(f"read earlier epochs from {self.save_dir}"):
                entries = keeper.run.training(key, keeper.branch)
                entries = [e for e in entries if e.examples == examples]
                for entry in entries[:1] + entries[1:][-_MOST_EPOCHS:]:
                    then = in_fixed_order(keeper.run.load(entry))
                    history[entry.step] = table_rows(followed_in(then, self.followed), entry)
        return history

    def _scores_of(self, key: str, best: BestEpoch) -> Scores | None:
        """A best epoch with its text: from memory, or after a resume from `save_dir`."""
        if key in self._best_scores and torch.equal(self._best_scores[key].f1, best["f1"]):
            return self._best_scores[key]
        if self._keeper:
            with self.tolerating(f"read the best epoch from {self.save_dir}"):
                run, step = self._keeper.run, best.get("figures", {}).get("step")
                for entry in (entry for entry in run.entries if entry.step == step):
                    scores = in_fixed_order(run.load(entry))
                    if torch.equal(scores.f1, best["f1"]):
                        self._best_scores[key] = scores
                        return scores
        return None
