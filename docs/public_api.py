"""Tells griffe2md, which builds docs/api.md, what is public. Its options are in pyproject.toml."""

import re
from collections.abc import Iterator
from typing import Any

import griffe

INTRODUCTION = """The API reference, which `make docs` builds from the source. The names on this
page are the public ones, and every other module and name is private. In a signature, `**settings`
stands for the fields of `Settings`, each of which is a keyword there. The signatures use these
type aliases:"""


class PublicAPI(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        aliases = "\n".join(
            f"{name} = {attribute.value}"
            for module in ("io.files", "inputs", "settings", "scoring.keywords")
            for name, attribute in pkg[module].members.items()
            if isinstance(attribute, griffe.Attribute) and re.match("[A-Z][a-z]", name)
        )
        pkg.docstring = griffe.Docstring(f"{INTRODUCTION}\n\n```python\n{aliases}\n```")
        settings = {*pkg["settings.Settings"].attributes}
        for thing in list(_walk(pkg)):
            text = thing.docstring.value if thing.docstring else ""
            if text.startswith("Internal."):
                thing.docstring = None  # the page leaves out what has none
            elif thing.docstring:
                _tidy(thing.docstring)
            if isinstance(thing, griffe.Module):
                has_exports = any(getattr(part, "exports", None) for part in _walk(thing))
                thing.public = has_exports and thing.name not in ("encoder", "measures")
            if isinstance(thing, griffe.Function):
                _fold_settings(thing, settings)


def _walk(thing: griffe.Object) -> Iterator[griffe.Object]:
    yield thing
    for member in thing.members.values():
        if isinstance(member, griffe.Object):
            yield from _walk(member)


def _tidy(docstring: griffe.Docstring) -> None:
    """Fence the examples, and list names without types, which griffe2md makes dead links of."""
    docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", docstring.value)
    for place, section in enumerate(docstring.parsed):
        if section.kind.value in ("parameters", "attributes", "raises"):
            names = (getattr(item, "name", item.annotation) for item in section.value)
            texts = (" ".join(item.description.split()) for item in section.value)
            items = map("- `{}`: {}".format, names, texts)
            docstring.parsed[place] = griffe.DocstringSectionText("\n".join(items))
        elif section.kind.value == "returns":
            text = " ".join(item.description for item in section.value)
            docstring.parsed[place] = griffe.DocstringSectionText(f"Returns: {text}")


def _fold_settings(function: griffe.Function, settings: set[str]) -> None:
    if any("takes_settings" in str(decorator.value) for decorator in function.decorators):
        kind = griffe.ParameterKind
        named = (p for p in function.parameters if p.kind != kind.var_keyword)
        own = [p for p in named if p.kind != kind.keyword_only or p.name not in settings]
        rest = griffe.Parameter("settings", annotation="Any", kind=kind.var_keyword)
        function.parameters = griffe.Parameters(*own, rest)
