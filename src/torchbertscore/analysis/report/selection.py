"""Which examples a report lists and colours, where it has no room for all.

Each reason to show an example is a queue, which is a `[systems, examples]` array of ranks: 0 is
shown first, and inf is left out. The queues take turns, and so do the systems within a queue. So a
weak first epoch or baseline, in which every score is low and differs, cannot crowd out the others.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

# Both count each example once for each system.
MAX_LISTED = 50_000
MAX_COLOURED = 1_000  # each is embedded a second time

Values = NDArray[np.float64]


def select(
    measures: Sequence[Values], flags: Iterable[NDArray[np.bool_]], is_curve: bool
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """The listed examples, and `[systems, listed]` for which of them are coloured.

    Each array is `[systems, examples]`. The first measure ranks the systems, and gets most room.
    """
    queues, *others = (_queues(values, is_curve) for values in measures)
    queues += map(_merged, others)
    queues.append(np.min([_ranked(np.where(mask, measures[0], np.inf)) for mask in flags], axis=0))
    by_example = _merged(queue.min(0) for queue in queues)
    rows = np.sort(by_example.argsort(kind="stable")[: max(1, MAX_LISTED // len(measures[0]))])
    listed = _merged(queue[:, rows] for queue in queues)
    return rows, _ranked(listed, axis=None) < MAX_COLOURED


def _queues(values: Values, is_curve: bool) -> list[Values]:
    by_rank = np.argsort(-values.mean(1), kind="stable")
    order = np.arange(len(values)) if is_curve else by_rank
    neighbours = np.stack([order[1:], order[:-1]])  # [2, pairs]: a system, and the one before it
    with_best = np.stack([by_rank[1:], by_rank[:1].repeat(len(values) - 1)])

    def losses(pairs: NDArray[np.intp], axis: int | None = 1) -> Values:
        queue, gaps = np.full(values.shape, np.inf), values[pairs[0]] - values[pairs[1]]
        ranks = _ranked(np.where(gaps < 0, gaps, np.inf), axis)
        for side in pairs:  # both predictions of a pair are shown
            np.minimum.at(queue, side, ranks)
        return queue

    return [
        _ranked(values),  # each system's own lowest
        losses(neighbours),
        losses(neighbours, axis=None),  # the largest of any pair, which is where a curve dips
        losses(np.hstack([neighbours[::-1], with_best])),  # gains, and losses against the best
    ]


def _ranked(keys: Values, axis: int | None = 1) -> Values:
    """Each key's rank within its row, or with no axis among all. Infinite keys stay so."""
    ranks = keys.argsort(axis, kind="stable").argsort(axis)
    return np.where(np.isinf(keys), np.inf, ranks.reshape(keys.shape))


def _merged(queues: Iterable[Values]) -> Values:
    """One queue, in which these take turns."""
    return np.asarray(np.min([_ranked(queue, axis=None) for queue in queues], axis=0))
