import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import comb, expit
from scipy.stats import betabinom

from pymc_bma.selection.space.space import BetaBinomial, make_space
from tests.selection.oracle import all_flags


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 7), st.none() | st.integers(0, 7), st.booleans())
def test_listing_and_priors_match_brute_force(seed, count, cap, per_term):
    rng = np.random.default_rng(seed)
    terms = list("abcdefg"[:count])
    needs = np.tril(rng.random((count, count)) < 0.3, -1)
    always, chance = rng.random(count) < 0.15, rng.uniform(0.05, 0.95, count)
    prior = dict(zip(terms, chance)) if per_term else BetaBinomial(2, 3)
    space = make_space(terms, needs, prior, np.array(terms)[always].tolist(), cap)

    flags = np.array([f for f in all_flags(count) if f[always].all() and not needs[f][:, ~f].any()])
    free = ~flags.all(axis=0)
    flags = flags[flags[:, free].sum(axis=1) <= (count if cap is None else cap)]
    size = flags[:, free].sum(axis=1)
    if per_term:
        expected = np.where(flags, chance, 1 - chance).prod(axis=1)
    else:
        expected = betabinom.pmf(size, free.sum(), 2, 3) / comb(free.sum(), size)
    expected /= expected.sum()

    np.testing.assert_array_equal(np.concatenate(list(space.blocks())), flags)
    assert space.count == len(flags)
    np.testing.assert_allclose(np.exp(space.log_prior(flags)), expected)
    np.testing.assert_allclose(expit(space.prior_log_odds), expected @ flags)
    np.testing.assert_allclose(space.prior_sizes, np.bincount(size, expected))


def test_all_pairs_of_twenty_terms_are_counted_without_listing():
    pairs = np.transpose(np.triu_indices(20, 1))
    needs = np.zeros((210, 210), bool)
    needs[20 + np.arange(190)[:, None], pairs] = True
    space = make_space([str(term) for term in range(210)], needs, "uniform", (), None)
    expected = sum(comb(20, k) * 2 ** comb(k, 2) for k in range(21))
    assert space.count == pytest.approx(expected, rel=1e-9)


def test_names_of_models_are_distinct_and_readable_back():
    space = make_space(["a", "b", "a + b", "1"], np.zeros((4, 4), bool), "uniform", (), None)
    for member in all_flags(4):
        np.testing.assert_array_equal(space.member(space.name(member)), member)
    assert space.name(space.member("b + a")) == "a + b"
    with pytest.raises(KeyError, match="no model"):
        space.member("a + c")
