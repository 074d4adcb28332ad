"""Where the texts that were too long were cut."""

from collections.abc import Iterable

from torchbertscore.results.alignment import scored_length
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.text.tokenizer import Tokenizer


def scored_lengths(embedder: Embedder, texts: Iterable[str]) -> dict[str, int]:
    """For each of these texts that is cut, how many of its characters are scored."""
    tokenizer = embedder.tokenizer
    if not isinstance(tokenizer, Tokenizer):  # a user's own tokenizer cannot spell its tokens
        return {}
    return {
        text: scored_length(text, tokenizer.spell(text, tokens)[tokens.start : tokens.stop])
        for text, tokens in embedder.tokenize(texts, {}).items()
        if tokens.truncated
    }
