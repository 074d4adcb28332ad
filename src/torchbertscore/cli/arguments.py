"""The commands and their flags. Nothing here imports torch."""

import argparse
import os
from typing import Any

from torchbertscore.measures import EXTRA_MEASURES, measure_names
from torchbertscore.settings import ENCODER_DTYPES, LONG_TEXT, SETTING_NAMES
from torchbertscore.version import __version__

TOO_FEW = (
    "compare needs two or more different systems, or the folder of a run; for a table with a row "
    "for each example and system, pass --system_column"
)
_FORMATS = ("text", "markdown", "latex", "csv")
_TABLE = "a JSONL, CSV, TSV, Parquet or .xlsx file, maybe as .gz, or - for stdin"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchbertscore", description="BERTScore: score, compare, explain, calibrate and check."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    score = _command(commands, "score", "score predictions against references")
    _texts(score, several=False)
    _flag(score, "-s", "--seg_level", action="store_true", help="also print each example's scores")
    _flag(score, "-o", "--output", help="write each example's scores to a .jsonl, .csv or .tsv")
    _results(score)
    _settings(score)

    compared = _command(
        commands, "compare", "compare systems, runs or epochs, with intervals and p-values"
    )
    _comparison(compared)
    _texts(compared, several=True)
    _results(compared)
    _settings(compared)

    show = _command(commands, "show", "draw the token matches of one pair")
    _flag(show, "-c", "--cand", required=True, help="the predicted sentence")
    _flag(show, "-r", "--ref", required=True, help="the reference sentence")
    _flag(show, "-f", "--file", default="visualize.png", help="a .png, .svg, .pdf or .html file")
    _settings(show)

    calibrate = _command(commands, "calibrate", "fit an encoder: its layer, baseline or idf table")
    _calibration(calibrate.add_subparsers(dest="what", required=True))

    check = _command(commands, "check", "fetch the models, and prove the set-up on this machine")
    _texts(check, several=False)
    _results(check, report=False)
    _settings(check)
    return parser


def setting_keywords(args: argparse.Namespace) -> dict[str, Any]:
    settings = {name: value for name, value in vars(args).items() if name in SETTING_NAMES}
    if getattr(args, "idf_table", None):
        settings["idf"] = args.idf_table
    if args.verbose and args.progress is None:
        settings["progress"] = True
    if args.command == "show" and args.rescale_with_baseline:
        settings["lang"] = args.lang or "en"  # as bert-score-show does
    return settings


def listed(value: str | list[str] | None) -> list[str]:
    """The values of a flag that takes several in one command, and one in another."""
    return [value] if isinstance(value, str) else value or []


def is_launched(args: argparse.Namespace) -> bool:
    """Whether torchrun started several ranks of a command that can split its work."""
    is_joining = "TORCHELASTIC_RUN_ID" in os.environ and not getattr(args, "alone", True)
    return is_joining and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_first_rank(args: argparse.Namespace) -> bool:
    return not is_launched(args) or os.environ["RANK"] == "0"


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary.capitalize() + "."
    )
    return parser


def _flag(parser: Any, *names: str, **options: Any) -> None:
    """Long flags take underscores, as bert-score's do, and dashes."""
    dashed = [name.replace("_", "-") for name in names if "_" in name]
    parser.add_argument(*names, *dashed, **options)


def _encoding(parser: Any) -> None:
    _flag(parser, "--encoding", help="of the input files (default: UTF-8, UTF-16 or UTF-32)")


def _ref_lists(parser: Any) -> None:
    text = "whether a string such as \"['a', 'b']\" is a list of references, or one text"
    _flag(parser, "--ref_lists", action=argparse.BooleanOptionalAction, help=text)


