"""Run folders: the scores of each validation and test of one training run.

`SAVE_DIR/run-N/` holds a file of saved `Scores` for each, and `run.json`, which lists them in the
order of saving and names the best. A file is listed only once it is whole.
"""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

from torchbertscore.io.files import PathLike, parse_json, read_text, write_whole
from torchbertscore.io.formats import check_stamp, digest, stamp
from torchbertscore.results.scores import Scores, measures_of
from torchbertscore.results.signature import definition
from torchbertscore.settings import Settings

_VERSION = 1
_INDEX = "run.json"
# What the report needs to find the encoder again. None of these lets a model run its own code.
_SETTINGS = (
    *("model", "lang", "num_layers", "known_as", "revision", "prefix_space", "cache_dir"),
    *("idf", "rescale_with_baseline", "baseline_path", "long_text", "max_length"),
)

Stage = Literal["fit", "validate", "test"]  # the trainer's method that ran the loop


@dataclass(frozen=True)
class Entry:
    """One saved validation or test."""

    file: str
    key: str  # under which its F1 is logged. It tells metrics and dataloaders apart
    stage: Stage
    step: int
    epoch: int
    examples: str  # a digest of the references and the settings
    means: dict[str, float]


@dataclass
class Run:
    folder: Path
    id: str
    entries: list[Entry]
    settings: dict[str, dict[str, Any]]  # by key

    @classmethod
    def read(cls, folder: Path) -> "Run":
        path = folder / _INDEX
        index = parse_json(read_text(path), str(path))
        check_stamp(index, "run", _VERSION, str(path))
        try:
            entries = [Entry(**entry) for entry in index["scores"]]
            settings = {
                key: {name: value for name, value in values.items() if name in _SETTINGS}
                for key, values in index["settings"].items()
            }
            return cls(folder, index["id"], entries, settings)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: a field is missing or wrong: {error}") from None

    def add(
        self, scores: Scores, settings: Settings, key: str, stage: Stage, step: int, epoch: int
    ) -> None:
        """Save the scores under a name that no file has."""
        loop = "test" if stage == "test" else "validation"
        first = next((e.key for e in self.entries if (e.stage == "test") == (loop == "test")), key)
        stem = f"{loop}-step-{step:06}"
        if key != first:
            stem += "-" + re.sub(r"\W+", "_", key, flags=re.ASCII)[-100:]
        names = (f"{stem}{f'-{number}' if number > 1 else ''}.jsonl" for number in count(1))
        name = next(name for name in names if not (self.folder / name).exists())
        scores.save(self.folder / name)
        examples = digest([definition(scores.signature), sorted(scores.references)])
        means = {str(measure): scores.mean(measure) for measure in measures_of(scores)}
        self.entries.append(Entry(name, key, stage, step, epoch, examples, means))
        values = ((name, getattr(settings, name)) for name in _SETTINGS)
        self.settings[key] = {k: v for k, v in values if isinstance(v, str | int)}
        index = {
            "id": self.id,
            "best": {key: self.best(key).file for key in self.keys()},
            "settings": self.settings,
            "scores": list(map(asdict, self.entries)),
        }
        with write_whole(self.folder / _INDEX) as file:
            file.write(json.dumps(stamp("run", _VERSION) | index, indent=1) + "\n")

    def keys(self) -> list[str]:
        """Those of validation, or if there is none those of the test."""
        validations = [entry for entry in self.entries if entry.stage != "test"]
        return list(dict.fromkeys(entry.key for entry in validations or self.entries))

    def curve(self, key: str) -> list[Entry]:
        """The validations up to the end of training, on the examples that the last one used.

        After a resume from an earlier checkpoint, the steps that were made again count anew.
        """
        entries = [entry for entry in self.entries if entry.key == key]
        entries = [entry for entry in entries if entry.stage != "test"] or entries
        while entries[-1].stage != "fit" and any(entry.stage == "fit" for entry in entries):
            entries.pop()
        curve: list[Entry] = []
        for entry in entries:
            while curve and curve[-1].step >= entry.step:
                curve.pop()
            curve.append(entry)
        return [entry for entry in curve if entry.examples == curve[-1].examples]

    def best(self, key: str, measure: str = "f1") -> Entry:
        """The best validation during training, as a checkpoint would pick it."""
        curve = self.curve(key)
        candidates = [entry for entry in curve if entry.stage == "fit"] or curve
        if any(measure not in entry.means for entry in candidates):
            raise ValueError(f"{self.folder} was scored without {measure}")
        return max(candidates, key=lambda entry: entry.means[measure])

    def load(self, entry: Entry) -> Scores:
        return Scores.load(self.folder / entry.file)


class RunKeeper:
    """Finds or makes the folder of the training run under way.

    Checkpoints hold the run's id, by which a resumed run finds its folder again.
    """

    def __init__(self, save_dir: PathLike) -> None:
        self.id = uuid.uuid4().hex
        self._root = Path(save_dir).expanduser()
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        if self._run is None or self._run.id != self.id:
            self._run = self._find() or self._create()
        self._run.folder.mkdir(parents=True, exist_ok=True)
        return self._run

    def start_training(self, step: int) -> None:
        """Training that starts over at step 0 is another run."""
        if any(entry.stage == "fit" for entry in self.run.entries) and step == 0:
            self.id = uuid.uuid4().hex

    def _find(self) -> Run | None:
        for path in self._root.glob(f"*/{_INDEX}"):
            with suppress(ValueError):  # another run's damaged folder is no concern of this one
                if (run := Run.read(path.parent)).id == self.id:
                    return run
        return None

    def _create(self) -> Run:
        """Take the next free folder. Runs that start together each get their own."""
        self._root.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := self._root / f"run-{number}").mkdir()
                break
        return Run(folder, self.id, [], {})


def runs_under(folder: PathLike) -> list[Run]:
    """The runs in a folder, at any depth, with `run-2` before `run-10`."""
    found = (path.parent for path in Path(folder).expanduser().rglob(_INDEX))
    ours = [path for path in found if any(path.glob("*-step-*.jsonl"))]
    if not ours:
        raise ValueError(f"{folder} holds no run; BERTScoreCallback(save_dir=...) saves them")
    ours.sort(key=lambda path: [(len(part), part) for part in path.parts])
    return list(map(Run.read, ours))
