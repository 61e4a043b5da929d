"""Every distribution that PyMC exports, with parameters made from three numbers.

Each entry takes a real `m`, a positive `s` and a probability `p`, and returns the class and its
arguments. Those that are always refused are in `awkward.py`.
"""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt

GRID = np.linspace(-1, 3, 9)
COORDS = {"k": range(3), "j": range(3)}


def covariance(s, p, size=3):
    return s * (p * np.ones((size, size)) + np.eye(size))


def shares(p):
    return pt.stack([p / 2, p / 2, 1 - p])


def of(kind, **arguments):
    return kind, arguments


def drift(x, rate, spread):
    return -rate * x, spread


CONTINUOUS = {
    "AsymmetricLaplace": lambda m, s, p: of(pm.AsymmetricLaplace, mu=m, b=s, kappa=1 + p),
    "Beta": lambda m, s, p: of(pm.Beta, alpha=s, beta=1 + p),
    "Beta by mean": lambda m, s, p: of(pm.Beta, mu=p, nu=3 + s),
    "Cauchy": lambda m, s, p: of(pm.Cauchy, alpha=m, beta=s),
    "ChiSquared": lambda m, s, p: of(pm.ChiSquared, nu=s),
    "ExGaussian": lambda m, s, p: of(pm.ExGaussian, mu=m, sigma=s, nu=p),
    "Exponential": lambda m, s, p: of(pm.Exponential, lam=s),
    "Gamma": lambda m, s, p: of(pm.Gamma, alpha=s, beta=p),
    "Gumbel": lambda m, s, p: of(pm.Gumbel, mu=m, beta=s),
    "HalfCauchy": lambda m, s, p: of(pm.HalfCauchy, beta=s),
    "HalfNormal": lambda m, s, p: of(pm.HalfNormal, sigma=s),
    "HalfStudentT": lambda m, s, p: of(pm.HalfStudentT, nu=2 + p, sigma=s),
    "Interpolated": lambda m, s, p: of(pm.Interpolated, x_points=GRID, pdf_points=1 + GRID**2),
    "InverseGamma": lambda m, s, p: of(pm.InverseGamma, alpha=1 + s, beta=p),
    "Kumaraswamy": lambda m, s, p: of(pm.Kumaraswamy, a=s, b=1 + p),
    "Laplace": lambda m, s, p: of(pm.Laplace, mu=m, b=s),
    "LogNormal": lambda m, s, p: of(pm.LogNormal, mu=m, sigma=s),
    "Logistic": lambda m, s, p: of(pm.Logistic, mu=m, s=s),
    "LogitNormal": lambda m, s, p: of(pm.LogitNormal, mu=m, sigma=s),
    "Moyal": lambda m, s, p: of(pm.Moyal, mu=m, sigma=s),
    "Normal": lambda m, s, p: of(pm.Normal, mu=m, tau=s),
    "Pareto": lambda m, s, p: of(pm.Pareto, alpha=s, m=p / 4),
    "Rice": lambda m, s, p: of(pm.Rice, nu=p, sigma=s),
    "SkewNormal": lambda m, s, p: of(pm.SkewNormal, mu=m, sigma=s, alpha=3 * p),
    "SkewStudentT": lambda m, s, p: of(pm.SkewStudentT, a=1 + p, b=3, mu=m, sigma=s),
    "StudentT": lambda m, s, p: of(pm.StudentT, nu=2 + p, mu=m, sigma=s),
    "Triangular": lambda m, s, p: of(pm.Triangular, lower=-3 - s, c=p, upper=4 + s),
    "TruncatedNormal": lambda m, s, p: of(pm.TruncatedNormal, mu=m, sigma=s, lower=-1, upper=2),
    "TruncatedNormal below": lambda m, s, p: of(pm.TruncatedNormal, mu=m, sigma=s, lower=1),
    "TruncatedNormal above": lambda m, s, p: of(pm.TruncatedNormal, mu=m, sigma=s, upper=0),
    "Uniform": lambda m, s, p: of(pm.Uniform, lower=-3 - p, upper=3 + s),
    "VonMises": lambda m, s, p: of(pm.VonMises, mu=m, kappa=s),
    "Wald": lambda m, s, p: of(pm.Wald, mu=s, lam=1 + p),
    "Wald shifted": lambda m, s, p: of(pm.Wald, mu=s, lam=1 + p, alpha=0.5),
    "Weibull": lambda m, s, p: of(pm.Weibull, alpha=s, beta=p),
    "NormalMixture": lambda m, s, p: of(pm.NormalMixture, w=shares(p), mu=m + GRID[:3], sigma=s),
    "Mixture": lambda m, s, p: of(
        pm.Mixture, w=[p, 1 - p], comp_dists=[pm.Gamma.dist(2, s), pm.LogNormal.dist(m, 1)]
    ),
    "Mixture of supports": lambda m, s, p: of(
        pm.Mixture, w=[p, 1 - p], comp_dists=[pm.Exponential.dist(s), pm.Normal.dist(m, 1)]
    ),
    "Mixture of intervals": lambda m, s, p: of(
        pm.Mixture, w=[p, 1 - p], comp_dists=[pm.Uniform.dist(-1, 1), pm.Uniform.dist(-1, 2)]
    ),
    "Truncated Gamma": lambda m, s, p: of(
        pm.Truncated, dist=pm.Gamma.dist(1 + s, p), lower=1, upper=6
    ),
    "Truncated StudentT": lambda m, s, p: of(
        pm.Truncated, dist=pm.StudentT.dist(3 + p, mu=m, sigma=s), lower=0.2
    ),
    "Truncated LogNormal": lambda m, s, p: of(pm.Truncated, dist=pm.LogNormal.dist(m, s), upper=2),
    "Truncated Weibull": lambda m, s, p: of(pm.Truncated, dist=pm.Weibull.dist(s, 1), lower=0.5),
    "Truncated Beta": lambda m, s, p: of(pm.Truncated, dist=pm.Beta.dist(s, 2), lower=0.2),
    "CustomDist derived": lambda m, s, p: (
        lambda name, **rest: pm.CustomDist(name, m, s, **rest),
        {"dist": lambda m, s, size: pt.exp(pm.Logistic.dist(m, s / 4, size=size)) + 1},
    ),
}

