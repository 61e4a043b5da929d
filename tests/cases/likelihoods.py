"""Awkward likelihoods and ways of writing a model, with exact evidences."""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
from scipy import special, stats

from tests.cases.awkward import Y, normal_mean_evidence
from tests.cases.priors import COUNTS, poisson_gamma
from tests.cases.registry import Variant, on_grid, solved_in, summed

AWKWARD_LIKELIHOODS: dict[str, Callable[[], Variant]] = {}
case = solved_in(AWKWARD_LIKELIHOODS)


@case
def no_parameters_in_counts():
    pm.NegativeBinomial("y", n=3, p=0.4, observed=COUNTS)
    return stats.nbinom.logpmf(COUNTS, 3, 0.4).sum()


@case
def only_an_unused_parameter():
    pm.HalfCauchy("unused", 1)
    pm.Gamma("y", 2, 1, observed=Y)
    return stats.gamma.logpdf(Y, 2).sum()


@case
def multinomial_constant():
    pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(4)), observed=COUNTS)
    return -np.log(special.comb(13, 3))


@case
def factorial_constants():
    pm.Poisson("y", pm.Gamma("rate", 3, 0.01), observed=100 * COUNTS)
    return poisson_gamma(3, 0.01, 100 * COUNTS)


@case
def possible_only_in_the_tail():
    """The likelihood is zero on all but 1e-9 of the prior."""
    pm.Uniform("y", 0, pm.Exponential("top", 10.0), observed=Y)
    return on_grid(lambda top: stats.expon.logpdf(top, scale=0.1) - 5 * np.log(top), Y.max(), 6)


@case
def possible_only_in_a_narrow_window():
    centre = pm.Normal("centre")
    pm.Uniform("y", centre - 1e-5, centre + 1e-5, observed=0.37)
    return stats.norm.logpdf(0.37)


@case
def possible_only_for_large_counts():
    pm.Binomial("y", pm.Poisson("n", 2), 0.5, observed=16)
    return stats.poisson.logpmf(16, 1)


@case
def imputed_counts():
    pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=np.ma.masked_less([*COUNTS, -1, -1], 0))
    return poisson_gamma(2, 1)


@case
def imputed_under_a_mixture():
    centres = pm.Normal("mu") * np.ones(2)
    pm.NormalMixture("y", [0.3, 0.7], centres, 1, observed=[*Y, np.nan])
    return normal_mean_evidence(1)


@case
def imputed_predictor():
    x = pm.Normal("x", observed=[0.5, np.nan])
    pm.Normal("y", 2 * x, 1, observed=[0.2, 3.0])
    return stats.norm.logpdf([0.5, 0.2, 3.0], [0, 1, 0], np.sqrt([1, 1, 5])).sum()


@case
def imputed_rows_of_vectors():
    seen = np.array([[0.3, np.nan], [np.nan, np.nan], [1.0, 1.4]])
    cov = np.array([[1.0, 0.5], [0.5, 2.0]])
    pm.MvNormal("y", pm.Normal("mu") * np.ones(2), cov, observed=seen)
    known = np.isfinite(seen).ravel()
    joint = (np.kron(np.eye(3), cov) + 1)[known][:, known]
    return stats.multivariate_normal.logpdf(seen.ravel()[known], cov=joint)


@case
def imputed_random_walk():
    seen = np.array([0.3, np.nan, 1.2, 0.8, np.nan])
    pm.GaussianRandomWalk("y", init_dist=pm.Normal.dist(), observed=seen)
    times = np.array([1, 3, 4])
    return stats.multivariate_normal.logpdf(seen[times - 1], cov=np.minimum.outer(times, times))


@case
def observed_count_as_a_parent():
    n = pm.Poisson("n", 3, observed=7)
    pm.Poisson("y", pm.Gamma("rate", n, 2), observed=COUNTS)
    return stats.poisson.logpmf(7, 3) + poisson_gamma(7, 2)


@case
def observed_between_parameters():
    x = pm.Normal("x", pm.Normal("first"), observed=2.5)
    pm.Normal("y", pm.Normal("second", x), observed=1.0)
    return stats.norm.logpdf([2.5, 1.0], [0, 2.5], np.sqrt(2)).sum()


@case
def dims_with_a_simplex():
    pm.modelcontext(None).add_coords({"kind": range(3), "row": range(4)})
    p = pmd.Dirichlet("p", pmd.as_xtensor(np.ones(3), dims=("kind",)), core_dims="kind")
    seen = pmd.as_xtensor(np.array([0, 2, 2, 2]), dims=("row",))
    pmd.Categorical("y", p, core_dims="kind", observed=seen)
    return np.log(2 * 6 / 720)


