"""Document frequencies, and their file format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from torchbertscore.io.files import PathLike, parse_json, read_text, write_whole
from torchbertscore.io.formats import Record, check_stamp, stamp

_VERSION = 1


@dataclass(frozen=True)
class IdfTable(Record):
    """How many texts of a corpus contain each token. Pass it, or its file, as the `idf` setting.

    Make one with `torchbertscore.calibrate.idf`. A scorer with another tokenizer refuses it.

    Attributes:
        documents: The number of texts in the corpus.
        frequencies: For each token id that occurs, the number of texts that contain it.
        tokenizer: A digest of the vocabulary.
        model: The model that the table was made with.
    """

    documents: int
    frequencies: Mapping[int, int] = field(repr=False, hash=False)
    tokenizer: str
    model: str

    def save(self, path: PathLike) -> None:
        """Write the table as JSON."""
        content = {
            **stamp("idf", _VERSION),
            "model": self.model,
            "tokenizer": self.tokenizer,
            "documents": self.documents,
            "frequencies": dict(sorted(self.frequencies.items())),
        }
        with write_whole(path) as file:
            file.write(json.dumps(content) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "IdfTable":
        """Read a table that `save` wrote."""
        content = parse_json(read_text(path), str(path))
        check_stamp(content, "idf", _VERSION, str(path))
        try:
            counts = {int(token): int(count) for token, count in content["frequencies"].items()}
            table = cls(int(content["documents"]), counts, content["tokenizer"], content["model"])
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ValueError(f"{path} is a damaged idf table: {error!r}") from None
        if table.documents < 1 or not all(0 <= n <= table.documents for n in counts.values()):
            raise ValueError(f"{path} is a damaged idf table: its counts do not fit its documents")
        return table
