"""A page for trying pairs: python examples/playground.py [--model NAME] [--port N]"""

import argparse
import os
from functools import cache
from typing import Any

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import gradio as gr
import matplotlib.pyplot as plt

from torchbertscore import Scorer

plt.switch_backend("Agg")  # no windows: Gradio draws in its own threads

MOST_PLOTTED = 100  # tokens a side, beyond which a heat map has no labels
EXAMPLES = [
    ["A cat was sitting on the mat.", "The cat sat on the mat."],
    ["The flight leaves at 9 from Oslo.", "The flight does not leave until 11."],
    ["鲸鱼喜欢唱歌", "铁路票价昂贵"],  # unrelated, and unknown to an English model
]


def build(model: str, lang: str) -> gr.Blocks:
    @cache
    def scorer(rescale: bool) -> Scorer:
        return Scorer(model, lang=lang, rescale_with_baseline=rescale)

    def explain(prediction: str, reference: str, rescale: bool) -> tuple[str, Any]:
        try:
            alignment = scorer(rescale).align(prediction, reference)
        except ValueError as error:
            raise gr.Error(str(error)) from None
        if alignment.similarities is None or max(alignment.similarities.shape) > MOST_PLOTTED:
            note = f"<p><i>A heat map is drawn for 1 to about {MOST_PLOTTED} tokens a side.</i></p>"
            return alignment.to_html() + note, None
        plt.close(figure := alignment.plot())  # or pyplot would keep every figure
        return alignment.to_html(), figure

    heading = f"# BERTScore playground\n`{model}`, layer {scorer(False).settings.num_layers}"
    with gr.Blocks(title="BERTScore playground", analytics_enabled=False) as page:
        gr.Markdown(heading)
        with gr.Row():
            texts = [
                gr.Textbox(text, label=label, lines=2, max_lines=8)
                for text, label in zip(EXAMPLES[0], ("Prediction", "Reference"), strict=True)
            ]
        rescale = gr.Checkbox(label="Rescale with the baseline")
        button = gr.Button("Score", variant="primary")
        examples = gr.Examples(EXAMPLES, texts)
        outputs = [gr.HTML(elem_id="alignment"), gr.Plot(show_label=False, format="png")]
        events = [page.load, button.click, rescale.change, examples.load_input_event.then]
        for event in events:
            event(explain, [*texts, rescale], outputs)
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert-base-uncased")
    parser.add_argument("--lang", default="en")
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    build(args.model, args.lang).launch(server_name="127.0.0.1", server_port=args.port, theme=theme)
