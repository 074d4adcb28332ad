"""Stand-ins of the real models' shapes, for use with no network."""

from pathlib import Path

from benchmarks.data import NUMBERED_WORDS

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


def random_model(name: str, folder: Path) -> int:
    """Save random weights of the model's shape, with a tokenizer of its own. Gives its layer."""
    from transformers import AutoConfig, AutoModel, BertTokenizerFast

    if name not in SHAPES:
        raise SystemExit(f"--random-weights knows the shapes of {', '.join(SHAPES)}")
    kind, width, layers, heads, tuned = SHAPES[name]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *NUMBERED_WORDS]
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
