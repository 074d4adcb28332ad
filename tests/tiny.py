"""Tiny random models of every family, with a tokenizer that needs no download."""

import re

import torch
import transformers

from tests.internals.encoder import CALIBRATION_TEXT
from tests.support import WORDS

# With the words that int8 takes its constants from, which a real vocabulary has too.
_KNOWN = re.findall(r"[a-z]+|[0-9]+|[^\w\s]", CALIBRATION_TEXT.lower())
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *sorted({*WORDS, *_KNOWN})]

_BERT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
_BART = {
    "d_model": 32,
    "encoder_layers": 3,
    "decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "max_position_embeddings": 128,
    "init_std": 0.1,
}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 3, "num_heads": 2}
_DEBERTA = _BERT | {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "position_biased_input": False,
}
_PROPHETNET = {
    "hidden_size": 32,
    "num_encoder_layers": 3,
    "num_decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "num_encoder_attention_heads": 2,
    "num_decoder_attention_heads": 2,
    "init_std": 0.1,
}
_LLAMA = _BERT | {"num_key_value_heads": 1}

# name: model type, config
MODELS = {
    **{kind: (kind, _BERT) for kind in ("bert", "roberta", "xlm-roberta", "mpnet")},
    **{kind: (kind, _BERT | {"embedding_size": 16}) for kind in ("albert", "electra", "convbert")},
    **{k: (k, _BART) for k in ("bart", "mbart", "pegasus", "blenderbot", "blenderbot-small")},
    "big_bird": ("big_bird", _BERT | {"sep_token_id": 3}),
    "deberta": ("deberta", _DEBERTA | {"max_relative_positions": 12}),
    "deberta-v2": ("deberta-v2", _DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu"}),
    "deberta-v3": (
        "deberta-v2",
        _DEBERTA | {"position_buckets": 8, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    ),
    "distilbert": (
        "distilbert",
        {"dim": 32, "hidden_dim": 64, "n_layers": 3, "n_heads": 2, "initializer_range": 0.1},
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 2, "initializer_range": 0.1}),
    "gpt_neox": ("gpt_neox", _BERT),  # stands for the families that have no row
    "led": ("led", _BART | {"attention_window": 8, "max_encoder_position_embeddings": 128}),
    "llama": ("llama", _LLAMA),
    "longformer": ("longformer", _BERT | {"attention_window": 8}),
    "modernbert": (
        "modernbert",
        _BERT | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    ),
    "mt5": ("mt5", _T5),
    "prophetnet": ("prophetnet", _PROPHETNET),
    "squeezebert": ("squeezebert", _BERT | {"embedding_size": 32}),
    "t5": ("t5", _T5),
    "xlm": ("xlm", {"emb_dim": 32, "n_layers": 3, "n_heads": 2, "pad_index": 1}),
    "xlnet": ("xlnet", {"d_model": 32, "d_inner": 64, "n_layer": 3, "n_head": 2}),
}


def save_tiny(name, folder, seed=0, **overrides):
    kind, options = MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    transformers.BertTokenizerFast.from_pretrained(folder, model_max_length=120).save_pretrained(
        folder
    )
    ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), **(ids | options | overrides)
    )
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():  # norms and biases start as no-ops, which would hide their misuse
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def save_tiny_nli(name, folder, **overrides):
    """A classifier with random weights, whose labels are in an unusual order and case."""
    labels = {"id2label": {0: "neutral", 1: "Contradiction", 2: "ENTAILMENT"}}
    config = save_tiny(name, folder, **labels, **overrides).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder
