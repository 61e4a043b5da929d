"""Components that trade places are reported, and nothing else is."""

import warnings

import numpy as np
import pymc as pm
import pytest

import pymc_bma as bma
from pymc_bma.averaging.label_switching import switching

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("count", [400, 4000])
@pytest.mark.parametrize(
    ("means", "sds"),
    [([-2, 2], 0.5), ([0, 0.1, 9], 0.2), ([-3, 3, 0], [0.1, 0.1, 5]), (range(4), 0.1)],
    ids=["two", "two are close", "one is spare", "four"],
)
def test_shuffled_components_are_flagged_and_sorted_ones_are_not(means, sds, count):
    values = RNG.permuted(RNG.normal(means, sds, (count, len(means))), axis=1)
    other = RNG.normal(size=(count, 1))
    assert switching(np.c_[values, other]).tolist() == [True] * len(means) + [False]
    assert not switching(np.sort(values)).any()


@pytest.mark.parametrize("count", [100, 1000, 4000])
def test_equal_marginals_alone_are_not_flagged(count):
    z = RNG.normal(size=(count, 2))
    bimodal = z + RNG.choice([-5, 5], z.shape)
    innocent = {
        "independent": z,
        "a zero-sum effect that is nil": z[:, :1] * [1, -1],
        "independent groups with two modes": bimodal,
        "a flat curve with two modes": bimodal[:, :1] * [1, 1],
        "opposite modes, elsewhere": bimodal[:, :1] * [1, -1] + [0, 30],
        "indicators": np.eye(2)[RNG.integers(2, size=count)],
        "infinite": np.where(z > 0, np.inf, z),
    }
    assert not [name for name, values in innocent.items() if switching(values).any()]


@pytest.mark.slow
def test_a_mixture_is_reported_where_it_is_read_and_the_remedies_work(tmp_path):
    def mixture(means):
        with pm.Model() as model:
            pm.NormalMixture("y", [0.5, 0.5], means(), 0.5, observed=[-2.2, -2, -1.7, 1.8, 2, 2.3])
        return bma.fit({"two": model}, draws=250, cores=1, progressbar=False, random_seed=1)

    result = mixture(lambda: pm.Normal("mu", 0, 3, shape=2))
    assert "Label switching in mu of 'two'" in str(result)
    for read in (lambda r, n: r.average(n), bma.average_quantity, bma.inclusion_summary):
        with pytest.warns(UserWarning, match="Label switching in mu.*ordered prior"):
            read(result, "mu")
    with pytest.warns(UserWarning, match="Label switching in a, b"):
        mixture(lambda: [pm.Normal("a", 0, 3), pm.Normal("b", 0, 3)]).average()

    order = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
    ordered = mixture(lambda: pm.Normal("mu", 0, 3, shape=2, **order))
    assert "switching" not in str(ordered)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result.save(tmp_path / "two.nc")
        for fit, quantity in ((ordered, "mu"), (result, lambda p: np.sort(p["mu"].values))):
            means = bma.average_quantity(fit, quantity).summary()["mean"]
            assert means.tolist() == pytest.approx([-1.95, 2.01], abs=0.06)
