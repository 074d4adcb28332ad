"""Lists the command's flags and the Hydra keys, which programs rely on."""

import argparse

import yaml

from tests.internals.metric import build_parser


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