DISCRETE = {
    "Bernoulli": lambda m, s, p: of(pm.Bernoulli, logit_p=m),
    "BetaBinomial": lambda m, s, p: of(pm.BetaBinomial, n=7, alpha=s, beta=1 + p),
    "Binomial": lambda m, s, p: of(pm.Binomial, n=7, p=p),
    "Categorical": lambda m, s, p: of(pm.Categorical, p=shares(p)),
    "Categorical by logits": lambda m, s, p: of(pm.Categorical, logit_p=m * GRID[:4]),
    "DiracDelta": lambda m, s, p: of(pm.DiracDelta, c=2),
    "DiscreteUniform": lambda m, s, p: of(pm.DiscreteUniform, lower=-2, upper=4),
    "DiscreteWeibull": lambda m, s, p: of(pm.DiscreteWeibull, q=p, beta=s / 2),
    "Geometric": lambda m, s, p: of(pm.Geometric, p=p),
    "HyperGeometric": lambda m, s, p: of(pm.HyperGeometric, N=20, k=8, n=6),
    "NegativeBinomial": lambda m, s, p: of(pm.NegativeBinomial, mu=pt.exp(m), alpha=s),
    "Poisson": lambda m, s, p: of(pm.Poisson, mu=s),
    "OrderedLogistic": lambda m, s, p: of(pm.OrderedLogistic, eta=m, cutpoints=s * GRID[:4]),
    "OrderedProbit": lambda m, s, p: of(pm.OrderedProbit, eta=m, cutpoints=GRID[:4], sigma=s),
    "HurdlePoisson": lambda m, s, p: of(pm.HurdlePoisson, psi=p, mu=s),
    "HurdleNegativeBinomial": lambda m, s, p: of(pm.HurdleNegativeBinomial, psi=p, mu=s, alpha=2),
    "ZeroInflatedBinomial": lambda m, s, p: of(pm.ZeroInflatedBinomial, psi=p, n=5, p=p),
    "ZeroInflatedNegativeBinomial": lambda m, s, p: of(
        pm.ZeroInflatedNegativeBinomial, psi=p, mu=s, alpha=2
    ),
    "ZeroInflatedPoisson": lambda m, s, p: of(pm.ZeroInflatedPoisson, psi=p, mu=s),
    "Truncated Poisson": lambda m, s, p: of(pm.Truncated, dist=pm.Poisson.dist(s), lower=1),
    "Censored Poisson": lambda m, s, p: of(pm.Censored, dist=pm.Poisson.dist(s), lower=1, upper=3),
}

