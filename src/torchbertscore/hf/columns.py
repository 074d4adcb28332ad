"""What a row's columns hold: a prompt and references as text, images, and token ids."""

import json
from collections.abc import Mapping
from typing import Any

from torchbertscore.inputs import check_prompt, check_references, check_rows
from torchbertscore.text.chat import is_chat, last_answer, with_parts

Row = Mapping[str, Any]

# The first that a row has is its answer. Those that the model is trained on come first.
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ANSWER_COLUMNS = ("completion", "chosen", *_CHAT_COLUMNS, "references", "reference")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def texts_of(row: Row, where: str) -> tuple[Any, tuple[str, ...]]:
    """The prompt and the references that a row has as texts or chats. Either may be missing."""
    prompt: Any = row.get("prompt")
    references: tuple[str, ...] = ()
    if column := next((name for name in _ANSWER_COLUMNS if name in row), None):
        answer = _from_sharegpt(row[column])
        if is_chat(answer):  # the last assistant message is the answer to all that comes before it
            position = last_answer(answer, f"{where}[{column!r}]")
            earlier = list(answer[:position])
            if is_chat(prompt) and earlier[: len(prompt)] != prompt and column not in _CHAT_COLUMNS:
                earlier = [*prompt, *earlier]
            prompt = earlier or prompt
            if position is None:
                answer = None
        elif column == "chosen" and _all_begin_with(prompt, answer, row.get("rejected")):
            answer = answer.removeprefix(prompt)
        if answer is not None:
            references = check_references(answer, f"{where}[{column!r}]")
    return None if prompt is None else check_prompt(prompt, f"the prompt of {where}"), references


def _all_begin_with(prompt: Any, *texts: Any) -> bool:
    return isinstance(prompt, str) and all(
        isinstance(t, str) and t.startswith(prompt) for t in texts
    )


def _from_sharegpt(value: Any) -> Any:
    """Messages with `from` and `value` get a role and content."""
    is_sharegpt = isinstance(value, list) and value and isinstance(value[0], Mapping)
    if not (is_sharegpt and {"from", "value"} <= set(value[0])):
        return value
    return [
        {"role": _SHAREGPT_ROLES.get(m["from"], m["from"]), "content": m["value"]} for m in value
    ]


def template_options_of(row: Row) -> dict[str, Any]:
    """What TRL passes to the chat template."""
    tools = row.get("tools")
    tools = json.loads(tools) if isinstance(tools, str) else tools
    return {"tools": tools or None, **row.get("chat_template_kwargs", {})}


def images_of(row: Row, prompt: Any, where: str) -> tuple[Any, list[Any]]:
    """The prompt with a part for each image, and the images in its order.

    As in TRL, the row's images fill the parts of type "image" that hold none. If the chat has no
    such parts, they stand before the first user message's text.
    """
    waiting = [row["image"]] if "image" in row else list(row.get("images", ()))
    if not is_chat(prompt):
        return prompt, [_loaded(image, where) for image in waiting]
    if not waiting and all(isinstance(message.get("content"), str | None) for message in prompt):
        return prompt, []
    chat = with_parts(prompt)
    parts = [part for message in chat for part in message.get("content") or ()]
    if other := {part["type"] for part in parts} & {"audio", "input_audio", "video"}:
        raise ValueError(f"{where} is a chat with {min(other)}; only text and images are supported")
    places = [part for part in parts if part["type"] in ("image", "image_url")]
    if waiting and not places:
        places = [{"type": "image"} for _ in waiting]
        next((m for m in chat if m["role"] == "user"), chat[0])["content"][:0] = places
    given = list(map(_image_in, places))
    if (empty := sum(image is None for image in given)) != len(waiting):
        raise ValueError(f"{where} has {len(waiting)} images, and its prompt has {empty} places")
    for part in places:
        part["type"] = "image"
    images = [_loaded(waiting.pop(0) if image is None else image, where) for image in given]
    return chat if images else prompt, images


def _image_in(part: Row) -> Any:
    image = next((part[key] for key in ("image", "url", "path", "image_url") if key in part), None)
    return image["url"] if isinstance(image, Mapping) else image


def _loaded(image: Any, where: str) -> Any:
    from transformers.image_utils import load_image

    try:
        return load_image(image) if isinstance(image, str) else image
    except (OSError, ValueError) as error:
        raise ValueError(f"{where} has an image that can't be loaded: {error}") from error


def ids_of(row: Row, column: str) -> list[int]:
    """A column that runs along `input_ids`, without the padding at its ends.

    A mask that was made by comparing with the padding token also hides equal end tokens in between.
    """
    values = [int(value) for value in check_rows(row[column], column)]
    mask = check_rows(row.get("attention_mask", [1] * len(values)), "attention_mask")
    real = [position for position, is_real in enumerate(mask) if is_real]
    return values[real[0] : real[-1] + 1] if real else []


def labels_of(row: Any) -> list[int]:
    """The labels that count, with their padding left out."""
    labels = row.get("labels", ()) if isinstance(row, Mapping) else ()
    if isinstance(labels, str):  # the collator will tokenize it
        return []
    return [int(label) for label in check_rows(labels, "labels") if label >= 0]
