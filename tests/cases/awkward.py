"""Small, ordinary PyMC models on which a naive evidence estimate is wrong or crashes.

`SOLVABLE` maps a name to a function that returns a `Case` with the exact log evidence.
`REFUSED` maps a name to a function that returns a model with no evidence as written, and the
name that the error must mention. Each stands for a whole kind of model.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from scipy import integrate, special, stats

from tests.cases.reference import Case

Y = np.array([0.9, 1.7, 0.4, 1.3, 2.1])


def normal_mean_evidence(prior_sd: float, y=Y) -> float:
    n, mean = len(y), y.mean()
    within = stats.norm.logpdf(y, mean).sum() + np.log(2 * np.pi / n) / 2
    return float(within + stats.norm.logpdf(mean, 0, np.sqrt(prior_sd**2 + 1 / n)))


def log_integral(log_density, low, high) -> float:
    return float(np.log(integrate.quad(lambda v: np.exp(log_density(v)), low, high, epsabs=0)[0]))


def with_initval() -> Case:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1, initval=3.0), 1, observed=Y)
    return Case(model, lambda: normal_mean_evidence(1))


def vague_location() -> Case:
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1e6), 1, observed=Y)
    return Case(model, lambda: normal_mean_evidence(1e6))


def vague_precision(a=1e-3) -> Case:
    """Half of the prior's draws underflow to zero; dropping them biases the evidence by 0.7."""
    with pm.Model() as model:
        pm.Normal("y", 1, tau=pm.Gamma("tau", a, a), observed=Y)
    shape, rate = a + len(Y) / 2, a + ((Y - 1) ** 2).sum() / 2
    truth = a * np.log(a) - shape * np.log(rate) + special.gammaln(shape) - special.gammaln(a)
    return Case(model, lambda: float(truth - len(Y) / 2 * np.log(2 * np.pi)))


def ordered() -> Case:
    """The prior is the written density restricted to x0 < x1 and renormalised."""
    centre, y = np.array([-0.5, 0.5]), np.array([0.3, 1.1])
    with pm.Model() as model:
        transform = pm.distributions.transforms.ordered
        x = pm.Normal("x", centre, 1, transform=transform, initval=[-1.0, 1.0])
        pm.Normal("y", x, 1, observed=y)
    free = stats.norm.logpdf(y, centre, np.sqrt(2)).sum()
    after = stats.norm.logcdf(np.diff((centre + y) / 2)[0])
    before = stats.norm.logcdf(np.diff(centre)[0] / np.sqrt(2))
    return Case(model, lambda: float(free + after - before))


def positive_by_transform() -> Case:
    """A Normal kept positive by its transform is a HalfNormal."""
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1, transform=pm.distributions.transforms.log, initval=1.0)
        pm.Normal("y", mu, 1, observed=Y)

    def density(mu):
        return stats.halfnorm.logpdf(mu) + stats.norm.logpdf(Y, mu).sum()

    return Case(model, lambda: log_integral(density, 0, 10))


def circular() -> Case:
    angles = np.array([3.0, -2.9, 2.7, -3.1])
    with pm.Model() as model:
        pm.VonMises("y", pm.VonMises("mu", 0, 0.2), 4, observed=angles)

    def density(mu):
        return stats.vonmises.logpdf(mu, 0.2) + stats.vonmises.logpdf(angles - mu, 4).sum()

    return Case(model, lambda: log_integral(density, -np.pi, np.pi))


def point_null() -> Case:
    with pm.Model() as model:
        pm.Normal("y", 0, 1, observed=Y)
    return Case(model, lambda: float(stats.norm.logpdf(Y).sum()))


def constants_matter() -> Case:
    with pm.Model() as model:
        pm.Binomial("y", 12, pm.Uniform("p"), observed=3)
    return Case(model, lambda: float(-np.log(13)))


def mostly_impossible() -> Case:
    """The likelihood is zero on 99.8% of the prior."""
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Exponential("top", 3.0), observed=Y)

    def density(top):
        return stats.expon.logpdf(top, scale=1 / 3) - len(Y) * np.log(top)

    return Case(model, lambda: log_integral(density, Y.max(), 30))


