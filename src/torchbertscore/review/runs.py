"""Run folders: the scores of each validation and test of one training run.

`SAVE_DIR/run-N/` holds a file of saved `Scores` for each, and `run.json`, which lists them in the
order of saving and names the best. A file is listed only once it is whole.

Several processes may add to one folder, and a remote one has no locks. So each file also gets a
record of its own under `.entries/`, from which any process can complete `run.json`.
"""

import json
import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import Any, Literal, TypeVar

from torchbertscore.distributed import Ranks
from torchbertscore.io.files import File, PathLike, parse_json, write_whole
from torchbertscore.io.folders import Address
from torchbertscore.io.formats import check_stamp, digest, stamp
from torchbertscore.notices import warn
from torchbertscore.results.scores import Scores, measures_of
from torchbertscore.results.signature import definition
from torchbertscore.settings import Settings

_VERSION = 2  # version 1 has no `.entries/`, nor an entry's `branch`, `checkpoint` and `aliases`
_INDEX = "run.json"
_RECORDS = ".entries"
_ATTEMPTS = 3  # to reach a folder when training starts
_SAME_MEAN = 1e-6  # float32 rounding can move a mean this far
# What the report needs to find the encoder again. None of these lets a model run its own code.
_SETTINGS = (
    *("model", "lang", "num_layers", "known_as", "revision", "prefix_space", "cache_dir"),
    *("idf", "rescale_with_baseline", "baseline_path", "long_text", "max_length"),
)

T = TypeVar("T")
Stage = Literal["fit", "validate", "test"]  # the trainer's method that ran the loop


@dataclass(frozen=True)
class Moment:
    """When a validation or test took place."""

    stage: Stage
    step: int
    epoch: float  # as the trainer counts it
    checkpoint: str | None = None  # that was loaded for it, outside training


@dataclass(frozen=True, kw_only=True)
class Entry(Moment):
    """One saved validation or test."""

    file: str
    key: str  # under which its F1 is logged. It tells metrics and dataloaders apart
    examples: str  # a digest of the references and the settings
    means: dict[str, float]
    branch: str = ""  # each resume appends to it, so an ancestor's is a prefix
    aliases: Sequence[str] = ()  # other keys of the same F1


