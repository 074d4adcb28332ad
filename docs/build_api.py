"""Write docs/api.md from the docstrings: make docs"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Any

MODULES = [
    "torchbertscore",
    "torchbertscore.lightning",
    "torchbertscore.calibrate",
    "torchbertscore.compat.bert_score",
    "torchbertscore.compat.evaluate",
    "torchbertscore.compat.torchmetrics",
]
HEADER = """# API reference

The names on this page are the public ones. Every other module and name is private. `make docs`
builds the page from the docstrings.
"""


def call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def markdown(docstring: str) -> str:
    blocks = []
    for block in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = block.partition("\n")
        if block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        elif title in ("Args:", "Attributes:", "Raises:"):
            items = re.findall(r"(?m)^    (\S+): (.*(?:\n {8}.*)*)", body)
            rows = (f"| `{name}` | {' '.join(text.split())} |" for name, text in items)
            block = "\n".join([f"| {title[:-1]} | |", "|---|---|", *rows])
        blocks.append(block)
    return "\n\n".join(blocks)


def members(kind: type) -> dict[str, Any]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torchbertscore")]
    found: dict[str, Any] = {}
    for base in ours:
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            is_ours = inspect.isfunction(member) and member.__module__ == base.__module__
            if not name.startswith("_") and (is_ours or isinstance(member, property)):
                found.setdefault(name, member)
    return {name: member for name, member in found.items() if member.__doc__}


def describe(name: str, thing: Any) -> list[str]:
    is_record = dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")
    parts = [f"### {name}"]
    if inspect.isfunction(thing):
        parts.append(f"`{call(name, thing)}`")
    elif not is_record and "__init__" in vars(thing):
        parts.append(f"`{call(name, thing.__init__)}`")
    parts.append(markdown(thing.__doc__))
    for key, member in members(thing).items() if inspect.isclass(thing) else ():
        heading = key if isinstance(member, property) else call(key, member)
        parts += [f"#### `{name}.{heading}`", markdown(member.__doc__)]
    return parts


def build() -> str:
    parts = [HEADER.rstrip()]
    for module in map(import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            if name != "__version__":
                parts += describe(name, getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build(), encoding="utf-8")
