"""Run under torchrun. Runs the recipe in docs/distributed.md with Fabric and with Accelerate."""

import re
import warnings

from accelerate import Accelerator
from lightning import Fabric
from torch.utils.data import DataLoader

from tests.loops import expected, rows
from tests.support import ROOT, SMALL, assert_close, end_rank
from torchbertscore import BERTScore, BERTScoreWarning, Scorer, collate

warnings.simplefilter("error", BERTScoreWarning)
page = (ROOT / "docs" / "distributed.md").read_text("utf-8")
exec(re.search(r"(?ms)^```python\n(def evaluate.*?)^```", page)[1], recipe := {})

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
data = [{"source": row["pred"], "references": row["refs"]} for row in rows(11)]
alone = expected(Scorer(SMALL, idf=True), 11)
for prepare in (fabric.setup_dataloaders, accelerator.prepare):
    metric, loader = BERTScore(SMALL, idf=True), prepare(DataLoader(data, 4, collate_fn=collate))
    means = recipe["evaluate"](lambda batch: batch["source"], loader, metric)
    assert_close(means["bertscore_f1"], alone.mean())
    assert len(metric.last_scores) == 11
for batch in loader:
    sides = (batch["source"], batch["references"])
    metric.update(*(accelerator.gather_for_metrics(s, use_gather_object=True) for s in sides))
assert_close(metric.scores(), alone)
print("passed\n", end="")
end_rank()
