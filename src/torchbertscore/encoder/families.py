"""What differs between families of encoders, a row each, keyed by `config.model_type`."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# The largest error of a raw F1 against float32. Only float16 keeps to it on very short texts too.
BOUNDS = {"float16": 1e-4, "float16-plain": 2e-3, "bfloat16": 2e-3, "int8": 4e-3}
# The dtypes that an NLI model may take, and the largest error of a probability in each.
NLI_BOUNDS = {"float32": 1e-3, "float16": 1e-3, "float16-plain": 2e-2}

_FLOAT16 = frozenset({"float16"})
_BOTH_FLOAT16 = _FLOAT16 | {"float16-plain"}
_ALL = _BOTH_FLOAT16 | {"bfloat16", "int8"}


class LayerNames(NamedTuple):
    """What transformers calls the parts of a BERT layer."""

    stack: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    activation: str = "intermediate.intermediate_act_fn"


_DISTILBERT_LAYER = LayerNames(
    "transformer.layer",
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm", "ffn.activation"),
)

_DEBERTA_LAYER = LayerNames(
    query="attention.self.query_proj",
    key="attention.self.key_proj",
    value="attention.self.value_proj",
)


@dataclass(frozen=True)
class Family:
    # How texts are laid end to end. None means token-sorted, padded batches.
    packing: Literal["positions", "table", "t5", "deberta"] | None = None
    # If its layers are BERT's, their parts' names. Such a family runs on our fused layer.
    bert_layer: LayerNames | None = None
    # Whether padding leaves a text's embeddings alone. If not, a batch holds one length.
    pads: bool = True
    # Positions count from after the padding id, and skip it.
    roberta_positions: bool = False
    # Positions start after the padding id, so fewer tokens fit than the table has rows.
    positions_after_padding: bool = False
    # Whether the text gets a space in front. None goes by the tokenizer's class.
    prefix_space: bool | None = None
    # How the slow tokenizer uses its sentencepiece model, if it has one.
    sentencepiece: Literal["plain", "t5", "albert"] | None = None
    # The dtypes whose F1 was measured within their bound, on real weights of this family.
    measured: frozenset[str] = frozenset()
    # The transformers class that loads it, and what to change in its config for that.
    loader: str = "AutoModel"
    config: tuple[tuple[str, object], ...] = ()
    # The attention to ask for, where transformers' own choice might not run on a CPU.
    attention: str | None = None
    # Tensors that a checkpoint may lack, because the model computes them.
    computed: tuple[str, ...] = ()
    # Its layers are one list, one layer that is run many times, or a list for each part.
    layers: Literal["list", "repeated", "parts"] = "list"
    # What its classifier reads, if it can serve as the NLI model.
    head: Literal["first token"] | None = None
    # Why transformers 5 cannot run it.
    refusal: str | None = None


# Not in float16 by default, since the larger ones are known to overflow it.
_T5 = Family("t5", sentencepiece="t5", loader="AutoModelForTextEncoding")
_DEBERTA = Family("deberta", _DEBERTA_LAYER, head="first token")
_ROBERTA = Family("positions", LayerNames(), roberta_positions=True, head="first token")

FAMILIES = {
    "albert": Family("positions", sentencepiece="albert", measured=_FLOAT16, layers="repeated"),
    "bart": Family("table", prefix_space=False, measured=_FLOAT16),
    "bert": Family("positions", LayerNames(), measured=_ALL),
    # It would switch to full attention for good at the first short text, so order would matter.
    "big_bird": Family(sentencepiece="plain", config=(("attention_type", "original_full"),)),
    "blenderbot": Family("table", prefix_space=False),
    "blenderbot-small": Family(),
    "convbert": Family(pads=False),
    "deberta": replace(_DEBERTA, prefix_space=False),
    # mDeBERTa-v3-base exceeds the bound of bfloat16, and DeBERTa-v3-base reaches that of int8.
    "deberta-v2": replace(_DEBERTA, sentencepiece="plain", measured=_BOTH_FLOAT16),
    "distilbert": Family("positions", _DISTILBERT_LAYER, measured=_ALL, head="first token"),
    "electra": Family("positions", LayerNames()),
    "gpt2": Family("positions", prefix_space=True),
    "led": Family(prefix_space=False),
    "longformer": Family(roberta_positions=True, prefix_space=False),
    "mbart": Family("table", sentencepiece="plain"),
    "modernbert": Family("positions", prefix_space=False, measured=_FLOAT16, attention="sdpa"),
    "mpnet": Family(roberta_positions=True, measured=_FLOAT16),
    "mt5": _T5,
    "pegasus": Family("table", sentencepiece="plain", computed=("embed_positions",)),
    "prophetnet": Family(positions_after_padding=True),
    "roberta": replace(_ROBERTA, prefix_space=True, measured=_ALL),
    "squeezebert": Family(),
    "t5": _T5,
    "xlm": Family(layers="parts"),
    "xlm-prophetnet": Family(refusal="transformers 5 dropped XLM-ProphetNet"),
    "xlm-roberta": replace(_ROBERTA, sentencepiece="plain", measured=_FLOAT16),
    "xlnet": Family(sentencepiece="albert"),
}

# These have no row, but number their positions as RoBERTa does, which shortens their limit.
_RELATIVES_OF_ROBERTA = (
    *("camembert", "data2vec-text", "ibert", "luke"),
    *("roberta-prelayernorm", "xlm-roberta-xl", "xmod"),
)

# Dtypes that keep their bound for certain weights of a family, by the signature's `weights`.
_ALSO_MEASURED = {"84079cb92feda911": {"bfloat16"}}  # DeBERTa-v3-base-mnli-fever-anli


def family_of(model_type: str, weights: str = "") -> Family:
    """An unlisted family runs padded, once a check at load shows that padding does no harm."""
    unlisted = Family(positions_after_padding=model_type in _RELATIVES_OF_ROBERTA)
    family = FAMILIES.get(model_type, unlisted)
    return replace(family, measured=family.measured.union(_ALSO_MEASURED.get(weights, ())))
