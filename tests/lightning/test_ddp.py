import pytest

from tests.support import ROOT, run, torchrun

pytestmark = pytest.mark.slow
PROGRAMS = ROOT / "tests" / "programs"


@pytest.mark.parametrize(
    ("strategy", "devices", "reports"), [("ddp", 2, 2), ("ddp", 3, 3), ("ddp_spawn", 2, 1)]
)
def test_lightning_ranks_agree_with_one_process(scorer, tmp_path, strategy, devices, reports):
    out = run(PROGRAMS / "ddp.py", strategy, devices, cwd=tmp_path)
    assert out.count("passed") == reports


def test_the_recipes_for_fabric_and_accelerate_are_exact(scorer, tmp_path):
    assert run(*torchrun(2), PROGRAMS / "recipes.py", cwd=tmp_path).count("passed") == 2
