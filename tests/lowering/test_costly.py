"""Loops, stacked ODEs and structured covariances give the values and slopes of the plain graph."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg

from pymc_bma import sample_evidence
from pymc_bma.arrays.expr import in_order, placeholder
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.loop import Loop
from pymc_bma.arrays.program import Program
from pymc_bma.lowering.graph import Lowering
from pymc_bma.lowering.interpreter import Interpreter
from tests.cases.constructs import scanned
from tests.cases.dynamic import DYNAMIC

RNG = np.random.default_rng(0)
POINTS = RNG.uniform(0.2, 0.8, (3, 3))
SIGNAL, PLACES = RNG.normal(size=700), RNG.uniform(0, 5, (70, 2))


def lowered(formula):
    variable, x = pt.vector(shape=(3,)), placeholder(POINTS[0])
    output = formula(variable)
    weighted = (output.ravel() * pt.cos(pt.arange(output.size, dtype=float))).sum()
    result = Lowering({variable: x})(weighted)
    expected = [
        Interpreter({}, ode_steps=256)([weighted], {variable: point})[0] for point in POINTS
    ]
    program = Program([x], [result, gradient(result, x)])
    values, slopes = program(POINTS)
    np.testing.assert_allclose(values, expected, rtol=1e-7)
    differences = [program(POINTS + h)[0] - program(POINTS - h)[0] for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(slopes, np.transpose(differences) / 2e-6, rtol=1e-3, atol=1e-3)
    return list(in_order([result]))


RECURRENCES = {
    "two lags": lambda v, s: scanned(
        lambda now, older, last: pt.tanh(v[0] * older) + v[1] * last * pt.sigmoid(now),
        sequences=s * v[2],
        outputs_info=[{"initial": v[:2], "taps": [-2, -1]}],
    ),
    "matrix and output": lambda v, s: scanned(
        lambda now, last: (pt.outer(v, v) @ last / 3 + now, pt.logsumexp(last) * (now > 0)),
        sequences=s,
        outputs_info=[v, None],
    )[1],
    "counter": lambda v, s: scanned(
        lambda now, count, last: (count + (now > 0), pt.switch(count > 9, v[0], v[1]) * last + 1),
        sequences=s,
        outputs_info=[pt.constant(np.int64(0)), v[2]],
    )[1],
    "solve": lambda v, s: scanned(
        lambda now, last: pt.linalg.solve(pt.diag(2 + last**2) + pt.outer(v, v), last + now),
        sequences=s,
        outputs_info=v,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [70, 700])
@pytest.mark.parametrize("name", RECURRENCES)
def test_a_long_scan_is_one_loop(name, steps):
    if name == "solve":
        steps = min(steps, 150)
    nodes = lowered(lambda v: RECURRENCES[name](v, SIGNAL[:steps]))
    (loop,) = [x.param for x in nodes if isinstance(x.param, Loop)]
    assert bool(loop.source) == (steps == 700)
    assert len(nodes) < 60


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "is_loop"), [(70, False), (3000, True)])
def test_a_scan_over_many_subjects_is_unrolled_unless_it_is_long(steps, is_loop):
    variable, x = pt.dscalar(), placeholder(np.array(0.5))
    rewards = np.random.default_rng(1).random((steps, 30))
    values = scanned(
        lambda reward, last: last + variable * (reward - last),
        sequences=rewards,
        outputs_info=np.zeros(30),
    )
    last = Lowering({variable: x})(values[-1])
    assert any(isinstance(one.param, Loop) for one in in_order([last])) == is_loop
    expected = 0.1 * 0.9 ** np.arange(steps)[::-1] @ rewards
    np.testing.assert_allclose(Program([x], [last])(np.array([0.1]))[0][0], expected)


def test_picking_rows_of_a_short_scan_does_not_multiply_its_steps():
    chosen = np.random.default_rng(1).integers(2, size=(30, 8))

    def learning(v):
        def step(choice, reward, values):
            own = values[np.arange(8), choice]
            return own.set(own + v[0] * (reward - own))

        sequences = [pt.as_tensor(chosen), pt.as_tensor(SIGNAL[:240].reshape(30, 8))]
        values = scanned(step, sequences=sequences, outputs_info=pt.full((8, 2), v[1]))
        logits = v[2] * (values[..., 1] - values[..., 0])
        return pm.logp(pm.Bernoulli.dist(logit_p=logits), chosen[::-1])

    variable, x = pt.vector(shape=(3,)), placeholder(POINTS[0])
    assert len(list(in_order([Lowering({variable: x})(learning(variable).sum())]))) < 20 * 30
    lowered(learning)


def test_a_condition_inside_a_loop_is_known_at_every_step():
    variable, x = pt.dscalar(), placeholder(np.array(1.0))
    logs = scanned(lambda t: pm.logp(pm.Normal.dist(0, variable - t), 0), sequences=np.arange(99.0))
    lower = Lowering({variable: x})
    lower(logs)
    ((holds, _),) = lower.checks
    assert Program([x], [holds])(np.array([40.5, 200]))[0].sum(axis=1).tolist() == [41, 99]


COVARIANCES = {
    "one length": lambda v: (v[0] * pm.gp.cov.Matern52(2, v[1]))(PLACES) + v[2] * np.eye(70),
    "a length each": lambda v: (pm.gp.cov.ExpQuad(2, v[:2]) + pm.gp.cov.WhiteNoise(v[2]))(PLACES),
    "sum of kernels": lambda v: pm.gp.util.stabilize(
        (pm.gp.cov.Periodic(2, v[0], 1.0) * pm.gp.cov.Linear(2, v[1]))(PLACES), v[2]
    ),
    "Kronecker": lambda v: pt.linalg.kron(
        pm.gp.cov.Exponential(2, v[0])(PLACES[:7]), v[1] * np.ones((10, 10)) + v[2] * np.eye(10)
    ),
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_a_large_covariance(name):
    def log_density(v):
        return pm.logp(pm.MvNormal.dist(v[0], COVARIANCES[name](v)), SIGNAL[:140].reshape(2, 70))

    whole = [x for x in lowered(log_density) if x.op == "map" and x.size >= 70**2]
    # Sums over the inputs' columns are still taken for the whole matrix.
    assert not whole or name == "sum of kernels"


@pytest.mark.slow
def test_an_ode_with_an_unknown_start_and_a_forcing():
    def rates(y, t, p):
        return pt.stack([[-p[0], 0], [p[0], -p[1]]]) @ y + pt.sin(t)

    equation = pm.ode.DifferentialEquation(rates, np.arange(1.0, 6), n_states=2, n_theta=2)
    nodes = lowered(lambda v: equation([v[2], 0], v[:2]))
    assert not any(getattr(x.param, "per_point", False) for x in nodes)


def test_an_ode_that_blows_up_spoils_no_other_point():
    equation = pm.ode.DifferentialEquation(lambda y, t, p: p * y**2, [1.0], n_states=1, n_theta=1)
    variable, x, rates = pt.dvector(), placeholder(np.zeros(1)), np.array([0.5, 2, -3, np.nan, 0.9])
    (ends,) = Program([x], [Lowering({variable: x})(equation([1.0], variable))])(rates[:, None])
    np.testing.assert_allclose(ends.ravel(), np.where(rates < 1, 1 / (1 - rates), np.nan), 1e-6)


@pytest.mark.usefixtures("python_linker")
def test_an_ode_keeps_the_constants_that_it_was_made_with():
    matrix = np.array([[-1.0, 0.3], [0.2, -2]])
    factor, expected = 1.0, linalg.expm(0.5 * matrix) @ [1, 2]
    equation = pm.ode.DifferentialEquation(
        lambda y, t, p: factor * p[0] * (matrix @ y), [1.0], n_states=2, n_theta=1
    )
    factor = 3.0
    np.testing.assert_allclose(Lowering({})(equation([1.0, 2.0], [0.5])).param[0], expected, 1e-5)


def test_a_function_with_two_outputs_is_called_once_a_point():
    calls = []

    @pytensor.wrap_py([pt.dvector], [pt.dscalar, pt.lvector])
    def both(x):
        calls.append(x)
        return np.array(x.sum()), x.argsort()

    variable, x = pt.dvector(), placeholder(POINTS[0])
    program = Program([x], [*map(Lowering({variable: x}), both(variable))])
    calls.clear()
    sums, orders = program(POINTS)
    assert len(calls) == len(POINTS)
    assert np.array_equal(sums, POINTS.sum(axis=1))
    assert np.array_equal(orders, POINTS.argsort(axis=1))


@pytest.mark.slow
def test_a_jax_function_runs_in_batches():
    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        lowered(pytensor.wrap_jax(lambda v: jax.numpy.cumsum(jax.numpy.sin(v))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [DYNAMIC["garch"], DYNAMIC["epidemic_pymc"], lambda: DYNAMIC["marginal_gp"](80)],
    ids=["garch", "epidemic", "marginal_gp"],
)
def test_the_evidence_is_right(build):
    case = build()
    evidence = sample_evidence(case.model, cores=1, random_seed=0, progressbar=False)
    assert evidence.reliable
    assert evidence.log_evidence == pytest.approx(case.truth(), abs=0.03)
