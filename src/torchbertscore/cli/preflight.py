"""Checking the flags and reading the texts. It imports no torch, so a mistake fails at once."""

import os
from argparse import Namespace
from pathlib import Path

from torchbertscore.cli import compare
from torchbertscore.cli.arguments import is_launched, listed
from torchbertscore.cli.pairing import read_texts
from torchbertscore.cli.reading import Texts
from torchbertscore.io.files import suffix_of

_INPUTS = ("cand", "ref", "data", "corpus", "saved", "baseline_path", "idf_table")
_OUTPUTS = ("output", "report", "file", "plot")


def checked_texts(args: Namespace) -> dict[str, Texts]:
    """The examples that the command is to score, by system."""
    _check_files(args)
    if args.command == "score":
        return _for_score(args)
    if args.command == "compare":
        return _for_compare(args)
    is_given = args.command == "check" and (args.cand or args.ref or args.data)
    return read_texts(args) if is_given else {}


def _for_score(args: Namespace) -> dict[str, Texts]:
    if args.output and suffix_of(args.output) not in (".jsonl", ".csv", ".tsv"):
        raise ValueError(
            f"--output is {args.output}; expected a .jsonl, .csv or .tsv file, maybe as .gz"
        )
    texts = read_texts(args)
    if len(texts) > 1:
        raise ValueError(
            f"the data holds several systems ({', '.join(texts)}); name one as "
            "--pred_column COLUMN.SYSTEM, or use `torchbertscore compare`"
        )
    return texts


def _for_compare(args: Namespace) -> dict[str, Texts]:
    compare.check(args)
    texts = {} if args.saved else read_texts(args)
    if len(texts) == 1:
        raise ValueError(compare.TOO_FEW)
    inputs = dict.fromkeys(texts or args.saved)
    if args.names and len(args.names) != len(inputs):
        raise ValueError(
            f"--names has {len(args.names)} names, and needs one for each of: {', '.join(inputs)}"
        )
    return texts


def _check_files(args: Namespace) -> None:
    """Refuse an output that cannot be written, or that would replace an input or another output."""
    names = [name for flag in _INPUTS for name in listed(vars(args).get(flag))]
    if "-" in names and is_launched(args):
        raise ValueError("ranks cannot share standard input; under torchrun, read from files")
    inputs = [_path("/dev/stdin" if name == "-" else name) for name in names]
    files, taken = list(filter(os.path.isfile, inputs)), set()
    for output in filter(None, map(vars(args).get, _OUTPUTS)):
        path = _path(output)
        # A run's folder may hold a report, but its JSON is read.
        in_a_run = path.suffix in (".json", ".jsonl") and set(inputs).intersection(path.parents)
        if path.is_dir():
            reason = "it is a folder"
        elif not path.parent.is_dir():
            reason = f"there is no folder {Path(output).parent}"
        elif path.is_file() and (in_a_run or any(map(path.samefile, files))):
            reason = "it is also an input"
        elif str(path).casefold() in taken:  # some file systems ignore case
            reason = "it is named for two outputs"
        else:
            taken.add(str(path).casefold())
            continue
        raise ValueError(f"cannot write {output}: {reason}")


def _path(name: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name.removeprefix("file://"))))
