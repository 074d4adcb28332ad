"""The entry point: parse, run one command, and turn errors into messages."""

import gc
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torchbertscore.cli.arguments import build_parser
from torchbertscore.cli.preflight import checked_texts
from torchbertscore.notices import collected_warnings
from torchbertscore.text.cells import escaped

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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        _tell("warning", str(message))


def _tell(kind: str, message: str) -> None:
    lines = map(escaped, message.split("\n"))  # it may quote the user's names
    print(f"torchbertscore: {kind}:", "\n".join(lines), file=sys.stderr)
