"""Ways of computing a mean from parameters, and whole models that use PyMC's larger tools."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
from pytensor import ifelse
from pytensor.scan import until
from pytensor.tensor import linalg
from scipy import sparse

RNG = np.random.default_rng(5)
X, Y = RNG.normal(size=(6, 4)), RNG.normal(size=6)
TIMES = np.linspace(0, 2, 6)[:, None]
ROWS = np.array([3, 0, 0, -1, 2, 1])


def square(v):
    return v.reshape((2, 2)) + 3 * np.eye(2)


def definite(v):
    return pt.outer(v, v) + pt.diag(pt.exp(v))


def scanned(step, **arguments):
    return pytensor.scan(step, return_updates=False, **arguments)


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def wrapped(v):
    return np.cumsum(v) ** 2


FORMULAS = {
    "slices": lambda v, k: v[::-1][1:] * v[:-1] + v[-1],
    "rows": lambda v, k: v[ROWS],
    "mask": lambda v, k: v[np.array([True, False, True, True])],
    "mixed indices": lambda v, k: (v[:, None, None] * X[:3])[[0, 2], :, [1, 1]],
    "new axes": lambda v, k: square(v)[None, ..., None, 1],
    "empty slice": lambda v, k: v[2:2].sum() + v[:0].prod() + v,
    "varying index": lambda v, k: (v * X)[k] + (v * X).T[:, k] + v[k - 3],
    "varying indices": lambda v, k: (v * X)[pt.stack([k, 1, k + 1]), pt.stack([0, k, -1])],
    "varying index apart": lambda v, k: (v[:, None, None] * X[:3])[pt.stack([k, 1]), :, [1, 2]],
    "varying slice": lambda v, k: v[: k + 1].sum(),
    "varying mask": lambda v, k: v[v > 0].sum(),
    "varying range": lambda v, k: (pt.arange(k + 2) * v[0]).sum(),
    "set": lambda v, k: pt.as_tensor(X)[1:3].set(v)[:, 0].inc(v[1]),
    "add repeatedly": lambda v, k: pt.zeros(4)[ROWS].inc(v[0] * Y),
    "set at varying index": lambda v, k: v[k].set(v[3] ** 2),
    "add at varying index": lambda v, k: (v * X)[pt.stack([k, 1])].inc(v),
    "take along": lambda v, k: pt.take_along_axis(v * X, ROWS[:, None] % 4, axis=1),
    "join and split": lambda v, k: pt.concatenate(pt.split(v, [1, 3], n_splits=2)[::-1]),
    "repeat and tile": lambda v, k: pt.repeat(v, [2, 1, 0, 5]) + pt.tile(v, 2) + pt.repeat(v, 2),
    "roll, pad and diff": lambda v, k: pt.diff(pt.pad(pt.roll(v, 1), 2, mode="reflect")),
    "fill diagonal": lambda v, k: pt.fill_diagonal(pt.outer(v, v), v[0]),
    "block diagonal": lambda v, k: linalg.block_diag(square(v), definite(v)),
    "kronecker": lambda v, k: linalg.kron(square(v), X[:2]),
    "triangles": lambda v, k: pt.tril(definite(v), -1) + pt.triu(definite(v)).T,
    "sort": lambda v, k: pt.sort(v * X, axis=0) + pt.sort(v),
    "argsort": lambda v, k: v[pt.argsort(-v)] + pt.argmax(v * X, axis=0) + pt.argmin(v * X),
    "extremes": lambda v, k: (v * X).max(axis=0) + v.min() + pt.median(v),
    "moments": lambda v, k: (v * X).std(axis=0) + v.mean() + v.prod() + pt.cumprod(v),
    "counts": lambda v, k: (v > 0).sum() + (v > 0).prod() + pt.any(v > 1) + v,
    "integers": lambda v, k: (k // 2 + k % 2 + k**2 - (k > 0) + k / 2 + 2.0**-k) * v,
    "rounding": lambda v, k: pt.round(v) + pt.floor(v) + v % 0.7 + v.astype("int32"),
    "clip": lambda v, k: pt.clip(v, -0.5, 0.5) + abs(v) + pt.maximum(v, v[0]),
    "crossed clip": lambda v, k: (
        pt.clip(v, 0, v) + pt.clip(v, v, 0.2) ** 2 + pt.clip(v, v[0], v[1])
    ),
    "softmax": lambda v, k: pt.special.softmax(v * X, axis=1) + pt.logaddexp(v, v[0]),
    "links": lambda v, k: pm.math.probit(pm.math.invprobit(v)) + pm.math.log1mexp(-pt.exp(v)),
    "special": lambda v, k: pt.iv(2, v**2) + pt.kv(1.5, 1 + v**2) + pt.tri_gamma(1 + v**2),
    "einsum": lambda v, k: pt.einsum("ij,j,kj->ik", X, v, v * X),
    "tensordot": lambda v, k: pt.tensordot(v[:, None, None] * X, v * X, 2),
    "stacked products": lambda v, k: (v[:, None, None] * X) @ definite(v) @ v,
    "solve": lambda v, k: linalg.solve(square(v), v[:2]) + linalg.solve(square(v), X[:2, :2]),
    "solve definite": lambda v, k: linalg.solve(definite(v), v * X, assume_a="pos", b_ndim=1),
    "solve triangular": lambda v, k: linalg.solve_triangular(definite(v), X.T, lower=False),
    "solve with factor": lambda v, k: linalg.cho_solve((linalg.cholesky(definite(v)), True), v),
    "inverse": lambda v, k: linalg.inv(square(v)),
    "determinants": lambda v, k: linalg.det(square(v)) + linalg.slogdet(definite(v))[1],
    "eigenvalues": lambda v, k: linalg.eigh(definite(v))[0],
    "eigenvectors": lambda v, k: linalg.eigh(definite(v))[1] ** 2,
    "matrix exponential": lambda v, k: linalg.expm(square(v) / 4),
    "singular values": lambda v, k: linalg.svd(v * X, compute_uv=False),
    "convolution": lambda v, k: pt.signal.convolve1d(Y * v[0], v, mode="full"),
    "valid convolution": lambda v, k: pt.signal.convolve1d(Y, v, mode="valid"),
    "interpolation": lambda v, k: pt.interp(v[0] + Y, np.arange(4.0) - 2, v),
    "sparse": lambda v, k: pytensor.sparse.structured_dot(sparse.csr_matrix(X), v[:, None]),
    "sparse dot": lambda v, k: pytensor.sparse.dot(sparse.csr_matrix(X), v),
    "if": lambda v, k: ifelse(k > 0, v, v**2),
    "scan": lambda v, k: scanned(
        lambda x, a, b, c: a * c + b * x,
        sequences=[Y],
        outputs_info=[{"initial": v[:2], "taps": [-2, -1]}],
        non_sequences=[v[3]],
    ),
    "scan backwards": lambda v, k: scanned(lambda x: x**2, sequences=[v], go_backwards=True),
    "scan until": lambda v, k: scanned(
        lambda x: (x + 1, until(x > 1)), outputs_info=[v[0]], n_steps=9
    )[-1],
    "wrap_py": lambda v, k: wrapped(v),
}
"""Functions of a vector of four reals and an integer from 0 to 2."""


def with_formula(name):
    with pm.Model() as model:
        mean = FORMULAS[name](pm.Normal("v", shape=4), pm.Categorical("k", [0.3, 0.3, 0.4]))
        # Unequal weights show entries that are in the wrong place.
        mean = pt.as_tensor(mean).ravel()
        pm.Normal("y", (mean * pt.cos(pt.arange(mean.size))).sum(), 3, observed=0.5)
    return model


def kernel():
    return pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 4))


def gp_marginal():
    pm.gp.Marginal(cov_func=kernel()).marginal_likelihood("y", TIMES, Y, pm.HalfNormal("noise"))


def gp_latent():
    pm.Bernoulli("y", logit_p=pm.gp.Latent(cov_func=kernel()).prior("f", TIMES), observed=Y > 0)


def gp_student():
    process = pm.gp.TP(scale_func=kernel() + pm.gp.cov.Periodic(1, 1.3, ls=1), nu=4)
    pm.Normal("y", process.prior("f", TIMES, reparameterize=False), observed=Y)


def gp_hilbert():
    pm.Normal("y", pm.gp.HSGP([8], c=1.5, cov_func=kernel()).prior("f", TIMES), observed=Y)


def gp_periodic_hilbert():
    periodic = pm.gp.cov.Periodic(1, 1.3, ls=pm.Gamma("length", 4, 4))
    pm.Normal("y", pm.gp.HSGPPeriodic(4, cov_func=periodic).prior("f", TIMES), observed=Y)


def gp_kronecker():
    process = pm.gp.MarginalKron(cov_funcs=[kernel(), pm.gp.cov.ExpQuad(1, 1.0)])
    process.marginal_likelihood("y", [TIMES[:3], TIMES[:2]], Y, pm.HalfNormal("noise"))


def gp_latent_kronecker():
    process = pm.gp.LatentKron(cov_funcs=[kernel(), pm.gp.cov.ExpQuad(1, 1.0)])
    pm.Normal("y", process.prior("f", [TIMES[:3], TIMES[:2]]), observed=Y)


def gp_sparse():
    process = pm.gp.MarginalApprox(cov_func=kernel(), approx="FITC")
    process.marginal_likelihood("y", TIMES, TIMES[::2], Y, pm.HalfNormal("noise"))


def correlated_effects():
    factor, *_ = pm.LKJCholeskyCov("factor", n=4, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", 0, chol=factor, observed=X)


def ordinal_regression():
    cuts = pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", X @ pm.Normal("b", shape=4), cuts, observed=ROWS % 4)


def differential_equation():
    decay = pm.ode.DifferentialEquation(
        lambda y, t, p: -p[0] * y[0], TIMES[1:, 0], n_states=1, n_theta=1
    )
    pm.Normal("y", decay(y0=[1.0], theta=[pm.HalfNormal("rate")])[:, 0], observed=Y[1:])


def nested():
    with pm.Model("inner"):
        slope = pm.Normal("slope", shape=4)
    pm.Normal("y", pm.Data("x", X) @ slope, pm.HalfNormal("noise"), observed=pm.Data("seen", Y))


def single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        pm.Normal("y", X.astype("f") @ pm.Normal("b", shape=4), pm.HalfNormal("s"), observed=Y)


def imputed():
    gaps = np.where(ROWS == 0, np.nan, Y)
    x = pm.Gamma("x", 2, pm.HalfNormal("rate"), observed=gaps**2)
    pm.Poisson("y", x, observed=np.ma.masked_less(ROWS, 0))


def grouped_by_dims():
    pm.modelcontext(None).add_coords({"group": range(4), "row": range(6)})
    effect = pmd.ZeroSumNormal("effect", pmd.HalfNormal("spread"), core_dims="group")
    mean = effect.isel(group=pmd.as_xtensor(ROWS, dims=("row",)))
    mean += pmd.Data("x", X, dims=("row", "group")).dot(pmd.Normal("b", dims="group"))
    seen = pmd.as_xtensor(Y.clip(-0.5), dims=("row",))
    pmd.Censored("y", pmd.Normal.dist(mean, 1), lower=-0.5, upper=None, observed=seen)


def _in_a_model(fill):
    def build():
        with pm.Model() as model:
            fill()
        return model

    return build


MODELS = {
    fill.__name__: _in_a_model(fill)
    for fill in (
        gp_marginal,
        gp_latent,
        gp_student,
        gp_hilbert,
        gp_periodic_hilbert,
        gp_kronecker,
        gp_latent_kronecker,
        gp_sparse,
        correlated_effects,
        ordinal_regression,
        differential_equation,
        nested,
        single_precision,
        imputed,
        grouped_by_dims,
    )
}
MODELS["intervened"] = lambda: pm.do(MODELS["nested"](), {"noise": 0.7})
MODELS["observed_later"] = lambda: pm.observe(MODELS["nested"](), {"noise": 0.7})
