"""Stand-ins of the real models' shapes and the real data's lengths, for use with no network."""

from pathlib import Path
from typing import Any

import numpy as np

# model type, width, layers, heads, tuned layer
SHAPES = {
    "distilbert-base-uncased": ("distilbert", 768, 6, 12, 5),
    "roberta-large": ("roberta", 1024, 24, 16, 17),
    "microsoft/deberta-base-mnli": ("deberta", 768, 12, 12, 9),
    "microsoft/deberta-xlarge-mnli": ("deberta", 1024, 48, 16, 40),
    "microsoft/deberta-v3-base": ("deberta-v2", 768, 12, 12, 9),
}
_RELATIVE = {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "position_biased_input": False,
}
_EXTRAS = {
    "distilbert": {},
    "roberta": {"max_position_embeddings": 514, "pad_token_id": 0, "type_vocab_size": 2},
    "deberta": _RELATIVE,
    "deberta-v2": _RELATIVE | {"position_buckets": 256, "share_att_key": True},
}
WORDS = [f"w{number}" for number in range(8000)]


def random_model(name: str, folder: Path) -> int:
    """Save random weights of the model's shape, with a tokenizer for `WORDS`. Gives its layer."""
    from transformers import AutoConfig, AutoModel, BertTokenizerFast

    if name not in SHAPES:
        raise SystemExit(f"--random-weights knows the shapes of {', '.join(SHAPES)}")
    kind, width, layers, heads, tuned = SHAPES[name]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    BertTokenizerFast.from_pretrained(folder, model_max_length=512).save_pretrained(folder)
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(vocabulary),
        hidden_size=width,
        **{"hidden_dim" if kind == "distilbert" else "intermediate_size": 4 * width},
        num_hidden_layers=layers,
        num_attention_heads=heads,
        **_EXTRAS[kind],
    )
    AutoModel.from_config(config).save_pretrained(folder)
    return tuned


def random_rows(count: int, references: int) -> list[dict[str, Any]]:
    """Sentences of about 25 tokens, with a long tail as in news text."""
    rng = np.random.default_rng(references)

    def sentence(length: float) -> str:
        return " ".join(WORDS[i] for i in rng.integers(len(WORDS), size=3 + int(length)))

    rows = []
    for length in rng.gamma(3, 7, count):
        texts = [sentence(length * rng.uniform(0.8, 1.2)) for _ in range(references + 1)]
        rows.append({"prediction": texts[0], "reference": texts[1], "references": texts[1:]})
    return rows
