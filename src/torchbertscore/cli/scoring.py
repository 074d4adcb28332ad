"""What the commands share: settings from flags, ranks under torchrun, and checks on outputs."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchbertscore.cli.reading import Texts

if TYPE_CHECKING:
    from torchbertscore.distributed import Ranks
    from torchbertscore.results.scores import Scores
    from torchbertscore.scorer import Scorer


def is_first_rank(args: Namespace) -> bool:
    return not _is_launched(args) or os.environ["RANK"] == "0"


def _is_launched(args: Namespace) -> bool:
    # Only the commands that can split their work have the flag.
    if getattr(args, "alone", True) or "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def check_outputs(args: Namespace, *outputs: str | None) -> None:
    """Refuse, before any work, a file that cannot be written or that is one of the inputs."""
    inputs: list[str] = []
    for flag in ("cand", "ref", "data", "corpus", "saved", "baseline_path", "idf_table"):
        value = getattr(args, flag, None) or []
        inputs += [value] if isinstance(value, str) else value
    if "-" in inputs and _is_launched(args):
        raise ValueError("ranks cannot share standard input; under torchrun, read from files")
    for output in filter(None, outputs):
        path = Path(output).expanduser()
        if path.is_dir() or not path.parent.is_dir():
            reason = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ValueError(f"cannot write {output}: {reason}")
        if path.is_file() and any(os.path.isfile(name) and path.samefile(name) for name in inputs):
            raise ValueError(f"cannot write {output}: it is also an input")


def settings_from(args: Namespace) -> dict[str, Any]:
    from torchbertscore.settings import SETTING_NAMES

    settings = {name: value for name, value in vars(args).items() if name in SETTING_NAMES}
    if getattr(args, "idf_table", None):
        settings["idf"] = args.idf_table
    if args.verbose and args.progress is None:
        settings["progress"] = True
    if getattr(args, "rescale_with_baseline", False) and args.command == "show":
        settings["lang"] = args.lang or "en"  # as bert-score-show does
    return settings


def scorer_from(args: Namespace, **defaults: Any) -> "Scorer":
    from torchbertscore.scorer import Scorer

    given = {name: value for name, value in settings_from(args).items() if value is not None}
    scorer = Scorer(**(defaults | given))
    if args.verbose and is_first_rank(args):
        print(scorer.signature, file=sys.stderr)
    return scorer


def score_systems(args: Namespace, scorer: "Scorer", texts: Texts) -> dict[str, "Scores"]:
    from torchbertscore.inputs import check_examples

    scores = {}
    with launched_ranks(args) as ranks:
        for name, predictions in texts.systems.items():
            examples = check_examples(
                predictions, texts.references, texts.ids, texts.groups, sources=texts.sources
            )
            scores[name] = scorer.score_examples(examples, ranks)
    return scores


@contextmanager
def launched_ranks(args: Namespace) -> Iterator["Ranks"]:
    import torch
    import torch.distributed as dist

    from torchbertscore.distributed import Ranks

    if not _is_launched(args):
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
