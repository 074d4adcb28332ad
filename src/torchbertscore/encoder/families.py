"""What differs between families of encoders, a row each, keyed by `config.model_type`."""

from dataclasses import dataclass
from typing import Literal

_FLOAT16 = frozenset({"float16"})
_ALL = _FLOAT16 | {"float16-plain", "bfloat16", "int8"}


@dataclass(frozen=True)
class Family:
    # How texts are laid end to end. None means token-sorted, padded batches.
    packing: Literal["positions", "table", "t5", "deberta"] | None = None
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
    refusal: str | None = None

    @property
    def offsets_positions(self) -> bool:
        """Whether the first `pad_token_id + 1` rows of the position table hold no position."""
        return self.roberta_positions or self.positions_after_padding


# Not in float16 by default, since the larger ones are known to overflow it.
_T5 = Family("t5", sentencepiece="t5")

FAMILIES = {
    "albert": Family("positions", sentencepiece="albert", measured=_FLOAT16),
    "bart": Family("table", prefix_space=False, measured=_FLOAT16),
    "bert": Family("positions", measured=_ALL),
    "big_bird": Family(sentencepiece="plain"),
    "blenderbot": Family("table", prefix_space=False),
    "blenderbot-small": Family(),
    "convbert": Family(pads=False),
    "deberta": Family("deberta", prefix_space=False),
    "deberta-v2": Family("deberta", sentencepiece="plain"),
    "distilbert": Family("positions", measured=_ALL),
    "electra": Family("positions"),
    "gpt2": Family("positions", prefix_space=True),
    "led": Family(prefix_space=False),
    "longformer": Family(roberta_positions=True, prefix_space=False),
    "mbart": Family("table", sentencepiece="plain"),
    "modernbert": Family("positions", prefix_space=False, measured=_FLOAT16),
    "mpnet": Family(roberta_positions=True, measured=_FLOAT16),
    "mt5": _T5,
    "pegasus": Family("table", sentencepiece="plain"),
    "prophetnet": Family(positions_after_padding=True),
    "roberta": Family("positions", roberta_positions=True, prefix_space=True, measured=_ALL),
    "squeezebert": Family(),
    "t5": _T5,
    "xlm": Family(),
    "xlm-prophetnet": Family(refusal="transformers 5 dropped XLM-ProphetNet"),
    "xlm-roberta": Family(
        "positions", roberta_positions=True, sentencepiece="plain", measured=_FLOAT16
    ),
    "xlnet": Family(sentencepiece="albert"),
}


def family_of(model_type: str) -> Family:
    """An unlisted family runs padded, once a check at load shows that padding does no harm."""
    return FAMILIES.get(model_type, Family())
