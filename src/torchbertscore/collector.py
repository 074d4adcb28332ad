"""Pausing Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports and vocabularies, whose many lasting objects set off collections in vain."""
    was_on = gc.isenabled()
    if was_on:  # else another thread may turn it on just now, and nobody would again
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