@case
def dims_in_a_hierarchy():
    pm.modelcontext(None).add_coords({"row": range(5)})
    effects = pmd.Normal("effects", pmd.Normal("mu"), 2, dims="row")
    pmd.Normal("y", effects, 1, observed=pmd.as_xtensor(Y, dims=("row",)))
    return stats.multivariate_normal.logpdf(Y, cov=1 + 5 * np.eye(5))


@case
def nested_prior():
    with pm.Model("inner"):
        rate = pm.Gamma("rate", 2, 1)
    pm.Poisson("y", rate, observed=COUNTS)
    return poisson_gamma(2, 1)


@case
def single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=COUNTS)
    return poisson_gamma(2, 1)


@case
def latent_process():
    times = np.arange(5.0)[:, None]
    field = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 2.0)).prior("field", times)
    pm.Normal("y", field, 0.5, observed=Y)
    cov = np.exp(-((times - times.T) ** 2) / 8) + 0.25 * np.eye(5)
    return stats.multivariate_normal.logpdf(Y, cov=cov)


@case
def autoregression():
    pm.AR("y", pm.Normal("rho", shape=1), init_dist=pm.Normal.dist(), ar_order=1, observed=Y)
    later = stats.multivariate_normal.logpdf(Y[1:], cov=np.outer(Y[:-1], Y[:-1]) + np.eye(4))
    return stats.norm.logpdf(Y[0]) + later


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])
def added_up(parts):
    return np.asarray(parts.sum())


@pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
def fussy_double(rate):
    if rate < 0:
        raise ValueError("The rate is negative.")
    return np.asarray(2 * rate)


@case
def black_box_of_a_vector():
    pm.Normal("y", added_up(pm.Normal("parts", shape=3)), 1, observed=Y)
    return normal_mean_evidence(np.sqrt(3))


@case
def black_box_that_raises_outside_the_prior():
    pm.Poisson("y", fussy_double(pm.Gamma("rate", 2, 1, default_transform=None)), observed=COUNTS)
    return poisson_gamma(2, 0.5)


@case
def hand_written_density():
    def logp(y, mu):
        return -((y - mu) ** 2 + np.log(2 * np.pi)) / 2

    pm.CustomDist("y", pm.Normal("mu"), logp=logp, observed=Y)
    return normal_mean_evidence(1)


@case
def hand_written_counts():
    def logp(y, rate):
        return y * pt.log(rate) - rate - pt.gammaln(y + 1)

    pm.CustomDist("y", pm.Gamma("rate", 2, 1), logp=logp, observed=COUNTS)
    return poisson_gamma(2, 1)


@solved_in(AWKWARD_LIKELIHOODS, normalized="y")
def hand_written_and_vouched_for():
    def logp(y, mu):
        return pm.logp(pm.Normal.dist(mu), y).sum()

    pm.CustomDist("y", pm.Normal("mu"), logp=logp, observed=Y)
    return normal_mean_evidence(1)


@solved_in(AWKWARD_LIKELIHOODS, potentials={"fit": "likelihood"}, explains={"fit": Y})
def density_in_a_potential():
    pm.Potential("fit", pm.logp(pm.Normal.dist(pm.Normal("mu")), Y))
    return normal_mean_evidence(1)


@solved_in(AWKWARD_LIKELIHOODS, potentials={"survived": "likelihood"})
def survival_in_a_potential():
    rate = pm.Exponential("rate", 1)
    pm.Exponential("y", rate, observed=Y)
    pm.Potential("survived", -3 * rate)
    return special.gammaln(6) - 6 * np.log(4 + Y.sum())


@case
def censored_far_in_the_tail():
    pm.Censored("y", pm.Normal.dist(pm.Normal("mu")), lower=None, upper=60.0, observed=60.0)
    return stats.norm.logsf(60, 0, np.sqrt(2))


@case
def overflowing_rate():
    """The rate is zero or infinite, in floating point, on 94% of the prior."""
    pm.Poisson("y", pt.exp(pm.Normal("a", 0, 1e4)), observed=COUNTS)
    joint = on_grid(lambda a: summed(stats.poisson.logpmf(COUNTS, np.exp(a))), -5, 5)
    return joint + stats.norm.logpdf(0, 0, 1e4)


@case
def overflowing_odds():
    """The ratio is inf / inf on nearly all of the posterior."""
    odds = pt.exp(pm.Normal("a", 0, 1e4))
    pm.Bernoulli("y", odds / (1 + odds), observed=[1])
    return np.log(0.5)


