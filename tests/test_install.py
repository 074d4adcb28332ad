"""The package as users get it: from a wheel and from a git URL, away from the checkout."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, SMALL, run, start, torchrun

CONFIG = "defaults:\n  - metric: bertscore_fast\n  - _self_\n"
APP = """
import hydra, lightning as L, torch, torchbertscore
from torchbertscore.lightning import BERTScoreCallback

class Module(L.LightningModule):
    def __init__(self, metric):
        super().__init__()
        self.bertscore = metric

    def validation_step(self, batch, batch_idx):
        self.bertscore.update(*batch)
        self.log_dict(self.bertscore)

@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(config):
    data = [("general kenobi", ["the sun is shining"])]
    loader = torch.utils.data.DataLoader(data, collate_fn=torchbertscore.collate)
    trainer = L.Trainer(accelerator="cpu", logger=False, callbacks=[BERTScoreCallback()])
    (result,) = trainer.validate(Module(hydra.utils.instantiate(config.metric)), loader)
    print(torchbertscore.__file__, result["val/bertscore_f1"])

main()
"""


def test_another_hydra_app_gets_only_the_metric_group(tmp_path):
    from hydra import initialize_config_dir
    from hydra.core.global_hydra import GlobalHydra

    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        configs = GlobalHydra.instance().config_loader()
        assert set(configs.list_groups("")) == {"hydra", "metric"}
        assert "bertscore_fast" in configs.get_group_options("metric")


@pytest.mark.install
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_scores_by_its_shipped_config(kind, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run("-m", "build", "--outdir", tmp_path / "dist", ROOT)  # by way of the source archive
        (source,) = (tmp_path / "dist").glob("*.whl")
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run("-m", "pip", "--python", python, "install", "--no-deps", "--ignore-installed", source)
    # The dependencies are borrowed. A path in a .pth file brings no editable install with it.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    app = tmp_path / "app"
    app.mkdir()
    (app / "config.yaml").write_text(CONFIG)
    (app / "app.py").write_text(APP)
    origin, f1 = run("app.py", python=python, cwd=app, env={"PYTHONPATH": ""}).split()[-2:]
    assert Path(origin).is_relative_to(packages) and Path(origin).with_name("py.typed").exists()
    assert float(f1) == pytest.approx(0.5732481, abs=1e-5)
    command = shutil.which("torchbertscore", path=python.parent)
    assert "calibrate" in subprocess.check_output([command, "--help"], text=True)
    if kind == "wheel":
        assert_check_passes_and_can_fail(command, python, app)


def assert_check_passes_and_can_fail(command, python, folder):
    def verdict(*program, **options):
        sample = ["-m", SMALL, "-c", "A river.", "-r", "A bridge."]
        process = start(*program, "check", "--json", *sample, python=python, cwd=folder, **options)
        out, err = process.communicate(timeout=900)
        assert out, err[-3000:]
        ranks = json.loads(out)["ranks"]
        return process.returncode, [rank["encoder"]["device"]["value"] for rank in ranks]

    # The checkout's root brings the simulator, and not the package, which lies under src.
    simulated = ["-m", "tests.simulator"]
    faulty = [*simulated, ROOT / "tests/cuda/faults.py", "long_attention"]
    assert verdict(command, env={"PYTHONPATH": ""}) == (0, ["cpu"])
    assert verdict(*torchrun(2), "-m", "torchbertscore", "--") == (0, ["cpu", "cpu"])
    assert verdict(*simulated, "-m", "torchbertscore") == (0, ["cuda:0"])
    assert verdict(*faulty) == (1, ["cuda:0"])
