"""Chats: the text that a list of messages stands for, and what a chat model leaves in its text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

Message = Mapping[str, Any]
Chat = Sequence[Message]

_TEXT_PARTS = ("text", "input_text", "output_text")
_ANSWER_ROLES = ("assistant", "model", "gpt", "ai", "bot", "chatbot")  # in any case
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# A message that has only these says nothing. Any other field may be its text under a wrong name.
_SILENT_FIELDS = {"role", "name", "tool_calls", "function_call", *_REASONING_FIELDS}

_REASONING_TAG = re.compile(r"</?(?:think|thinking|reasoning)>|\[/?THINK\]")
_MARKER = re.compile(
    r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|</?s>|<(?:pad|bos|eos|start_of_turn|end_of_turn)>"
    r"|\[/?INST\]|\A\s*assistant\n"
)
# A template's first turn. Decoding drops its special tokens at most, and the role's name stays.
_FIRST_TURN = re.compile(r"\s*(?:<[^<>]{1,40}>)*(?:system|user)(?:<[^<>]{1,40}>)?\n")


def is_chat(value: object) -> bool:
    """Whether this is a list of messages, going by its first."""
    first = value[0] if isinstance(value, Sequence) and len(value) > 0 else None
    return isinstance(first, Mapping) and "role" in first


def last_answer(chat: Chat, where: str) -> int | None:
    """The position of the last assistant message, if there is one."""
    roles = _roles(chat, where)
    return next((k for k in reversed(range(len(chat))) if roles[k].lower() in _ANSWER_ROLES), None)


def answer_text(chat: Chat, where: str) -> str:
    """What a chat stands for as a prediction or a reference: its last assistant message."""
    position = last_answer(chat, where)
    if position is None:
        roles = ", ".join(dict.fromkeys(_roles(chat, where)))
        raise ValueError(f"{where} is a chat with no assistant message; its roles are {roles}")
    return _content(chat[position], f"{where}[{position}]")


def prompt_text(chat: Chat, where: str) -> str:
    """What a chat shows as a source: all but a closing answer, with roles if there are several."""
    roles = _roles(chat, where)
    if len(roles) > 1 and roles[-1].lower() in _ANSWER_ROLES:
        roles.pop()
    texts = [_content(chat[k], f"{where}[{k}]") for k in range(len(roles))]
    if len(texts) == 1:
        return texts[0]
    return "\n".join(f"{role}: {text}" for role, text in zip(roles, texts, strict=True))


def _roles(chat: Chat, where: str) -> list[str]:
    for k, message in enumerate(chat):
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise TypeError(f"{where}[{k}] is {message!r:.60}; expected a message with a role")
    return [message["role"] for message in chat]


def _content(message: Message, where: str) -> str:
    if not ("content" in message or "tool_calls" in message or set(message) <= _SILENT_FIELDS):
        raise ValueError(f"{where} has no content; its keys are {list(message)}")
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""  # a message that only reasons or calls a tool has none
    is_list = isinstance(content, Iterable) and not isinstance(content, bytes | Mapping)
    texts = [_part(part) for part in content] if is_list else [None]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(
            f"the content of {where} is {content!r:.60}; expected a string, or a list of parts "
            "such as {'type': 'text', 'text': '...'}"
        )
    return "\n".join(filter(None, texts))


def _part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    return part.get("text") if part.get("type", "text") in _TEXT_PARTS else ""


def with_parts(chat: Chat) -> list[dict[str, Any]]:
    """A copy in which each content is a list of parts, as a processor's template expects."""

    def as_part(part: Any) -> dict[str, Any]:
        if not isinstance(part, Mapping):
            return {"type": "text", "text": part}
        # A data set gives each part the fields of all kinds of part, and fills them with None.
        return {"type": "text"} | {key: value for key, value in part.items() if value is not None}

    copy = [dict(message) for message in chat]
    for message in copy:
        if (content := message.get("content")) is not None:
            message["content"] = list(
                map(as_part, [content] if isinstance(content, str) else content)
            )
    return copy


