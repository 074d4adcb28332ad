"""A page for trying pairs: python examples/playground.py [--model NAME] [--port N]"""

import argparse
import json
import os
import warnings
from dataclasses import replace
from functools import cache
from html import escape

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import gradio as gr
import numpy as np

from torchbertscore import Alignment, BERTScoreWarning, Scorer

BOXES = ("Prediction", "Reference")
RESCALE = "Rescale with the baseline"
MOST_NUMBERED, MOST_PLOTTED = 24, 100  # tokens a side, in the heat map
EXAMPLES = [
    ["A cat was sitting on the mat.", "The cat sat on the mat."],
    ["The flight leaves at 9 from Oslo.", "The flight does not leave until 11."],
    ["鲸鱼喜欢唱歌", "铁路票价昂贵"],  # unrelated, and unknown to an English model
]

# Runs in the browser. An answer comes with its question, and is shown only while the boxes hold it.
SHOW_IF_CURRENT = """(answer, ...boxes) => {
  const [question, html] = JSON.parse(answer);
  return boxes.every((value, k) => value === question[k]) ? html : "<p>Scoring…</p>";
}"""

# After a request that fails, Gradio reloads the page, which empties the boxes. So none may fail.
WAIT_FOR_SERVER = """<script>
const fetchOnce = window.fetch;
window.fetch = (...request) => fetchOnce(...request).catch(async (error) => {
  if (error.name === "AbortError" || !String(request[0]).includes("/run/")) throw error;
  document.querySelector("#alignment p")?.replaceChildren("Waiting for the server…");
  await new Promise((resolve) => setTimeout(resolve, 1000));
  return window.fetch(...request);
});
</script>"""

# On a phone the heat map keeps its size, and scrolls under its labels.
STYLE = """
.heatmap { overflow: auto; max-height: 90vh; }
.heatmap :is(table, tr, th, td) { border: 0 !important; margin: 0; }
.heatmap table { width: max-content; border-collapse: separate; border-spacing: 0; }
.heatmap :is(th, td) { padding: 2px 3px !important; font: 12px/14px system-ui, sans-serif; }
.heatmap th { position: sticky; top: 0; left: 0; background: var(--body-background-fill);
  white-space: nowrap; text-align: right; vertical-align: bottom; }
.heatmap thead th { z-index: 1; text-align: center; }
.heatmap thead th:first-child { z-index: 2; }
.heatmap thead span { writing-mode: sideways-lr; }
.heatmap .unknown { text-decoration: underline dotted 2px; }
.heatmap .best { box-shadow: inset 0 0 0 2px #ea580c; }
"""


def notes_on(alignment: Alignment) -> tuple[str, ...]:
    """The library's warnings advise settings that this page lacks, so it has its own."""
    notes = []
    sides = alignment.prediction, alignment.reference
    for box, side, end, unknown in zip(
        BOXES, sides, alignment.unscored, alignment.unknown, strict=True
    ):
        length = sum(not token.special for token in side)
        if not length:
            notes.append(f"The {box} box is empty, so there is nothing to match.")
        if end:
            notes.append(f"Only the first {length} tokens in the {box} box are scored.")
        if 2 * len(unknown) > length:
            notes.append(f"The model knows little of the {box} box, so the score is too high.")
    return tuple(notes)


def heat_map(alignment: Alignment) -> str:
    """A table, whose labels stay readable on a screen that would shrink `alignment.plot()`."""
    sides = alignment.prediction, alignment.reference
    rows, columns = ([k for k, token in enumerate(side) if not token.special] for side in sides)
    longest = max(len(rows), len(columns))
    if alignment.similarities is None or longest > MOST_PLOTTED:
        return f"<p><i>A heat map is drawn for 1 to {MOST_PLOTTED} tokens in each box.</i></p>"
    low = min(np.quantile(alignment.similarities, 0.3), 0.9)  # most cells are mismatches

    def label(side: int, place: int) -> str:
        kind = "unknown" if place in alignment.unknown[side] else ""
        text = escape(sides[side][place].token.strip()[:16] or "…")
        return f'<th><span class="{kind}">{text}</span></th>'

    def cell(row: int, column: int) -> str:
        value = alignment.similarities[row, column]
        kind = "best" if column == sides[0][row].match or row == sides[1][column].match else ""
        style = f"background:rgba(59,130,246,{max(0, (value - low) / (1 - low)):.2f})"
        text = f"{value:.2f}" if longest <= MOST_NUMBERED else ""
        return f'<td class="{kind}" style="{style}" title="{value:.3f}">{text}</td>'

    head = "".join(label(1, column) for column in columns)
    body = "".join(f"<tr>{label(0, r)}{''.join(cell(r, c) for c in columns)}</tr>" for r in rows)
    return (
        "<p><small>The similarity of each token of the prediction (rows) to each of the reference "
        "(columns). Best matches are framed, and a large map scrolls.</small></p>"
        '<div class="heatmap" tabindex="0">'
        f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def build(model: str, lang: str) -> gr.Blocks:
    @cache
    def scorer(rescale: bool) -> Scorer:
        return Scorer(model, lang=lang, rescale_with_baseline=rescale)

    def explain(prediction: str, reference: str, rescale: bool) -> str:
        try:
            chosen = scorer(rescale)
        except ValueError:
            return escape(f"{model} has no baseline for {lang!r}. Untick “{RESCALE}”.")
        try:
            alignment = chosen.align(prediction, reference)
        except (ValueError, RuntimeError, MemoryError) as error:
            return escape(f"These texts could not be scored: {error!r}")
        return replace(alignment, warnings=notes_on(alignment)).to_html() + heat_map(alignment)

    def answer_to(prediction: str, reference: str, rescale: bool) -> str:
        question = prediction, reference, rescale
        return json.dumps([question, explain(*question)])

    heading = f"# BERTScore playground\n`{model}`, layer {scorer(False).settings.num_layers}"
    with gr.Blocks(title="BERTScore playground", analytics_enabled=False) as page:
        gr.Markdown(heading)
        with gr.Row():
            texts = [
                gr.Textbox(text, label=label, lines=2, max_lines=8)
                for text, label in zip(EXAMPLES[0], BOXES, strict=True)
            ]
        boxes = [*texts, gr.Checkbox(label=RESCALE)]
        button = gr.Button("Score", variant="primary")
        gr.Examples(EXAMPLES, texts)
        answer = gr.Textbox('[[], ""]', visible="hidden")
        result = gr.HTML("<p>Scoring…</p>", elem_id="alignment", padding=False)
        edits = [box.change for box in boxes]
        # Gradio runs an event's listeners in order, so the old result goes before the request.
        showing = [answer.change, *edits]
        gr.on(showing, None, [answer, *boxes], result, js=SHOW_IF_CURRENT, trigger_mode="multiple")
        # What changes during a run is scored when that run ends.
        asking = [page.load, button.click, *edits]
        # Without the queue, each run is one request, which `WAIT_FOR_SERVER` can send again.
        gr.on(asking, answer_to, boxes, answer, trigger_mode="always_last", queue=False)
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--lang", default="en")
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    warnings.simplefilter("ignore", BERTScoreWarning)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    page = build(args.model, args.lang)
    page.launch(
        server_name="127.0.0.1",
        server_port=args.port,
        theme=theme,
        css=STYLE,
        head=WAIT_FOR_SERVER,
        run_history=False,  # it would keep every typed text in the browser's storage
    )
