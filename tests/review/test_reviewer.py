"""The reviewer and its folder, with no trainer."""

import json
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from tests.internals.paper import Moment, Reviewer, dashboards
from tests.support import assert_close, read_wandb, run, sentences
from torchbertscore import BERTScoreWarning, compare, compare_runs

pytestmark = pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")

REFS = sentences(6, 0)


@pytest.fixture(scope="module")
def epochs(scorer):
    """The second is the best."""
    answers = sentences(6, 1), REFS, [f"{ref} and more" for ref in REFS], sentences(6, 2)
    return [scorer.score(preds, REFS, ids=range(6)) for preds in answers]


@pytest.fixture
def evaluate(scorer, epochs):
    def call(reviewer, epoch, step=None):
        review = reviewer.review(
            epochs[epoch], scorer, Moment("fit", step or 10 * epoch + 10, epoch)
        )
        reviewer.save(review)
        return review, reviewer.tables(review)

    return call


def resumed(reviewer, step):
    twin = Reviewer(followed=2, save_dir=reviewer.save_dir)
    twin.load_state_dict(reviewer.state_dict())
    twin.start_training(step)
    return twin


def test_it_imports_no_trainer_and_no_logger():
    code = "import sys, torchbertscore.review.dashboards; print(*sys.modules)"
    assert not {"lightning", "pytorch_lightning", "wandb"} & set(run("-c", code).split())


def test_one_wandb_table_shows_how_an_answer_changed_also_across_a_resume(
    evaluate, epochs, tmp_path
):
    import wandb

    reviewer = Reviewer(followed=2, save_dir=tmp_path / "scores")
    evaluate(reviewer, 0), evaluate(reviewer, 1)
    evaluate(reviewer := resumed(reviewer, 20), 2)
    review, tables = evaluate(reviewer, 3)
    assert_close(review.values["bertscore_f1_vs_best"], compare(epochs[3], epochs[1]).difference)
    with wandb.init(dir=tmp_path, mode="offline") as board:
        dashboards.to_wandb(board, review, tables, "step", 40, str.upper)
        assert board.summary["BERTSCORE_BEST_STEP"] == 20
    found = read_wandb(tmp_path)
    path = found["files"] / found["history"][0]["BERTSCORE_FOLLOWED.path"]
    table = json.loads(path.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["step"], row["prediction"]) for row in rows] == [
        (10 * epoch + 10, epochs[epoch].predictions[k]) for k in (1, 4) for epoch in range(4)
    ]


def test_the_followed_examples_keep_the_first_epoch_and_the_latest(evaluate):
    reviewer = Reviewer(worst=0, followed=1)
    *_, (_, tables) = (evaluate(reviewer, 0, step) for step in range(1, 104))
    steps = [rows[0]["step"] for rows in tables["bertscore_followed"].earlier]
    assert steps == [1, *range(5, 103)]


def test_branches_are_all_listed_and_never_share_a_curve(evaluate, epochs, tmp_path):
    (first := Reviewer(save_dir=tmp_path)).start_training(0)
    evaluate(first, 0)
    first_again, second = resumed(first, 10), resumed(first, 10)
    evaluate(first_again, 2, 20), evaluate(second, 1, 20), evaluate(second, 1, 30)
    evaluate(resumed(first_again, 20), 3, 40)
    assert len(json.loads((tmp_path / "run-1" / "run.json").read_text())["scores"]) == 5
    with pytest.warns(BERTScoreWarning, match="2 validations .* another branch"):
        rows = compare_runs(tmp_path).rows
    assert_close([row.mean for row in rows], [epochs[k].mean() for k in (0, 2, 3)])


@pytest.mark.parametrize("is_remote", [False, True])
def test_writers_that_race_for_one_name_lose_nothing(evaluate, tmp_path, is_remote):
    folder = f"memory://{uuid.uuid4().hex}" if is_remote else str(tmp_path)
    (first := Reviewer(save_dir=folder)).start_training(0)
    writers, interval = [resumed(first, 5) for _ in range(4)], sys.getswitchinterval()
    review, _ = evaluate(Reviewer(), 0)
    # fsspec's memory store is not safe for threads, so there the writers take turns.
    with ThreadPoolExecutor(1 if is_remote else 4) as pool:
        try:
            sys.setswitchinterval(1e-5)
            list(pool.map(lambda writer: [writer.save(review) for _ in range(5)], writers))
        finally:
            sys.setswitchinterval(interval)
    with fsspec.open(f"{folder}/run-1/run.json") as file:
        listed = [entry["file"] for entry in json.load(file)["scores"]]
    assert len(set(listed)) == len(listed) == len(fsspec.open_files(f"{folder}/*/*.jsonl")) == 20


def test_an_old_checkpoints_best_epoch_moves_to_todays_key(evaluate, scorer, epochs):
    evaluate(old := Reviewer(), 1)
    (best,) = old.state_dict()["best"].values()
    found = {}
    for version in (2, 3):  # in today's version, another key is another metric's
        (reviewer := Reviewer()).load_state_dict(
            old.state_dict() | {"version": version, "best": {"val/val/f1": best}}
        )
        found[version] = evaluate(reviewer, 0)[0].figures.get("f1_vs_best"), list(reviewer.best)
    gap = pytest.approx(compare(epochs[0], epochs[1]).difference)
    assert found == {2: (gap, ["bertscore_f1"]), 3: (None, ["val/val/f1", "bertscore_f1"])}


def test_a_store_that_fsspec_does_not_know_is_refused_at_once():
    with pytest.raises(ValueError, match="fsspec cannot open nowhere://runs"):
        Reviewer(save_dir="nowhere://runs")
