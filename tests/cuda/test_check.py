import json

import pytest

from tests.cuda import faults
from tests.cuda.devices import IS_AMPERE, ON_GPU
from tests.internals import encoder as internals
from tests.support import sentences
from tests.tiny import save_tiny_nli

# The command shows warnings in its own way, and does not raise them.
pytestmark = [ON_GPU[0], pytest.mark.usefixtures("fresh")]


@pytest.fixture
def check(bert, tmp_path, capsys):
    for seed, name in enumerate("cr"):
        (tmp_path / name).write_text("\n".join(sentences(20, seed)))

    def call(*more):
        files = ["-c", tmp_path / "c", "-r", tmp_path / "r"]
        status = internals.run_command(
            list(map(str, ["check", "-m", bert, "-l", 2, "--json", *files, *more]))
        )
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return report, {found["name"]: found["ok"] for found in report["ranks"][0]["checks"]}

    return call


def test_a_sound_gpu_passes_every_check(check, tmp_path):
    nli = save_tiny_nli("deberta-v2", tmp_path / "nli")
    report, results = check("--entailment", nli, "--support", nli)
    assert results.pop("known as") is None
    assert report["ok"] and set(results.values()) == {True} and len(results) == 9
    (rank,) = report["ranks"]
    assert rank["encoder"]["device"]["value"] == rank["entailment"]["device"]["value"] == "cuda:0"
    assert rank["support"]["device"]["value"] == "cuda:0"
    rows = {row["dtype"]: row for row in report["dtypes"]}
    assert list(rows) == ["float32", "float16", "float16-plain", *["bfloat16"] * IS_AMPERE]
    assert rows["float16"]["largest_error"] < rows["float16-plain"]["largest_error"]
    assert all(row["peak_bytes"] > 0 and row["pairs"] == 20 for row in rows.values())


@pytest.mark.parametrize(
    ("plant", "failing"),
    [
        (faults.long_attention, {"runs as planned", "dtypes"}),
        (internals.ignore_the_trainers_precision, {"TF32 and autocast"}),
        (internals.never_offload, {"memory comes back"}),
    ],
)
def test_a_planted_fault_fails_its_check(check, monkeypatch, plant, failing):
    plant(monkeypatch)
    report, results = check()
    assert not report["ok"] and {name for name, ok in results.items() if ok is False} == failing


def test_a_faulty_dtype_fails_the_check_only_where_it_is_used(check, monkeypatch):
    faults.nan_kernel(monkeypatch)  # in float16, which this narrow model does not use by default
    report, _ = check()
    assert report["ok"] and "float16" not in report["advice"].values()
    assert [row["dtype"] for row in report["dtypes"] if row["faults"]] == ["float16"]
    assert not check("--encoder_dtype", "float16")[0]["ok"]