def categorical_index() -> Case:
    centres, p = np.array([-1.0, 0.8, 1.6]), np.array([0.5, 0.3, 0.2])
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor(centres)[pm.Categorical("k", p)], 1, observed=Y)
    terms = stats.norm.logpdf(Y[:, None], centres).sum(0) + np.log(p)
    return Case(model, lambda: float(special.logsumexp(terms)))


def missing_in_a_vector() -> Case:
    """PyMC puts the imputed value's density on the data side; its prior side is flat."""
    cov = np.array([[1.0, 0.6], [0.6, 1.0]])
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1)
        pm.MvNormal("y", pt.stack([mu, mu]), cov, observed=np.array([0.8, np.nan]))
    return Case(model, lambda: float(stats.norm.logpdf(0.8, 0, np.sqrt(2))))


def observed_parent() -> Case:
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, observed=1.5)
        pm.Normal("y", pm.Normal("mu", x, 0.5), 1, observed=2.0)
    truth = stats.norm.logpdf(1.5, 0, 2) + stats.norm.logpdf(2.0, 1.5, np.sqrt(1.25))
    return Case(model, lambda: float(truth))


def named_dims() -> Case:
    with pm.Model(coords={"row": range(len(Y))}) as model:
        observed = pmd.as_xtensor(Y, dims=("row",))
        pmd.Normal("y", pmd.Normal("mu", 0, 1), 1, observed=observed, dims="row")
    return Case(model, lambda: normal_mean_evidence(1))


class Solver(Op):
    """Stands for a user's own code: plain Python, no gradient."""

    def make_node(self, x):
        return Apply(self, [pt.as_tensor(x)], [pt.dscalar()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(2.0 * inputs[0])


def black_box() -> Case:
    with pm.Model() as model:
        pm.Normal("y", Solver()(pm.Normal("mu", 0, 1)), 1, observed=Y)
    return Case(model, lambda: normal_mean_evidence(2))


SOLVABLE: dict[str, Callable[[], Case]] = {
    build.__name__: build
    for build in (
        with_initval,
        vague_location,
        vague_precision,
        ordered,
        positive_by_transform,
        circular,
        point_null,
        constants_matter,
        mostly_impossible,
        categorical_index,
        missing_in_a_vector,
        observed_parent,
        named_dims,
        black_box,
    )
}


def flat_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("level", initval=1.0), 1, observed=Y)
    return model, "level"


def undeclared_potential():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1)
        pm.Potential("keep_positive", pt.where(mu > 0, 0.0, -np.inf))
        pm.Normal("y", mu, 1, observed=Y)
    return model, "keep_positive"


def minibatch():
    with pm.Model() as model:
        batch = pm.Minibatch(Y, batch_size=2)
        pm.Normal("height", pm.Normal("mu", 0, 1), 1, observed=batch, total_size=len(Y))
    return model, "height"


def simulator():
    def simulate(rng, mu, size=None):
        return rng.normal(mu, 1, size=size)

    with pm.Model() as model:
        pm.Simulator("simulated", simulate, pm.Normal("mu", 0, 1), observed=Y)
    return model, "simulated"


def intrinsic_car():
    with pm.Model() as model:
        neighbours = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
        field = pm.ICAR("field", W=neighbours, sigma=pm.HalfNormal("sigma"))
        pm.Normal("y", field, 1, observed=Y[:3])
    return model, "field"


def prior_with_an_atom():
    with pm.Model() as model:
        effect = pm.Censored("effect", pm.Normal.dist(0, 1), lower=0, upper=None)
        pm.Normal("y", effect, 1, observed=Y)
    return model, "effect"


def undefined_likelihood():
    """The mean is NaN on half of the prior."""
    with pm.Model() as model:
        pm.Normal("height", pt.sqrt(pm.Normal("area", 0, 1)), 1, observed=Y)
    return model, "height"


def invalid_parameter():
    """The scale is negative on half of the prior, which PyMC scores as zero likelihood."""
    with pm.Model() as model:
        pm.Normal("height", 1, pm.Normal("spread", 0, 1, initval=1.0), observed=Y)
    return model, "height"


REFUSED: dict[str, Callable[[], tuple[pm.Model, str]]] = {
    build.__name__: build
    for build in (
        flat_prior,
        undeclared_potential,
        minibatch,
        simulator,
        intrinsic_car,
        prior_with_an_atom,
        undefined_likelihood,
        invalid_parameter,
    )
}
