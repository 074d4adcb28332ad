"""Keeps each validation's means for a table and a picture, and saves its generations."""

from pathlib import Path
from typing import Any

import lightning as L
from matplotlib.figure import Figure

MEASURES = {"precision": "#059669", "recall": "#ea580c", "f1": "#2563eb"}


class Curve(L.Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        scores = pl_module.bertscore.scores()
        means = {measure: scores.mean(measure) for measure in MEASURES}
        self.rows.append({"step": trainer.global_step, "interval": scores.interval(), **means})
        if trainer.is_global_zero:
            scores.save(self.folder / f"generations-step-{trainer.global_step}.jsonl")

    def table(self) -> str:
        lines = [f"{'step':>5}" + "".join(f"{measure:>11}" for measure in MEASURES)]
        for row in self.rows:
            lines.append(f"{row['step']:5}" + "".join(f"{row[m]:11.6f}" for m in MEASURES))
        return "\n".join(lines)

    def draw(self, path: Path) -> None:
        figure = Figure(figsize=(7, 3.4), layout="constrained")
        axes = figure.subplots()
        steps = [row["step"] for row in self.rows]
        for measure, colour in MEASURES.items():
            values = [row[measure] for row in self.rows]
            label, width = ("F1", 2.5) if measure == "f1" else (measure, 1.2)
            axes.plot(steps, values, "o-", color=colour, lw=width, markersize=4, label=label)
        low, high = zip(*(row["interval"] for row in self.rows), strict=True)
        axes.fill_between(steps, low, high, color=MEASURES["f1"], alpha=0.2, label="95% interval")
        axes.set(xlabel="training step", ylabel="validation BERTScore", xticks=steps[-20:])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
        figure.savefig(path, dpi=130)
