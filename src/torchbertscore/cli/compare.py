"""`torchbertscore compare`."""

import json
import sys
import warnings
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from torchbertscore.analysis import regressions, tables
from torchbertscore.analysis.curves import check_can_draw
from torchbertscore.analysis.ranking import each_run, find_name
from torchbertscore.analysis.report import write_report
from torchbertscore.catalog import models
from torchbertscore.cli.arguments import TOO_FEW, is_first_rank, setting_keywords
from torchbertscore.cli.scoring import engine_from, print_warnings, score_systems
from torchbertscore.notices import BERTScoreWarning
from torchbertscore.scorer import scorer_of
from torchbertscore.sweeps.evaluations import Evaluation, find_evaluations
from torchbertscore.sweeps.results import RunComparison
from torchbertscore.sweeps.saved import Saved

_CHANGE_NO_SCORE = {
    *("device", "batch_tokens", "cache_bytes", "progress"),
    *("cache_dir", "local_files_only", "trust_remote_code"),
}


def run(args: Namespace) -> None:
    numbers = tables.Numbers(args.digits, args.percent)
    names = dict(zip(dict.fromkeys(args.texts or args.saved), args.names or [], strict=False))
    scored = _score(args, names) if args.texts else None  # all ranks share this, and only this
    if not is_first_rank(args):
        return
    saved = scored or _load(args, names)
    result = RunComparison(saved, args.measure, args.confidence, args.against)
    systems, ranking = saved.systems, result.ranking
    print_warnings(each_run(systems))
    if not args.json:  # before a mistake in what follows can cost the table
        print(tables.FORMATS[args.format](ranking, numbers), flush=True)
    if args.report:
        scorer = saved.scorer or saved.own_scorer()
        write_report(args.report, each_run(systems), scorer, ranking, args.warnings)
    if args.plot:
        result.plot(args.plot, percent=args.percent)
    losses = None
    if args.regressions or args.between:
        pair = args.between or regressions.default_pair(ranking, saved.last_epoch)
        losses = regressions.between(systems, pair, args.measure, args.regressions or 10)
    if args.json:
        print(json.dumps(asdict(ranking) | {"regressions": losses and asdict(losses)}))
    elif losses:
        print(f"\n{regressions.as_text(losses, numbers, saved.is_shuffled)}")


def _score(args: Namespace, names: dict[str, str]) -> Saved:
    _check_names(args, [names.get(name, name) for name in args.texts])
    engine = engine_from(args)
    scored = score_systems(args, engine).items()
    evaluations = [Evaluation(names.get(name, name), name, scores) for name, scores in scored]
    return Saved(evaluations, scorer=scorer_of(engine))


def _load(args: Namespace, names: dict[str, str]) -> Saved:
    """The saved scores as the flags define them."""
    paths = list(dict.fromkeys(args.saved))
    saved = Saved(*find_evaluations(paths, names, args.measure, args.key, args.test))
    if len(saved.evaluations) < 2 and not saved.is_curve:
        raise ValueError(TOO_FEW)
    _check_names(args, [e.name for e in saved.evaluations])
    if args.plot:
        check_can_draw(args.plot)
        if not any(e.curve for e in saved.evaluations):
            raise ValueError("--plot draws the curves of runs; give their folders, and not files")
    if (settings := _settings_for(args, saved)) is None:
        return saved
    scorer = scorer_of(engine_from(Namespace(**vars(args) | settings)))
    if not saved.is_scored_by(scorer):
        print(f"torchbertscore: scoring the saved texts with {scorer!r}", file=sys.stderr)
    # The warnings stay in the scores, and are printed under each row's name.
    with warnings.catch_warnings(action="ignore", category=BERTScoreWarning):
        return saved.scored_by(scorer)


def _settings_for(args: Namespace, saved: Saved) -> dict[str, Any] | None:
    """The settings that the flags leave open, or None if no flag bears on the scores."""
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
    if args.against is not None:
        find_name(args.against, names, "--against")
