"""What the commands share: a scorer from the flags, ranks under torchrun, and warnings."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from torchbertscore.analysis.report import warnings_of
from torchbertscore.cli.arguments import is_first_rank, is_launched, setting_keywords
from torchbertscore.distributed import Ranks
from torchbertscore.notices import BERTScoreWarning
from torchbertscore.results.scores import Scores
from torchbertscore.scoring.engine import Engine
from torchbertscore.settings import Settings
from torchbertscore.text.cells import escaped


def engine_from(args: Namespace, **defaults: Any) -> Engine:
    given = {name: value for name, value in setting_keywords(args).items() if value is not None}
    keywords: dict[str, Any] = {"offload": False, **defaults, **given}
    engine = Engine(Settings(**keywords))
    if args.verbose and is_first_rank(args):
        print(engine.signature(), file=sys.stderr)
    return engine


def score_systems(args: Namespace, engine: Engine) -> dict[str, Scores]:
    """In the input's order. The warnings stay in the scores, for `print_warnings` to show."""
    systems = {}
    with launched_ranks(args) as ranks:
        for name, examples in args.texts.items():
            engine.check_examples(examples)
            with warnings.catch_warnings(action="ignore", category=BERTScoreWarning):
                systems[name] = engine.score(examples, ranks)
    return systems


def print_warnings(systems: dict[str, Scores]) -> None:
    for message, names in warnings_of(systems).items():
        who = "all systems" if len(names) == len(systems) > 2 else ", ".join(names)
        print(escaped(f"torchbertscore: warning: {who}: {message}"), file=sys.stderr)


@contextmanager
def launched_ranks(args: Namespace) -> Iterator[Ranks]:
    if not is_launched(args):
        yield Ranks()
        return
    if is_first_rank(args):
        ranks = os.environ["WORLD_SIZE"]
        print(f"torchbertscore: joining {ranks} ranks (--alone does not)", file=sys.stderr)
    dist.init_process_group("gloo")  # only scores cross between ranks
    try:
        yield Ranks.of(torch.device("cpu"))
    finally:
        dist.destroy_process_group()
