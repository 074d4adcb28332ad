"""Lists what programs can rely on: public names, parameters, command flags and Hydra keys."""

import argparse
import inspect
from importlib import import_module

import yaml

from torchbertscore.cli.arguments import build_parser

MODULES = [
    "torchbertscore",
    "torchbertscore.lightning",
    "torchbertscore.hf",
    "torchbertscore.calibrate",
    "torchbertscore.compat.bert_score",
    "torchbertscore.compat.evaluate",
    "torchbertscore.compat.torchmetrics",
]


def members():
    """Each public function, class and class member, by its full name."""
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}", thing
            for base in getattr(thing, "__mro__", ()):
                if base.__module__.startswith("torchbertscore"):
                    for key in [*vars(base), *vars(base).get("__annotations__", ())]:
                        member = getattr(thing, key, None)
                        is_internal = str(member.__doc__).startswith("Internal.")
                        if not (key.startswith("_") or is_internal):
                            yield f"{module.__name__}.{name}.{key}", member


def parameters(thing):
    """`[name, kind, default]` for each public parameter. The default is None if there is none."""
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Warning)):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(thing).parameters.values()
        if not p.name.startswith("_")
    ]


def flags(parser=None, command="torchbertscore"):
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from flags(child, f"{command} {name}")
        else:
            for flag in action.option_strings or [action.dest]:
                for choice in action.choices or [""]:
                    yield f"{command} {flag} {choice}".strip()


def hydra_keys(configs):
    def keys(node, path):
        for key, value in node.items():
            yield f"{path}{key}"
            if isinstance(value, dict):
                yield from keys(value, f"{path}{key}.")

    for file in sorted([*configs.glob("*.yaml"), *configs.glob("*/*.yaml")]):  # `metric` is a link
        yield from keys(yaml.safe_load(file.read_text()), f"{file.relative_to(configs)}: ")
