"""What the tests need of the code for chats."""

from torchbertscore.text.chat import answer_text, leftover_warnings, prompt_text, without_reasoning

__all__ = ["answer_text", "leftover_warnings", "prompt_text", "without_reasoning"]
