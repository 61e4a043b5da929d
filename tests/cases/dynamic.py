"""Models with few parameters and a costly likelihood: long recurrences, ODEs, a Gaussian process.

Each truth comes from a density written in NumPy, integrated by a Gauss-Hermite rule at its mode.
"""

import itertools
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import integrate, linalg, optimize, signal, special, stats

from tests.cases.registry import Variant


def around_the_mode(log_density, start, nodes=7):
    """The log integral of a smooth density with one mode."""
    mode = optimize.minimize(lambda z: -log_density(z), start, options={"gtol": 1e-3}).x
    steps = 1e-3 * np.eye(len(mode))
    curvature = [
        [
            sum(i * j * log_density(mode + i * a + j * b) for i in (1, -1) for j in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    root = np.linalg.cholesky(np.linalg.inv(np.divide(curvature, -4e-6)))
    x, weights = special.roots_hermitenorm(nodes)
    logs = [
        log_density(mode + root @ x[index]) + np.sum(np.log(weights[index]) + x[index] ** 2 / 2)
        for index in map(list, itertools.product(range(nodes), repeat=len(mode)))
    ]
    return float(special.logsumexp(logs) + np.log(np.diag(root)).sum())


def on_logs(prior, u):
    return np.sum(prior.logpdf(np.exp(u)) + u)


def on_log_odds(prior, u):
    return np.sum(prior.logpdf(special.expit(u)) + special.log_expit(u) + special.log_expit(-u))


def regimes(steps=1000):
    """Two hidden states that differ in spread, summed out by the forward algorithm."""
    rng = np.random.default_rng(9)
    is_wild = np.cumsum(rng.random(steps) < 0.04) % 2
    y = rng.normal(0, 1 + 2 * is_wild)
    with pm.Model() as model:
        stay = pm.Beta("stay", 8, 2, shape=2)
        calm, excess = pm.HalfNormal("calm", 2), pm.HalfNormal("excess", 2)
        moves = pt.log(pt.stack([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]))
        fits = pm.logp(pm.Normal.dist(0, pt.stack([calm, calm * (1 + excess)])), y[:, None])
        forward = pytensor.scan(
            lambda fit, last, moves: fit + pt.logsumexp(last[:, None] + moves, axis=0),
            fits[1:],
            fits[0] - np.log(2),
            moves,
            return_updates=False,
        )
        pm.Potential("fit", pt.logsumexp(forward[-1]))

    def log_density(z):
        a, b = special.expit(z[:2])
        heights = stats.norm.pdf(y[:, None], 0, np.exp(z[2]) * np.array([1, 1 + np.exp(z[3])]))
        is_calm, masses = 0.5, []
        for if_calm, if_wild in heights.tolist():
            masses.append(is_calm * if_calm + (1 - is_calm) * if_wild)
            is_calm = 1 - b + (a + b - 1) * is_calm * if_calm / masses[-1]
        prior = on_log_odds(stats.beta(8, 2), z[:2]) + on_logs(stats.halfnorm(0, 2), z[2:])
        return prior + np.log(masses).sum()

    truth = partial(around_the_mode, log_density, [3, 3, 0, 0.7], 4)
    return Variant(model, truth, 0.005, {"potentials": {"fit": "likelihood"}})


def garch(steps=2000):
    rng, y, variance = np.random.default_rng(10), np.empty(steps), 1.0
    for time in range(steps):
        y[time] = rng.normal(0, np.sqrt(variance))
        variance = 0.1 + 0.15 * y[time] ** 2 + 0.75 * variance
    with pm.Model() as model:
        floor = pm.HalfNormal("floor")
        memory, news = pm.Beta("memory", 4, 2), pm.Beta("news", 2, 4)
        pm.GARCH11("y", floor, memory * news, memory * (1 - news), 1.0, observed=y)

    def log_density(z):
        memory, news = special.expit(z[1:])
        inputs = np.r_[1, np.exp(z[0]) + memory * news * y[:-1] ** 2]
        variances = signal.lfilter([1], [1, memory * (news - 1)], inputs)
        prior = on_logs(stats.halfnorm, z[0]) + on_log_odds(stats.beta([4, 2], [2, 4]), z[1:])
        return prior + stats.norm.logpdf(y, 0, np.sqrt(variances)).sum()

    return Variant(model, partial(around_the_mode, log_density, [-2, 2, -1.5]), 0.005)


DAYS, OUTBREAK = np.arange(1.0, 31), np.array([0.999, 0.001])


def sir(state, time, rates):
    new_cases = rates[0] * state[0] * state[1]
    return [-new_cases, new_cases - rates[1] * state[1]]


def infected_by_scipy(rates):
    return integrate.odeint(sir, OUTBREAK, np.r_[0, DAYS], (rates,), rtol=1e-8, atol=1e-12)[1:, 1]


def infected_by_diffrax(rates):
    import diffrax
    import jax.numpy as jnp

    term = diffrax.ODETerm(lambda time, state, rates: jnp.stack(sir(state, time, rates)))
    control = diffrax.PIDController(rtol=1e-7, atol=1e-10)
    options = {"saveat": diffrax.SaveAt(ts=DAYS), "stepsize_controller": control, "throw": False}
    start = jnp.asarray(OUTBREAK)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 30, 0.1, start, rates, **options).ys[:, 1]


def epidemic(solver):
    y = np.random.default_rng(11).lognormal(np.log(infected_by_scipy([0.7, 0.25])), 0.2)
    guess = np.log([0.5, 0.2])
    with pm.Model() as model:
        rates = pm.LogNormal("rates", guess, 0.5)
        if solver == "pymc":
            equation = pm.ode.DifferentialEquation(sir, DAYS, n_states=2, n_theta=2)
            infected = equation(OUTBREAK, rates)[:, 1]
        elif solver == "scipy":
            infected = pytensor.wrap_py([pt.dvector], [pt.dvector])(infected_by_scipy)(rates)
        else:
            import jax

            jax.config.update("jax_enable_x64", True)
            infected = pytensor.wrap_jax(infected_by_diffrax)(rates)
        level = pt.log(pt.maximum(pt.specify_shape(infected, len(DAYS)), 1e-12))
        pm.LogNormal("y", level, pm.HalfNormal("sd", 0.5), observed=y)

    def log_density(z):
        fit = stats.lognorm.logpdf(y, np.exp(z[2]), scale=infected_by_scipy(np.exp(z[:2]))).sum()
        prior = stats.norm.logpdf(z[:2], guess, 0.5).sum() + on_logs(stats.halfnorm(0, 0.5), z[2])
        return prior + fit

    return Variant(model, partial(around_the_mode, log_density, np.log([0.7, 0.25, 0.2])), 0.005)


def marginal_gp(rows=500):
    rng = np.random.default_rng(12)
    x = np.sort(rng.uniform(0, 20, rows))
    y = np.sin(x) + 0.5 * np.sin(2.3 * x) + rng.normal(0, 0.3, rows)
    with pm.Model() as model:
        kernel = pm.HalfNormal("size", 2) ** 2 * pm.gp.cov.Matern32(1, pm.LogNormal("length"))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, pm.HalfNormal("sd"))

    def log_density(z):
        size, length, sd = np.exp(z)
        r = np.sqrt(3) * np.abs(x - x[:, None]) / length
        # PyMC adds 1e-6 to the diagonal.
        root = linalg.cholesky(size**2 * (1 + r) * np.exp(-r) + (sd**2 + 1e-6) * np.eye(rows))
        fit = stats.norm.logpdf(linalg.solve_triangular(root, y, "T")) - np.log(np.diag(root))
        return on_logs(stats.halfnorm(0, [2, 1]), z[::2]) + stats.norm.logpdf(z[1]) + fit.sum()

    return Variant(model, partial(around_the_mode, log_density, [0, 0.5, -1.2]), 0.005)


DYNAMIC = {
    "regimes": regimes,
    "garch": garch,
    "epidemic_pymc": partial(epidemic, "pymc"),
    "epidemic_scipy": partial(epidemic, "scipy"),
    "epidemic_diffrax": partial(epidemic, "diffrax"),
    "marginal_gp": marginal_gp,
}
