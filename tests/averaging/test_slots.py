import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_bma.averaging.slots import Slots, allocate

WEIGHTS = st.lists(st.sampled_from([0, 1e-300]) | st.floats(1e-6, 1), min_size=1, max_size=30)


@settings(derandomize=True, deadline=None)
@given(WEIGHTS.filter(any), st.integers(1, 5000), st.integers(0, 2**32))
def test_each_share_is_within_one_draw(weights, size, seed):
    weights = np.array(weights)
    parts = allocate(weights, size, np.random.default_rng(seed))
    counts = np.bincount(parts, minlength=len(weights))
    assert len(parts) == size
    assert (np.abs(counts - size * weights / weights.sum()) < 1).all()


def test_many_light_parts_keep_their_mass():
    weights = np.r_[0.5, np.full(5000, 0.0001)]
    assert (allocate(weights, 100, np.random.default_rng(0)) > 0).sum() == 50


def test_draws_repeat_only_when_a_part_runs_out():
    shapes = {"short": (1, 10), "long": (2, 50)}
    slots = Slots.by_weight(np.array([0.3, 0.7]), shapes, np.random.default_rng(0))
    assert slots.part.shape == (2, 50)
    assert np.bincount(slots.kept["short"]).tolist() == [3] * 10
    assert len(set(slots.kept["long"])) == 70
