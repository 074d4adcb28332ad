"""The entry point: parse, check, run one command, and turn errors into messages."""

import gc
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from torchbertscore.cli.arguments import TOO_FEW, build_parser, is_launched, listed
from torchbertscore.cli.pairing import read_texts
from torchbertscore.inputs import Examples
from torchbertscore.io.files import suffix_of
from torchbertscore.measures import EXTRA_MEASURES
from torchbertscore.notices import collected_warnings
from torchbertscore.settings import check_confidence, check_count
from torchbertscore.text.cells import escaped

_INPUTS = ("cand", "ref", "data", "corpus", "saved", "baseline_path", "idf_table")
_OUTPUTS = ("output", "report", "file", "plot")
_OUT_OF_MEMORY = "out of memory. Input files are held in memory whole, so split large ones."


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), collected_warnings() as args.warnings:  # for the report
        warnings.showwarning = _show_warning
        try:
            status: int | None = _prepare(args).run(args)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            return 130
        except (ValueError, TypeError, OSError, ImportError, RuntimeError, MemoryError) as error:
            cause = f"{_OUT_OF_MEMORY} {error}" if isinstance(error, MemoryError) else str(error)
            _tell("error", cause or repr(error))
            return 1
    return status or 0


def _prepare(args: Namespace) -> Any:
    """Read the texts, and only then import the command, so that no mistake waits for torch."""
    gc.disable()  # both make many objects that last, which would set off collections in vain
    try:
        args.texts = checked_texts(args)
        return import_module(f"torchbertscore.cli.{args.command}")
    finally:
        gc.enable()


def checked_texts(args: Namespace) -> dict[str, Examples]:
    """The examples that the command is to score, by system."""
    _check_files(args)
    if args.command == "score":
        return _for_score(args)
    if args.command == "compare":
        return _for_compare(args)
    is_given = args.command == "check" and (args.cand or args.ref or args.data)
    return read_texts(args) if is_given else {}


def _for_score(args: Namespace) -> dict[str, Examples]:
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


def _for_compare(args: Namespace) -> dict[str, Examples]:
    _check_comparison(args)
    texts = {} if args.saved else read_texts(args)
    if len(texts) == 1:
        raise ValueError(TOO_FEW)
    inputs = dict.fromkeys(texts or args.saved)
    if args.names and len(args.names) != len(inputs):
        raise ValueError(
            f"--names has {len(args.names)} names, and needs one for each of: {', '.join(inputs)}"
        )
    return texts


def _check_comparison(args: Namespace) -> None:
    """Refuse flags that do not go together, before any text is read."""
    check_confidence(args.confidence)
    if args.saved and (args.cand or args.ref or args.data or args.system_column):
        raise ValueError("give either saved scores, or texts with -c and -r or --data")
    if not args.saved and (args.plot or args.test):
        raise ValueError("--plot and --test need the folders of runs, and not texts")
    for name, measure in EXTRA_MEASURES.items():
        setting, model = measure.setting, getattr(args, measure.setting, False)
        if args.measure == name and not (measure.is_on(args) or args.saved):
            raise ValueError(f"--measure {name} needs --{setting}")
        is_path = isinstance(model, str) and os.path.exists(model)
        if is_path and not os.path.exists(f"{model}/config.json"):
            raise ValueError(f"--{setting} took {model} for its model; put saved scores before it")
    if args.regressions is not None:
        check_count("--regressions", args.regressions, least=1)
    if (args.regressions or args.between) and args.format != "text":
        raise ValueError(f"regressions are printed as text or --json, and not as {args.format}")
    if args.json and (args.digits is not None or args.percent):
        raise ValueError("--json gives the figures as they are; leave out --digits and --percent")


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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        _tell("warning", str(message))


def _tell(kind: str, message: str) -> None:
    lines = map(escaped, message.split("\n"))  # it may quote the user's names
    print(f"torchbertscore: {kind}:", "\n".join(lines), file=sys.stderr)