@dataclass
class Run:
    folder: Address
    id: str
    entries: list[Entry]
    settings: dict[str, dict[str, Any]]  # by key

    @classmethod
    def read(cls, folder: Address) -> "Run":
        run = cls._parse(folder, folder / _INDEX)
        run.add_unlisted()
        return run

    @classmethod
    def _parse(cls, folder: Address, address: Address) -> "Run":
        """`run.json`, or a record. A ValueError is about the file, and a timeout is none."""
        index = parse_json(File(str(address), address.read() or b"").text(), str(address))
        check_stamp(index, "run", _VERSION, str(address))
        try:
            entries = [Entry(**entry) for entry in index["scores"]]
            settings = {
                key: {name: value for name, value in values.items() if name in _SETTINGS}
                for key, values in index["settings"].items()
            }
            return cls(folder, index["id"], entries, settings)
        except (AttributeError, KeyError, TypeError) as error:
            message = f"{address} is damaged: a field is missing or wrong: {error}"
            raise ValueError(message) from None

    def add_unlisted(self) -> bool:
        """Take up the records that other processes have written. Tell whether there were any."""
        records, before = self.folder / _RECORDS, len(self.entries)
        listed = {f"{entry.file}.json" for entry in self.entries}
        unlisted = {name for name in records.names() if name.endswith(".json")} - listed
        for name in sorted(unlisted):
            with suppress(ValueError):  # a stray file, such as those that macOS leaves
                record = self._parse(self.folder, records / name)
                # Otherwise it only reserves its name, or it is a sync tool's copy of another.
                if [f"{entry.file}.json" for entry in record.entries] == [name]:
                    self.entries += record.entries
                    self.settings |= record.settings
        return len(self.entries) > before

    def add(
        self,
        scores: Scores,
        settings: Settings,
        key: str,
        when: Moment,
        branch: str = "",
        aliases: Sequence[str] = (),
    ) -> None:
        """Save the scores under a name that no file has."""
        self.add_unlisted()
        examples, as_before = examples_digest(scores), examples_digest(scores, settings.long_text)
        for number, old in enumerate(self.entries if when.stage == "fit" else ()):
            # Version 1 filed a metric in a collection under an alias. Its curve goes on as `key`.
            if not old.branch and old.key in aliases:
                self.entries[number] = replace(old, key=key)
            if old.examples == as_before:  # earlier releases' digests hold `long_text`
                self.entries[number] = replace(self.entries[number], examples=examples)
        name = self._claim_name(key, when)
        scores.save(self.folder / name)
        entry = Entry(
            file=name,
            key=key,
            examples=examples,
            means={str(measure): scores.mean(measure) for measure in measures_of(scores)},
            branch=branch,
            aliases=aliases,
            **vars(when),
        )
        values = ((name, getattr(settings, name)) for name in _SETTINGS)
        kept = {key: {k: v for k, v in values if isinstance(v, str | int)}}
        Run(self.folder, self.id, [entry], kept).write(self.folder / _RECORDS / f"{name}.json")
        # Another process may add a record while we write, so repeat until none is new.
        while self.add_unlisted():
            self.write(self.folder / _INDEX)

    def _claim_name(self, key: str, when: Moment) -> str:
        loop = "test" if when.stage == "test" else "validation"
        first = next((e.key for e in self.entries if (e.stage == "test") == (loop == "test")), key)
        stem = f"{loop}-step-{when.step:06}"
        if key != first:
            stem += "-" + re.sub(r"\W+", "_", key, flags=re.ASCII)[-100:]
        taken = set(self.folder.names())
        names = (f"{stem}{f'-{number}' if number > 1 else ''}.jsonl" for number in count(1))
        free = (name for name in names if name not in taken)
        reservation = Run(self.folder, uuid.uuid4().hex, [], {}).as_json().encode()
        records = self.folder / _RECORDS
        return next(name for name in free if (records / f"{name}.json").claim(reservation))

    def write(self, address: Address) -> None:
        with write_whole(address) as file:
            file.write(self.as_json())

    def as_json(self) -> str:
        index = {
            "id": self.id,
            "best": {key: self.best(key).file for key in self.keys()},
            "settings": self.settings,
            "scores": list(map(asdict, self.entries)),
        }
        return json.dumps(stamp("run", _VERSION) | index, indent=1) + "\n"

    def keys(self) -> list[str]:
        """Those of validation, or if there is none those of the test."""
        validations = [entry for entry in self.entries if entry.stage != "test"]
        return list(dict.fromkeys(entry.key for entry in validations or self.entries))

    def training(self, key: str, branch: str) -> list[Entry]:
        """The validations during training that led to a branch. A resume replaces later steps."""
        own = (e for e in self.entries if (e.key, e.stage) == (key, "fit"))
        ancestors = (entry for entry in own if branch.startswith(entry.branch))
        found: list[Entry] = []
        for entry in sorted(ancestors, key=lambda entry: len(entry.branch)):
            while found and found[-1].step >= entry.step:
                found.pop()
            found.append(entry)
        return found

    def curve(self, key: str) -> list[Entry]:
        """The validations of the branch that trained last, and those made outside training.

        All are on the examples that the last one used.
        """
        entries = [entry for entry in self.entries if entry.key == key]
        entries = [entry for entry in entries if entry.stage != "test"] or entries
        last = ([entry for entry in entries if entry.stage == "fit"] or entries)[-1]
        training = self.training(key, last.branch)
        outside = [e for e in entries if e.stage != "fit" and not _is_among(e, training)]
        alike = [entry for entry in training + outside if entry.examples == last.examples]
        return sorted(alike, key=lambda entry: entry.step)

    def best(self, key: str, measure: str = "f1") -> Entry:
        """The best validation during training, as a checkpoint would pick it."""
        curve = self.curve(key)
        candidates = [entry for entry in curve if entry.stage == "fit"] or curve
        if any(measure not in entry.means for entry in candidates):
            raise ValueError(f"{self.folder} was scored without {measure}")
        return max(candidates, key=lambda entry: entry.means[measure])

    def load(self, entry: Entry) -> Scores:
        return Scores.load(self.folder / entry.file)


