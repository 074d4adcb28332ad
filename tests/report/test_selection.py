import numpy as np
import pytest

from tests.internals.files import MAX_COLOURED, MAX_LISTED, select

DIP = 14


def run_of(epochs, examples, weak):
    """One weak epoch, in which everything is low, and a dip that is mild beside it."""
    rng = np.random.default_rng(0)
    values = rng.uniform(0.8, 0.95, examples) + rng.normal(0, 0.005, (epochs, examples))
    values[weak] = rng.uniform(0.2, 0.6, examples)
    values[min(DIP, epochs - 2)] -= rng.exponential(0.03, examples) * (rng.random(examples) < 0.1)
    return values


def shown(measures, flag=None, is_curve=True):
    flag = np.zeros(measures[0].shape, bool) if flag is None else flag
    rows, coloured = select(measures, [flag], is_curve)
    assert len(rows) * len(flag) <= MAX_LISTED and coloured.sum() == min(MAX_COLOURED, flag.size)
    return set(rows), [set(rows[mask]) for mask in coloured]


@pytest.mark.parametrize("weak", [0, 5])
@pytest.mark.parametrize(("epochs", "examples"), [(20, 4000), (10, 546)])
def test_a_weak_epoch_does_not_hide_a_later_dip(epochs, examples, weak):
    values, dip = run_of(epochs, examples, weak), min(DIP, epochs - 2)
    listed, coloured = shown([values])
    losses = np.argsort(values[dip] - values[dip - 1])
    assert listed >= {*losses[:50], *values.argsort(1)[:, :25].flat}
    assert coloured[dip] & coloured[dip - 1] >= set(losses[:5])
    assert all(own >= set(row.argsort()[:10]) for own, row in zip(coloured, values, strict=True))


def test_a_weak_baseline_does_not_hide_how_the_others_differ():
    values = run_of(4, 20_000, weak=0)
    listed, coloured = shown([values], is_curve=False)
    losses = np.argsort(values[2] - values[1:].max(0))
    assert listed >= set(losses[:500]) and coloured[2] >= set(losses[:20])


def test_flagged_rows_and_a_second_measure_get_their_turns():
    values = run_of(20, 4000, weak=0)
    *flagged, unsupported = values.min(0).argsort()[-11:]
    flag, support = np.zeros(values.shape, bool), np.ones(values.shape)
    flag[0], flag[9, flagged], support[12, unsupported] = True, True, 0
    _, coloured = shown([values, support], flag)
    assert coloured[9] >= set(flagged) and unsupported in coloured[12]


def test_one_system_of_one_example():
    assert shown([np.ones((1, 1))]) == ({0}, [{0}])
