"""`torchbertscore compare`. Its flags and checks import no torch, so `run` imports the rest."""

import json
import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torchbertscore.catalog import models
from torchbertscore.measures import EXTRA_MEASURES, measure_names
from torchbertscore.notices import BERTScoreWarning
from torchbertscore.settings import check_confidence, check_count

if TYPE_CHECKING:
    from torchbertscore.scorer import Scorer
    from torchbertscore.sweeps.saved import Saved

TOO_FEW = (
    "compare needs two or more different systems, or the folder of a run; for a table with a row "
    "for each example and system, pass --system_column"
)
_FORMATS = ("text", "markdown", "latex", "csv")
_CHANGE_NO_SCORE = {
    *("device", "batch_tokens", "cache_bytes", "progress"),
    *("cache_dir", "local_files_only", "trust_remote_code"),
}


def add_flags(parser: ArgumentParser) -> None:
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


def check(args: Namespace) -> None:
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


def run(args: Namespace) -> None:
    from torchbertscore.analysis import regressions, tables
    from torchbertscore.analysis.ranking import System, rank_systems
    from torchbertscore.analysis.report import write_report
    from torchbertscore.analysis.systems import as_seeds, each_run
    from torchbertscore.cli.arguments import is_first_rank
    from torchbertscore.cli.scoring import engine_from, print_warnings, score_systems
    from torchbertscore.scorer import scorer_of
    from torchbertscore.sweeps.results import RunComparison

    numbers = tables.Numbers(args.digits, args.percent)
    names = dict(zip(dict.fromkeys(args.texts or args.saved), args.names or [], strict=False))
    saved = result = None
    if args.texts:
        _check_names(args, [names.get(name, name) for name in args.texts])
        engine = engine_from(args)
        scorer: Scorer | None = scorer_of(engine)
        scored = score_systems(args, engine).items()
        systems = as_seeds(System(names.get(name, name), [scores]) for name, scores in scored)
    if not is_first_rank(args):
        return
    if args.texts:
        ranking = rank_systems(systems, args.measure, args.confidence, against=args.against)
    else:
        saved, scorer = _load(args, names)
        result = RunComparison(saved, args.measure, args.confidence, args.against)
        systems, ranking = saved.systems, result.ranking
    print_warnings(each_run(systems))
    if not args.json:  # before a mistake in what follows can cost the table
        print(tables.FORMATS[args.format](ranking, numbers), flush=True)
    if args.report:
        scorer = scorer or (saved.own_scorer() if saved else None)
        write_report(args.report, each_run(systems), scorer, ranking, args.warnings)
    if result and args.plot:
        result.plot(args.plot, percent=args.percent)
    losses = None
    if args.regressions or args.between:
        last_epoch = saved.last_epoch if saved else None
        pair = args.between or regressions.default_pair(ranking, last_epoch)
        losses = regressions.between(systems, pair, args.measure, args.regressions or 10)
    if args.json:
        print(json.dumps(asdict(ranking) | {"regressions": losses and asdict(losses)}))
    elif losses:
        print(f"\n{regressions.as_text(losses, numbers, bool(saved and saved.is_shuffled))}")


def _load(args: Namespace, names: dict[str, str]) -> tuple["Saved", "Scorer | None"]:
    """The saved scores as the flags define them, and the scorer if the flags asked for one."""
    from torchbertscore.analysis.curves import check_can_draw
    from torchbertscore.cli.scoring import scorer_from
    from torchbertscore.sweeps.saved import Saved

    saved = Saved.load(list(dict.fromkeys(args.saved)), names, args.measure, args.key, args.test)
    if len(saved.sources) < 2 and not saved.is_curve:
        raise ValueError(TOO_FEW)
    _check_names(args, [source.name for source in saved.sources])
    if args.plot:
        check_can_draw(args.plot)
        if not any(source.curve for source in saved.sources):
            raise ValueError("--plot draws the curves of runs; give their folders, and not files")
    if (settings := _settings_for(args, saved)) is None:
        return saved, None
    scorer = scorer_from(Namespace(**vars(args) | settings))
    if not saved.is_scored_by(scorer):
        print(f"torchbertscore: scoring the saved texts with {scorer!r}", file=sys.stderr)
    # The warnings stay in the scores, and are printed under each row's name.
    with warnings.catch_warnings(action="ignore", category=BERTScoreWarning):
        return saved.scored_by(scorer), scorer


def _settings_for(args: Namespace, saved: "Saved") -> dict[str, Any] | None:
    """The settings that the flags leave open, or None if no flag bears on the scores."""
    from torchbertscore.cli.arguments import setting_keywords

    given = {
        name: value
        for name, value in setting_keywords(args).items()
        if value is not None and (value is not False or name == "prefix_space")
    }
    if not (defining := sorted(given.keys() - _CHANGE_NO_SCORE)):
        return None
    own = saved.settings or {}
    if args.model or args.lang:  # another encoder, for which the run's layer means nothing
        settings = {"lang": own.get("lang")} | given
    elif not own:
        raise ValueError(f"--{defining[0]} needs --model too, since files hold no settings")
    else:
        saved.check_one_scorer("f1")
        settings = own | given
    entry = models.find(settings.get("known_as") or settings.get("model") or "")
    languages = list(models.baselines(entry.name)) if entry else []
    if settings.get("rescale_with_baseline") and not settings.get("lang") and len(languages) == 1:
        settings["lang"] = languages[0]
    return settings


def _check_names(args: Namespace, names: list[str]) -> None:
    from torchbertscore.analysis.ranking import find_name

    if args.against is not None:
        find_name(args.against, names, "--against")