def is_reasoning_tag(text: str) -> bool:
    return bool(_REASONING_TAG.fullmatch(text))


def reasoning_opened_by(prompt: str) -> str:
    """The opening tag at the very end of a prompt, where some templates put it, or nothing."""
    tags = _REASONING_TAG.findall(prompt)
    is_open = tags and "/" not in tags[-1] and prompt.rstrip().endswith(tags[-1])
    return tags[-1] if is_open else ""


def reasoning_of(message: Message) -> str | None:
    """The reasoning that a parser has moved out of a message's content, as TRL's does."""
    return next(filter(None, map(message.get, _REASONING_FIELDS)), None)


def answers_alone(prediction: str, references: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """A prediction and its references, without their leading reasoning blocks.

    A reference that would vanish holds its tag as text, so it stays whole. Beside it, so does a
    prediction that would vanish.
    """
    answer, kept = without_reasoning(prediction), list(map(without_reasoning, references))
    pairs = list(zip(kept, references, strict=True))
    if any(whole and not part for part, whole in pairs):
        answer = answer or prediction
    return answer, tuple(part or whole for part, whole in pairs)


def without_reasoning(text: str) -> str:
    """The text after a leading reasoning block, or nothing if the block never ends.

    Some templates open the block in the prompt, so a closing tag alone ends one too.
    """
    tag = _REASONING_TAG.search(text)
    if tag is None:
        return text
    if "/" in tag[0]:
        return text[tag.end() :].lstrip()
    if text[: tag.start()].strip():
        return text
    return text.partition(f"{tag[0][0]}/{tag[0][1:]}")[2].lstrip()


def leftover_warnings(
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    sources: Sequence[str | None] | None,
) -> dict[str, str]:
    """Warnings, by topic, about predictions that hold more than the model's answer."""
    warnings, total = {}, len(predictions)
    count = sum(map(_begins_with_prompt, predictions, references, sources or [None] * total))
    if 10 * count >= total > 0:  # fewer are the model's own echoes, not the program's mistake
        warnings["prompt"] = (
            f"{count} of {total} predictions begin with their prompt, which is scored too. A "
            "decoder-only model's generate() returns the prompt: take "
            "output[:, input_ids.shape[1]:]"
        )
    for topic, pattern, advice in (
        ("a template marker", _MARKER, "Decode with skip_special_tokens=True"),
        ("a reasoning block", _REASONING_TAG, "To score the answer alone, cut the block off"),
    ):
        found = [tags for text in predictions if (tags := pattern.findall(text))]
        if found:
            usual = {tag for texts in references for text in texts for tag in pattern.findall(text)}
            if unusual := [tag for tags in found if (tag := min({*tags} - usual, default=None))]:
                warnings[topic] = (
                    f"{len(unusual)} of {total} predictions hold {topic} that the references lack "
                    f"({unusual[0]!r}), and it is scored as text. {advice}"
                )
    return warnings


def _begins_with_prompt(prediction: str, references: Sequence[str], source: str | None) -> bool:
    if _FIRST_TURN.match(prediction):
        return not any(map(_FIRST_TURN.match, references))
    if not source:
        return False
    source, prediction = _squeezed(source), _squeezed(prediction)
    if not source or not prediction.startswith(source):
        return False
    for reference in map(_squeezed, references):
        # In copy-editing the reference is close to the source, and a right answer may add no more
        # than the reference does, or some punctuation.
        is_edit = (
            len(prediction) <= max(len(source), len(reference)) + 3
            and SequenceMatcher(None, source[:64], reference[:64]).ratio() > 0.6
        )
        if is_edit or reference.startswith(source):
            return False
    return True


def _squeezed(text: str) -> str:
    """Without spaces and case, which decoding may change."""
    return "".join(text.lower().split())
