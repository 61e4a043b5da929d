"""Mixed models in Bambi. Predictors have mean zero, so that its centring changes nothing."""

from itertools import count

import bambi as bmb
import numpy as np
import pandas as pd
from pymc.distributions import transforms
from scipy import special, stats

from tests.cases import marginals as by
from tests.cases.marginals import log_half_normal, normal, over_globals
from tests.cases.reference import Case

WIDE, HALF = bmb.Prior("Normal", mu=0, sigma=2), bmb.Prior("HalfNormal", sigma=1)
PRIORS = {
    "Intercept": WIDE,
    "common": WIDE,
    "group_specific": bmb.Prior("Normal", mu=0, sigma=HALF),
}


def panel(seed, groups, each):
    """A generator, a predictor of shape (groups, each), and a table with it and the groups."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(groups, each))
    x -= x.mean()
    return rng, x, pd.DataFrame({"x": x.ravel(), "g": np.arange(groups).repeat(each).astype(str)})


def linear(formula, table, fixed, effects, start, **options) -> Case:
    model = bmb.Model(formula, table, priors=PRIORS | {"sigma": HALF}, **options)

    def truth():
        given = by.linear_model(table["y"].to_numpy(), np.column_stack([fixed, *effects]))
        sizes = [part.shape[1] for part in (fixed, *effects)]

        def density(z):
            return log_half_normal(z) + given(
                np.repeat([4, *np.exp(2 * z[:-1])], sizes), np.exp(z[-1])
            )

        return over_globals(density, np.log(start), 16384)

    return Case(model, truth)


def slopes_by_group() -> Case:
    rng, x, table = panel(41, 100, 6)
    mean = rng.normal(1, 0.8, (100, 1)) + rng.normal(0.5, 0.3, (100, 1)) * x
    table["y"], groups = rng.normal(mean, 0.6).ravel(), np.eye(100).repeat(6, axis=0)
    fixed, effects = np.c_[np.ones(600), table["x"]], [groups, groups * x.reshape(-1, 1)]
    return linear("y ~ x + (x | g)", table, fixed, effects, [0.8, 0.3, 0.6])


def subjects_and_items() -> Case:
    rng, _, table = panel(42, 60, 30)
    subject, item = np.divmod(np.arange(1800), 30)
    arm = (subject + item) % 3
    table = table.assign(item=item.astype(str), arm=np.array(list("abc"))[arm])
    table["y"] = rng.normal(
        0.2 * arm + rng.normal(0, 0.5, 60)[subject] + rng.normal(0, 0.1, 30)[item]
    )
    fixed = np.c_[np.ones(1800), by.dummies(arm)[:, 1:] - 1 / 3]
    effects = [by.dummies(subject), by.dummies(item)]
    return linear("y ~ arm + (1 | g) + (1 | item)", table, fixed, effects, [0.5, 0.1, 1])


def classes_in_schools() -> Case:
    rng, x, table = panel(43, 30, 40)
    school, room = np.arange(1200) // 40, np.arange(1200) // 10
    table["room"] = (room % 4).astype(str)
    mean = 0.3 * x.ravel() + rng.normal(0, 0.4, 30)[school] + rng.normal(0, 0.3, 120)[room]
    table["y"], effects = rng.normal(mean, 0.8), [by.dummies(school), by.dummies(room)]
    fixed, start = np.c_[np.ones(1200), table["x"]], [0.4, 0.3, 0.8]
    return linear("y ~ x + (1 | g / room)", table, fixed, effects, start, noncentered=False)


def with_intercepts(model, x, log_likelihood, start, log_prior=lambda rest: 0.0, nodes=61) -> Case:
    """The globals are the intercept, the slope, the log sd, and the family's own parameters."""

    def density(z):
        def given(effect):
            eta = z[0] + z[1] * x[..., None] + np.exp(z[2]) * effect
            return log_likelihood(eta, *z[3:]).sum(axis=1)

        prior = normal(z[:2], 0, 2).sum() + log_half_normal(z[2]) + log_prior(z[3:])
        return prior + by.over_effects(given, nodes)

    return Case(model, lambda: over_globals(density, start, 1024))


def logistic_intercepts() -> Case:
    rng, x, table = panel(44, 300, 6)
    y = rng.binomial(1, special.expit(rng.normal(-1, 1.2, (300, 1)) + 0.8 * x))
    model = bmb.Model("y ~ x + (1 | g)", table.assign(y=y.ravel()), "bernoulli", PRIORS)
    signs = 2 * y[..., None] - 1
    return with_intercepts(model, x, lambda eta: special.log_expit(signs * eta), [-1, 0.8, 0.2])


def counts_with_exposure() -> Case:
    rng, x, table = panel(45, 150, 4)
    log_time = rng.normal(0, 0.4, x.shape)
    y = rng.poisson(np.exp(rng.normal(0.5, 0.6, (150, 1)) + 0.3 * x + log_time))
    table = table.assign(y=y.ravel(), log_time=log_time.ravel())
    model = bmb.Model("y ~ x + offset(log_time) + (1 | g)", table, "poisson", PRIORS)

    def likelihood(eta):
        eta, counts = eta + log_time[..., None], y[..., None]
        return counts * eta - np.exp(eta) - special.gammaln(counts + 1)

    return with_intercepts(model, x, likelihood, [0.5, 0.3, -0.5], nodes=101)


