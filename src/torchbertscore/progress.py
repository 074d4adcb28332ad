"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], object]


@contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Advance]:
    """Count pairs on stderr. Unless asked for, only long work shows, and never in a log file."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if wanted is None else wanted):
        yield lambda done: None
        return
    from tqdm import tqdm

    delay = 0 if wanted else 2
    with tqdm(total=total, desc="BERTScore", unit="pair", delay=delay, leave=False) as bar:
        yield bar.update
