import pytest

from tests.support import ROOT, run


@pytest.mark.parametrize(("strategy", "devices", "reports"), [("ddp", 3, 3), ("ddp_spawn", 2, 1)])
def test_lightning_ranks_agree_with_one_process(scorer, tmp_path, strategy, devices, reports):
    out = run(ROOT / "tests" / "programs" / "ddp.py", strategy, devices, cwd=tmp_path)
    assert out.count("passed") == reports