JOINT = {
    "Dirichlet": lambda m, s, p: of(pm.Dirichlet, a=s + shares(p)),
    "StickBreakingWeights": lambda m, s, p: of(pm.StickBreakingWeights, alpha=s, K=2),
    "Multinomial": lambda m, s, p: of(pm.Multinomial, n=5, p=shares(p)),
    "DirichletMultinomial": lambda m, s, p: of(pm.DirichletMultinomial, n=5, a=s + shares(p)),
    "OrderedMultinomial": lambda m, s, p: of(pm.OrderedMultinomial, eta=m, cutpoints=[0, 1], n=4),
    "MvNormal": lambda m, s, p: of(pm.MvNormal, mu=m * GRID[:3], cov=covariance(s, p)),
    "MvNormal by tau": lambda m, s, p: of(pm.MvNormal, mu=m * GRID[:3], tau=covariance(s, p)),
    "MvNormal by chol": lambda m, s, p: of(pm.MvNormal, mu=m, chol=pt.tril(covariance(s, p))),
    "MvStudentT": lambda m, s, p: of(pm.MvStudentT, nu=3 + s, mu=m, scale=covariance(s, p)),
    "MatrixNormal": lambda m, s, p: of(
        pm.MatrixNormal, mu=m * np.eye(2), rowcov=covariance(s, p, 2), colcov=covariance(1, p, 2)
    ),
    "KroneckerNormal": lambda m, s, p: of(
        pm.KroneckerNormal,
        mu=m * GRID[:4],
        covs=[covariance(s, p, 2), covariance(1, p, 2)],
        sigma=p,
    ),
    "Wishart": lambda m, s, p: of(pm.Wishart, nu=4 + p, V=covariance(1.5, 0.4, 2)),
    "LKJCorr": lambda m, s, p: of(pm.LKJCorr, n=3, eta=2.5),
    "LKJCholeskyCov": lambda m, s, p: of(
        pm.LKJCholeskyCov, n=3, eta=2.5, sd_dist=pm.LogNormal.dist(m, 0.3), compute_corr=False
    ),
    "ZeroSumNormal": lambda m, s, p: of(pm.ZeroSumNormal, sigma=s, shape=3),
    "ZeroSumNormal twice": lambda m, s, p: of(
        pm.ZeroSumNormal, sigma=s, n_zerosum_axes=2, shape=(2, 3)
    ),
    "Mixture of vectors": lambda m, s, p: of(
        pm.Mixture, w=[p, 1 - p], comp_dists=pm.MvNormal.dist(m * np.eye(2), covariance(s, p, 2))
    ),
    "Mixture of simplices": lambda m, s, p: of(
        pm.Mixture, w=[p, 1 - p], comp_dists=pm.Dirichlet.dist(s + np.eye(3)[:2])
    ),
    "AR": lambda m, s, p: of(
        pm.AR, rho=[m, p, -0.2], sigma=s, constant=True, init_dist=pm.Normal.dist(), steps=2
    ),
    "GARCH11": lambda m, s, p: of(
        pm.GARCH11, omega=s, alpha_1=p / 2, beta_1=p / 3, initial_vol=1.0, steps=3
    ),
    "EulerMaruyama": lambda m, s, p: of(
        pm.EulerMaruyama, dt=0.5, sde_fn=drift, sde_pars=(p, s), init_dist=pm.Normal.dist(), steps=3
    ),
    "GaussianRandomWalk": lambda m, s, p: of(
        pm.GaussianRandomWalk, mu=m, sigma=s, init_dist=pm.Normal.dist(), steps=3
    ),
    "RandomWalk": lambda m, s, p: of(
        pm.RandomWalk, init_dist=pm.Normal.dist(), innovation_dist=pm.Logistic.dist(m, s), steps=2
    ),
    "MvGaussianRandomWalk": lambda m, s, p: of(
        pm.MvGaussianRandomWalk,
        mu=m * np.ones(2),
        cov=covariance(s, p, 2),
        init_dist=pm.MvNormal.dist(0, np.eye(2)),
        steps=1,
    ),
    "MvStudentTRandomWalk": lambda m, s, p: of(
        pm.MvStudentTRandomWalk,
        nu=5,
        mu=m * np.ones(2),
        scale=covariance(s, p, 2),
        init_dist=pm.MvNormal.dist(0, np.eye(2)),
        steps=1,
    ),
}

