import json

import pytest

from tests.cuda import faults
from tests.cuda.devices import IS_AMPERE, ON_GPU
from tests.support import sentences
from tests.tiny import save_tiny_nli
from torchbertscore.cli.main import main
from torchbertscore.encoder import isolation
from torchbertscore.encoder.encoder import Encoder

# The command shows warnings in its own way, and does not raise them.
pytestmark = [ON_GPU[0], pytest.mark.usefixtures("fresh")]


@pytest.fixture
def check(bert, tmp_path, capsys):
    for seed, name in enumerate("cr"):
        (tmp_path / name).write_text("\n".join(sentences(20, seed)))

    def call(*more):
        files = ["-c", tmp_path / "c", "-r", tmp_path / "r"]
        status = main(list(map(str, ["check", "-m", bert, "-l", 2, "--json", *files, *more])))
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return report, {found["name"]: found["ok"] for found in report["ranks"][0]["checks"]}

    return call


def test_a_sound_gpu_passes_every_check(check, tmp_path):
    nli = save_tiny_nli("deberta-v2", tmp_path / "nli")
    report, results = check("--entailment", nli, "--support", nli)
    assert report["ok"] and set(results.values()) == {True} and len(results) == 8
    (rank,) = report["ranks"]
    assert rank["encoder"]["device"]["value"] == rank["nli"]["device"]["value"] == "cuda:0"
    assert rank["support"]["device"]["value"] == "cuda:0"
    rows = {row["dtype"]: row for row in report["dtypes"]}
    assert list(rows) == ["float32", "float16", "float16-plain", *["bfloat16"] * IS_AMPERE]
    assert rows["float16"]["largest_error"] < rows["float16-plain"]["largest_error"]
    assert all(row["peak_bytes"] > 0 and row["pairs"] == 20 for row in rows.values())


def ignore_the_trainers_precision(patch):
    patch.setattr(isolation, "_exact_products", lambda *_: None)


def never_offload(patch):
    hoard, offload = [], Encoder.offload
    patch.setattr(
        Encoder, "offload", lambda e: [hoard.extend(t.data for t, _ in e._host), offload(e)]
    )


@pytest.mark.parametrize(
    ("plant", "failing"),
    [
        (faults.long_attention, {"runs as planned", "dtypes"}),
        (faults.nan_kernel, {"dtypes"}),  # in float16, which this narrow model does not use
        (ignore_the_trainers_precision, {"TF32 and autocast"}),
        (never_offload, {"memory comes back"}),
    ],
)
def test_a_planted_fault_fails_its_check(check, monkeypatch, plant, failing):
    plant(monkeypatch)
    report, results = check()
    assert not report["ok"] and {name for name, ok in results.items() if ok is False} == failing