@case
def overflowing_softmax():
    """Written by hand, the shares are inf / inf on most of the posterior."""
    weights = pt.exp(pm.Normal("a", 0, 1e3, shape=3))
    pm.Categorical("y", weights / weights.sum(), observed=[1])
    return -np.log(3)


@case
def overflowing_scale():
    pm.Normal("y", 0, pm.LogNormal("s", 0, 1e3), observed=Y)
    joint = on_grid(lambda u: summed(stats.norm.logpdf(Y, 0, np.exp(u))), -5, 10)
    return joint + stats.norm.logpdf(0, 0, 1e3)


@case
def degrees_of_freedom_to_1e30():
    """A third of the prior lies where the two log gammas of the density are equal when rounded."""
    y = np.random.default_rng(3).standard_t(20, 150)
    pm.StudentT("y", nu=pm.LogNormal("nu", 20, 30), observed=y)

    def joint(u):
        nu = np.exp(u)
        logs = stats.t.logpdf(0, nu) - (nu + 1) / 2 * np.log1p(y**2 / nu)
        return summed(logs) + stats.norm.logpdf(u, 20, 30)

    return on_grid(joint, -5, 200, 4000)


@case
def counts_with_no_excess_spread():
    """Most of the posterior is where the negative binomial's p rounds to one."""
    pm.NegativeBinomial("y", 3.0, pm.LogNormal("alpha", 40, 20), observed=[3, 2, 4, 3, 1])
    rising = np.array([0, 1, 2, 0, 1, 0, 1, 2, 3, 0, 1, 2, 0])

    def joint(u):
        n = np.exp(u)
        logs = summed(np.log((n + rising) / (n + 3))) - 5 * n * np.log1p(3 / n)
        return logs + 13 * np.log(3) - np.log(6 * 2 * 24 * 6) + stats.norm.logpdf(u, 40, 20)

    return on_grid(joint, -20, 160)


@case
def misses_that_erf_rounds_away():
    """The chance of a miss in the first group is 1e-17 or so, and one was seen."""
    reach, n, y = np.array([0.4, 0.02]), np.array([900, 4000]), np.array([899, 1900])
    pm.Binomial("y", n, pt.erf(reach / pm.HalfNormal("s") / np.sqrt(2)), observed=y)

    def joint(s):
        miss = np.log(2) + special.log_ndtr(-reach / s)
        logs = y * np.log1p(-np.exp(miss)) + (n - y) * miss
        ways = -np.log(n + 1) - special.betaln(y + 1, n - y + 1)
        return summed(logs + ways) + stats.halfnorm.logpdf(s)

    return on_grid(joint, 0.02, 0.06)


def over_integers(values, probabilities, mean, y):
    logs = [stats.norm.logpdf(y, mean(value), 0.4).sum() for value in values]
    return special.logsumexp(logs, b=probabilities)


@case
def running_count_of_booleans():
    times, y = np.arange(8), [0.1, -0.2, 0.3, 0.8, 2.2, 3.1, 3.7, 5.2]
    pm.Normal("y", pt.cumsum(pt.ge(times, pm.DiscreteUniform("k", 0, 7))), 0.4, observed=y)
    return over_integers(times, 1 / 8, lambda k: np.cumsum(times >= k), y)


@case
def integer_exponent():
    pm.Normal("y", 3 ** pm.Poisson("k", 1), 0.4, observed=[2.1, 2.0])
    k = np.arange(25)
    return over_integers(k, stats.poisson.pmf(k, 1), lambda k: 3**k, [2.1, 2.0])


@case
def index_out_of_range_in_the_other_branch():
    k, levels = pm.DiscreteUniform("k", 0, 4), np.array([0.2, 1.0])
    mean = pytensor.ifelse(k < 2, pt.as_tensor(levels)[k], pt.constant(np.float64(-1)))
    pm.Normal("y", mean, 0.4, observed=[0.1, -0.5])
    return over_integers(range(5), 1 / 5, np.r_[levels, -1, -1, -1].take, [0.1, -0.5])


@case
def prior_from_a_table():
    """Negative values would index the table from its end."""
    chances = np.array([0.2, 0.5, 0.3])
    k = pm.CustomDist("k", logp=lambda value: pt.log(chances)[value - 1], dtype="int64")
    pm.Normal("y", k, 0.4, observed=[1.4])
    return over_integers([1, 2, 3], chances, float, [1.4])