def examples_digest(scores: Scores, long_text: str = "truncate") -> str:
    """It leaves out how long texts were scored, since that default changed during some runs."""
    fields = definition(scores.signature) | {"long_text": long_text}
    return digest([fields, sorted(scores.references)])


def _is_among(entry: Entry, others: Sequence[Entry]) -> bool:
    """Whether another has the same step and the same result."""
    same_step = (other for other in others if other.step == entry.step)
    return any(abs(other.means["f1"] - entry.means["f1"]) <= _SAME_MEAN for other in same_step)


class RunKeeper:
    """Finds or makes the folder of the training run under way.

    Checkpoints hold the run's id, by which a resumed run finds its folder again, and its branch,
    which tells apart runs that went on from one checkpoint.
    """

    def __init__(self, save_dir: PathLike) -> None:
        self.id, self.branch = uuid.uuid4().hex, ""
        self._root = Address.of(save_dir)
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        if self._run is None or self._run.id != self.id:
            self._run = self._find() or self._create()
        return self._run

    def start_training(self, step: int) -> None:
        """Training that starts over at step 0 is another run."""
        self.branch += uuid.uuid4().hex[:6]
        entries = _with_retries(lambda: self.run).entries
        if step == 0 and any(entry.stage == "fit" for entry in entries):
            self.id = uuid.uuid4().hex

    def _find(self) -> Run | None:
        for name in sorted(self._root.names(), key=len):  # "run-1" before "run-1 copy"
            # Another run's damaged or private folder is no concern of this one. A timeout is
            # raised, since it may hide this run's own.
            with suppress(ValueError, PermissionError):
                if (run := Run.read(self._root / name)).id == self.id:
                    return run
        return None

    def _create(self) -> Run:
        """Take the next free folder. Runs that start together each get their own."""
        taken = set(self._root.names())
        names = (name for number in count(1) if (name := f"run-{number}") not in taken)
        runs = (Run(self._root / name, self.id, [], {}) for name in names)
        return next(run for run in runs if (run.folder / _INDEX).claim(run.as_json().encode()))


def check_save_dir(save_dir: PathLike | None, ranks: Ranks) -> None:
    """Refuse a folder that the main rank cannot write to. Every rank calls this, and raises."""
    if save_dir is not None:
        ranks.gather(lambda: _check_writable(Address.of(save_dir)) if ranks.rank == 0 else None)


def _check_writable(folder: Address) -> None:
    probe = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        _with_retries(lambda: probe.claim(b"torchbertscore"))
    except Exception as error:
        raise OSError(
            f"save_dir is {str(folder)!r}, which cannot be written, so the run's scores would be "
            f"lost: {error!r}. Name another folder, or a bucket that exists"
        ) from error
    with suppress(Exception):  # a store may allow writing, and not deleting
        probe.system.rm_file(probe.path)


def _with_retries(work: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS - 1):
        with suppress(Exception):  # each remote store has its own type for a timeout
            return work()
    return work()


def runs_under(folder: Address) -> list[Run]:
    """The runs in a folder, at any depth, with `run-2` before `run-10`."""
    found, runs = folder.folders_with(_INDEX), []
    for address in sorted(found, key=lambda a: [(len(part), part) for part in a.path.split("/")]):
        names = set(address.names())
        if not any(re.search(r"-step-.*\.jsonl$", name) for name in names):
            continue  # other tools write a run.json too
        run = Run.read(address)
        if gone := [entry.file for entry in run.entries if entry.file not in names]:
            warn(
                f"{address} no longer holds {', '.join(gone[:3])}{', ...' if gone[3:] else ''}. "
                f"The curve and the best epoch come from its other {len(run.entries) - len(gone)} "
                "files"
            )
        run.entries = [entry for entry in run.entries if entry.file in names]
        if run.entries:
            runs.append(run)
    if not runs:
        raise ValueError(f"{folder} holds no run; BERTScoreCallback(save_dir=...) saves them")
    return runs