WITH_ATOMS = {
    "Truncated Geometric": lambda m, s, p: of(pm.Truncated, dist=pm.Geometric.dist(p), upper=4),
    "HurdleGamma": lambda m, s, p: of(pm.HurdleGamma, psi=p, alpha=s, beta=1),
    "HurdleLogNormal": lambda m, s, p: of(pm.HurdleLogNormal, psi=p, mu=m, sigma=s),
    **{
        f"Censored {name}": lambda m, s, p, make=make: of(
            pm.Censored, dist=make(m, s), lower=0.7, upper=1.5
        )
        for name, make in {
            "Normal": pm.Normal.dist,
            "LogNormal": pm.LogNormal.dist,
            "Logistic": pm.Logistic.dist,
            "Gumbel": pm.Gumbel.dist,
            "Weibull": lambda m, s: pm.Weibull.dist(s, pt.exp(m)),
            "Gamma": lambda m, s: pm.Gamma.dist(s, pt.exp(m)),
            "StudentT": lambda m, s: pm.StudentT.dist(3 + s, mu=m, sigma=s),
        }.items()
    },
}


def along(dims, values):
    return pmd.as_xtensor(pt.as_tensor(values), dims=dims)


def _with_dims(name):
    def entry(m, s, p):
        if name in ("Pareto", "Triangular", "TruncatedNormal", "Uniform"):
            # Their bounds must be numbers.
            return getattr(pmd, name), CONTINUOUS[name](0.3, 1.6, 0.45)[1]
        arguments = (CONTINUOUS | DISCRETE)[name](m, s, p)[1]
        return getattr(pmd, name), {key: along((), value) for key, value in arguments.items()}

    return entry


NAMED_DIMS = {
    **{
        f"dims.{name}": _with_dims(name)
        for name in CONTINUOUS | DISCRETE
        if hasattr(pmd, name) and name != "Categorical"
    },
    "dims.Categorical": lambda m, s, p: of(
        pmd.Categorical, p=along(("k",), shares(p)), core_dims="k"
    ),
    "dims.Dirichlet": lambda m, s, p: of(
        pmd.Dirichlet, a=along(("k",), s + shares(p)), core_dims="k"
    ),
    "dims.MvNormal": lambda m, s, p: of(
        pmd.MvNormal,
        mu=along(("k",), m * GRID[:3]),
        cov=along(("k", "j"), covariance(s, p)),
        core_dims=("k", "j"),
    ),
    "dims.ZeroSumNormal": lambda m, s, p: of(pmd.ZeroSumNormal, sigma=along((), s), core_dims="k"),
}

PRIORS = CONTINUOUS | DISCRETE | JOINT | NAMED_DIMS
LIKELIHOODS = PRIORS | WITH_ATOMS
