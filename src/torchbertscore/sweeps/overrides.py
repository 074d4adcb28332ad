"""Naming the runs of a Hydra sweep by the overrides in which they differ."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import yaml

from torchbertscore.io.folders import Address

_SEED = re.compile(r"(.*[._])?(seed|seed_everything|random_state)")


def names_of(runs: Sequence[tuple[str, Address]]) -> list[str]:
    """A name for each run, given the path that the user typed for it and its own folder.

    Runs that differ only in a seed get the same name. Any other two get different ones.
    """
    paths = [path for path, _ in runs]
    names = [path if paths.count(path) == 1 else str(folder) for path, folder in runs]
    found = {row: _overrides_of(folder) for row, (_, folder) in enumerate(runs)}
    jobs = {row: overrides for row, overrides in found.items() if overrides is not None}
    keys = dict.fromkeys(key for overrides in jobs.values() for key in overrides)
    varied = [key for key in keys if len({job.get(key) for job in jobs.values()}) > 1]
    shown = [key for key in varied if not _SEED.fullmatch(key)]
    settings = {row: [job[key] for key in shown if key in job] for row, job in jobs.items()}
    seeds = {row: tuple(job.get(key) for key in varied) for row, job in jobs.items()}
    # Jobs with the very same overrides are no seeds, since the code may have changed between them.
    # They are told apart by the typed path, or else by their folders.
    for places in ([""] * len(runs), paths, names):
        if len({(places[row], seeds[row]) for row in jobs}) == len(jobs):
            break
    plain = "defaults" if shown else " + ".join(dict.fromkeys(paths[row] for row in jobs))
    for row in jobs:
        names[row] = ", ".join(filter(None, [places[row], *settings[row]])) or plain
    return names


def _overrides_of(folder: Address) -> dict[str, str] | None:
    """Each override by its key, of the Hydra job whose output folder holds this folder."""
    path = folder.path
    # It stops below the root, and below the scheme where a path is a whole URL.
    while path.strip("/") and not path.endswith(":"):
        file = replace(folder, name=path, path=path) / ".hydra/overrides.yaml"
        with suppress(PermissionError):  # a store may refuse all that lies above the user's folder
            if (content := file.read()) is not None:
                return _parse(content, file)
        path = path.rpartition("/")[0]
    return None


def _parse(content: bytes, file: Address) -> dict[str, str]:
    try:
        lines = yaml.load(content, yaml.BaseLoader)  # builds only strings, lists and dicts
    except yaml.YAMLError:
        lines = None
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ValueError(f"{file} is damaged: expected Hydra's list of overrides")
    overrides = (line.lstrip("+") for line in lines)
    return {override.partition("=")[0]: override for override in overrides}