def _texts(parser: argparse.ArgumentParser, several: bool) -> None:
    group = parser.add_argument_group(
        "input, as files on each side (-c and -r) or as one table (--data)"
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    if several:
        _flag(group, "-c", "--cand", **many, help="lines or a table, for each system")
        _flag(group, "--pred_column", **many, help="a column for each system")
        _flag(group, "--system_column", help="names the system, in a table with a row for each")
    else:
        _flag(group, "-c", "--cand", help="lines, a table, - for stdin, or one sentence")
        _flag(group, "--pred_column", help="default: prediction")
    _flag(group, "-r", "--ref", **many, help="files of lines, tables, or sentences")
    _flag(group, "--data", help=_TABLE)
    _flag(group, "--ref_column", **many, help="default: reference or references")
    _ref_lists(group)
    _flag(group, "--id_column", help="names each example, and joins the tables after -c and -r")
    _flag(group, "--group_column", help="a column to break the scores down by")
    _flag(group, "--source_column", help="a column of inputs, prompts or lists of passages")
    _encoding(group)


def _results(parser: argparse.ArgumentParser, report: bool = True) -> None:
    _flag(parser, "--json", action="store_true", help="print JSON")
    _flag(parser, "--alone", action="store_true", help="ignore torchrun, when called from its job")
    if report:
        _flag(parser, "--report", metavar="FILE", help="write a self-contained HTML page")


def _settings(parser: argparse.ArgumentParser, model_required: bool = False) -> None:
    group = parser.add_argument_group("settings")
    _flag(group, "-m", "--model", required=model_required, help="a hub name or a folder")
    _flag(group, "--revision", help="the hub revision")
    _flag(group, "--cache_dir", help="where hub files are cached (default: transformers' cache)")
    _flag(group, "--local_files_only", action="store_true", help="never ask the hub")
    if not model_required:
        _flag(group, "--lang", help="picks the model and the baseline (default: en)")
        _flag(group, "-l", "--num_layers", type=int, help="default: the tuned layer")
        _flag(group, "--known_as", help="the catalog name that a folder is a copy of")
        _flag(group, "--idf", action="store_true", help="weigh tokens by rarity in the references")
        _flag(group, "--idf_table", help="weigh tokens by a table from `calibrate idf`")
        _flag(group, "--rescale_with_baseline", action="store_true", help="unrelated text scores 0")
        _flag(group, "--baseline_path", help="a baseline file, in place of the catalog's")
        for measure in EXTRA_MEASURES.values():
            text = f"add the measure {measure.name}, by the default NLI model or the one named"
            _flag(group, f"--{measure.setting}", nargs="?", const=True, metavar="MODEL", help=text)
        _flag(group, "--cache_bytes", type=int, help="the reference cache's budget")
        for ignored in (("-b", "--batch_size"), ("--nthreads",)):
            _flag(group, *ignored, type=int, help="bert-score's flag; has no effect")
        _flag(
            group, "--use_fast_tokenizer", action="store_true", help="no effect; see --prefix_space"
        )
    _flag(
        group,
        "--prefix_space",
        action=argparse.BooleanOptionalAction,
        help="put a space before the text, for byte-level tokenizers (default: as in the paper)",
    )
    _flag(group, "--long_text", choices=LONG_TEXT, help="default: window, which scores it all")
    _flag(group, "--max_length", type=int, help="default: the model's limit")
    _flag(group, "--device", help="default: cuda, else mps, else cpu")
    _flag(group, "--encoder_dtype", choices=ENCODER_DTYPES, help="default: auto")
    _flag(group, "--batch_tokens", type=int, help="the tokens in one pass of the encoder")
    _flag(group, "--trust_remote_code", action="store_true", help="let the model run its own code")
    _flag(group, "--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal")
    _flag(group, "-v", "--verbose", action="store_true", help="show progress and the signature")


def _comparison(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to compare").add_argument
    add(
        "saved",
        nargs="*",
        metavar="SCORES",
        help="folders that hold runs, such as a Hydra sweep's, or files from `score -o X.jsonl`. "
        "With settings such as --model, their texts are scored again",
    )
    add("--names", nargs="+", help="one for each input; runs that share one are seeds")
    add("--test", action="store_true", help="take each run's last test, not its best validation")
    add("--key", help="which metric or dataloader of a run, by the logged key of its F1")
    add("--measure", choices=measure_names(), default="f1", help="default: f1")
    add("--against", metavar="NAME", help="test each row against this one, in the given order")
    add("--confidence", type=float, default=0.95, help="default: 0.95")

    add = parser.add_argument_group("what to show").add_argument
    add("--format", choices=_FORMATS, default="text", help="default: text")
    add("--digits", type=int, metavar="N", help="decimals (default: 4, or 2 with --percent)")
    add("--percent", action="store_true", help="multiply the scores by 100")
    add("--plot", metavar="FILE", help="draw the runs' curves to a .pdf, .svg or .png")
    add("--regressions", type=int, metavar="K", help="list the K largest losses")
    between = "the losses from A to B, by name or epoch (default: from the best to the last)"
    add("--between", nargs=2, metavar=("A", "B"), help=between)


def _calibration(commands: Any) -> None:
    layer = _command(commands, "layer", "find the layer that best agrees with human scores")
    _flag(layer, "--data", required=True, help=_TABLE)
    _flag(layer, "--pred_column", help="default: prediction")
    _flag(layer, "--ref_column", nargs="+", help="default: reference or references")
    _ref_lists(layer)
    _flag(layer, "--human_column", default="human", help="default: human")
    _flag(layer, "--group_column", help="correlate within each group (default: pair, if present)")
    _flag(layer, "--plot", default="layers.png", help="where to draw (default: layers.png)")
    baseline = _command(commands, "baseline", "compute every layer's baseline from a corpus")
    idf = _command(commands, "idf", "save the idf table of a corpus")
    for parser in (baseline, idf):
        _flag(parser, "--corpus", required=True, help="a text a line, or a table with --column")
        _flag(parser, "--column", help="the column, if the corpus is a table")
        _flag(parser, "-o", "--output", required=True, help="the file to write")
    _flag(baseline, "--pairs", type=int, default=10_000, help="the most pairs (default: 10000)")
    _flag(baseline, "--seed", type=int, default=0, help="default: 0")
    for parser in (layer, baseline, idf):
        _encoding(parser)
        _settings(parser, model_required=True)
