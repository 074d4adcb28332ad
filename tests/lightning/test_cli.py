import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

from tests.loops import QUIET, Module, expected, loader
from tests.support import SMALL, assert_close
from torchbertscore import BERTScore, Scorer


class App(Module):
    def __init__(self, bertscore: BERTScore):
        super().__init__(bertscore)

    def val_dataloader(self):
        return loader(10)


def test_a_lightning_cli_app_takes_the_settings_from_yaml(tmp_path, monkeypatch):
    def app(**settings):
        metric = {"class_path": "torchbertscore.BERTScore", "init_args": settings}
        callback = {
            "class_path": "torchbertscore.lightning.BERTScoreCallback",
            "init_args": {"worst": 2},
        }
        config = {"model": {"bertscore": metric}, "trainer": QUIET | {"callbacks": [callback]}}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        monkeypatch.setattr("sys.argv", ["app", "validate", "--config", "c.yaml"])
        return LightningCLI(App, seed_everything_default=False)

    monkeypatch.chdir(tmp_path)
    settings = {"model": SMALL, "lang": "en", "idf": True, "num_layers": 2}
    cli = app(**settings)
    assert settings.items() <= vars(cli.model.bertscore.settings).items()
    assert_close(
        cli.trainer.callback_metrics["bertscore_f1"], expected(Scorer(**settings), 10).mean()
    )
    with pytest.raises(SystemExit):
        app(model=SMALL, idff=True)