def clumped_counts() -> Case:
    rng, x, table = panel(46, 100, 8)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(rng.normal(1, 0.5, (100, 1)) - 0.4 * x)))
    priors = PRIORS | {"alpha": bmb.Prior("HalfNormal", sigma=5)}
    model = bmb.Model("y ~ x + (1 | g)", table.assign(y=y.ravel()), "negativebinomial", priors)

    def likelihood(eta, log_alpha):
        alpha, counts = np.exp(log_alpha), y[..., None]
        ways = -special.betaln(alpha, counts + 1) - np.log(alpha + counts)
        return ways + counts * (eta - log_alpha) - (alpha + counts) * np.log1p(np.exp(eta) / alpha)

    return with_intercepts(
        model, x, likelihood, [1, -0.4, -0.7, 0.7], lambda z: log_half_normal(z, 5)
    )


def heavy_tailed_noise() -> Case:
    rng, x, table = panel(47, 120, 5)
    y = rng.normal(1, 0.7, (120, 1)) + 0.5 * x + 0.5 * rng.standard_t(4, x.shape)
    priors = PRIORS | {"sigma": HALF, "nu": 4}
    model = bmb.Model("y ~ x + (1 | g)", table.assign(y=y.ravel()), "t", priors)

    def likelihood(eta, log_sd):
        squares = (y[..., None] - eta) ** 2 * np.exp(-2 * log_sd)
        return stats.t.logpdf(0, 4) - log_sd - 2.5 * np.log1p(squares / 4)

    return with_intercepts(model, x, likelihood, [1, 0.5, -0.4, -0.7], log_half_normal, 101)


def ratings() -> Case:
    """Four ordered categories. Ordering three equal priors keeps a sixth of their mass."""
    rng, x, table = panel(48, 150, 6)
    y = np.digitize(rng.logistic(rng.normal(0, 1, (150, 1)) + 0.7 * x), [-1.5, 0, 1.2])
    table["y"] = pd.Categorical(y.ravel(), ordered=True)
    ordered = bmb.Prior(
        "Normal", mu=0, sigma=2, transform=transforms.ordered, initval=np.arange(3.0)
    )
    model = bmb.Model("y ~ x + (1 | g)", table, "cumulative", PRIORS | {"threshold": ordered})

    def density(z):
        cuts = np.r_[-np.inf, z[2:], np.inf]

        def given(effect):
            eta = z[0] * x[..., None] + np.exp(z[1]) * effect
            below, above = (special.expit(cuts[y + k, None] - eta) for k in (0, 1))
            return np.log(above - below).sum(axis=1)

        prior = normal(np.delete(z, 1), 0, 2).sum() + np.log(6) + log_half_normal(z[1])
        return prior + by.over_effects(given, 41)

    return Case(model, lambda: over_globals(density, [0.7, 0, -1.5, 0, 1.2]))


def logistic_slopes() -> Case:
    rng, x, table = panel(49, 80, 12)
    eta = rng.normal(0, 1, (80, 1)) + rng.normal(0.8, 0.8, (80, 1)) * x
    y = rng.binomial(1, special.expit(eta))
    model = bmb.Model("y ~ x + (x | g)", table.assign(y=y.ravel()), "bernoulli", PRIORS)
    grid, step = np.linspace(-8, 8, 81, retstep=True)

    def truth():
        eta = grid[:, None] + grid * x[..., None, None]
        seen = step**2 * np.exp(special.log_expit((2 * y - 1)[..., None, None] * eta).sum(axis=1))

        def density(z):
            a, b = np.exp(normal(grid, z[:2, None], np.exp(z[2:, None])))
            return normal(z[:2], 0, 2).sum() + log_half_normal(z[2:]) + np.log(seen @ b @ a).sum()

        return over_globals(density, [0, 0.8, 0, -0.2], 8192)

    return Case(model, truth)


def crossed_shares() -> Case:
    """Binomial counts for 40 sites by 25 years. The truth samples all 67 coefficients."""
    rng, x, table = panel(50, 40, 25)
    site, year = np.divmod(np.arange(1000), 25)
    eta = -1 + 0.3 * x.ravel() + rng.normal(0, 0.7, 40)[site] + rng.normal(0, 0.4, 25)[year]
    y = rng.binomial(4, special.expit(eta))
    table = table.assign(y=y, n=4, year=year.astype(str))
    model = bmb.Model("p(y, n) ~ x + (1 | g) + (1 | year)", table, "binomial", PRIORS)
    design, calls = np.c_[np.ones(1000), x.ravel(), by.dummies(site), by.dummies(year)], count()

    def density(z):
        sds, mode = np.repeat([2, *np.exp(z)], [2, 40, 25]), np.zeros(67)
        for _ in range(6):
            p = special.expit(design @ mode)
            precision = design.T * (4 * p * (1 - p)) @ design + np.diag(sds**-2.0)
            mode += np.linalg.solve(precision, design.T @ (y - 4 * p) - mode / sds**2)
        # The same draws serve while the mode is sought. Then each point has its own.
        noise = np.random.default_rng(max(next(calls), 100)).normal(size=(67, 256))
        root, noise = np.linalg.cholesky(precision), np.hstack([noise, -noise])
        u = mode[:, None] + np.linalg.solve(root.T, noise)
        eta = design @ u
        logs = y @ eta - 4 * np.log1p(np.exp(eta)).sum(axis=0) + np.log(special.comb(4, y)).sum()
        logs += (normal(u, 0, sds[:, None]) - normal(noise)).sum(axis=0)
        return (
            log_half_normal(z) + special.logsumexp(logs, b=1 / 512) - np.log(root.diagonal()).sum()
        )

    return Case(model, lambda: over_globals(density, [-0.35, -0.9], 512))


KNOWN = {
    slopes_by_group: -729.351,
    subjects_and_items: -2632.365,
    classes_in_schools: -1522.089,
    logistic_intercepts: -1049.751,
    counts_with_exposure: -1019.264,
    clumped_counts: -1808.433,
    heavy_tailed_noise: -740.127,
    ratings: -1174.108,
    logistic_slopes: -586.462,
    crossed_shares: -1244.161,
}
