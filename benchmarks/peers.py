"""Each way to get a log evidence from a PyMC model, as a function of the model and a seed."""

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_bma as bma


def ours(model, seed):
    return bma.sample_evidence(model, random_seed=seed, progressbar=False).log_evidence


def sample_smc(model, seed):
    idata = pm.sample_smc(
        model=model, random_seed=seed, progressbar=False, compute_convergence_checks=False
    )
    by_chain = idata["sample_stats"]["log_marginal_likelihood"].values
    values = [np.nanmax(np.hstack(np.ravel(chain)).astype(float)) for chain in by_chain]
    return special.logsumexp(values) - np.log(len(values))


def nutpie_bridge(model, seed):
    """4 x 2,000 draws; half fit a normal proposal, and half enter Meng and Wong's iteration.

    The bridge reuses nutpie's compiled density, so nothing is compiled twice.
    """
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(
        compiled, draws=2000, chains=4, seed=seed, progress_bar=False, store_unconstrained=True
    )
    draws = trace["sample_stats"]["unconstrained_draw"].values
    first, second = (half.reshape(-1, draws.shape[-1]) for half in np.split(draws, 2, axis=1))
    factor = stats.Covariance.from_cholesky(np.linalg.cholesky(np.atleast_2d(np.cov(first.T))))
    proposal = stats.multivariate_normal(first.mean(axis=0), factor, seed=seed)

    def log_weights(points):
        density = np.array([compiled.logp_func(point)[0] for point in points])
        return np.nan_to_num(density, nan=-np.inf) - proposal.logpdf(points)

    posterior = log_weights(second)
    fresh = log_weights(proposal.rvs(len(second)).reshape(second.shape))
    estimate = np.median(posterior)
    for _ in range(100):
        above = special.logsumexp(fresh - np.logaddexp(fresh, estimate))
        estimate = above - special.logsumexp(-np.logaddexp(posterior, estimate))
    return estimate


def blackjax_smc(model, seed, count=2000):
    """Adaptive tempering with Hamiltonian moves, whose metric and step follow the particles."""
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import adaptive_tempered, extend_params, resampling, tempered
    from jax.flatten_util import ravel_pytree
    from pymc.sampling.jax import get_jaxified_graph

    densities = get_jaxified_graph(model.value_vars, [model.varlogp, model.datalogp])
    transforms = model.rvs_to_transforms
    unconstrained = [
        transforms[rv].forward(rv, *rv.owner.inputs) if transforms[rv] else rv
        for rv in model.free_RVs
    ]
    draws = pm.draw(unconstrained, count, random_seed=seed, mode="FAST_COMPILE")
    unravel = ravel_pytree([draw[0] for draw in draws])[1]
    particles = jnp.asarray(np.hstack([draw.reshape(count, -1) for draw in draws]))

    def term(index):
        return lambda x: jnp.nan_to_num(densities(*unravel(x))[index], nan=-1e300, neginf=-1e300)

    hmc = blackjax.hmc.build_kernel()
    kernel = adaptive_tempered.build_kernel(
        term(0),
        term(1),
        lambda key, state, density, **tuning: hmc(
            key, state, density, num_integration_steps=10, **tuning
        ),
        blackjax.hmc.init,
        resampling.systematic,
        target_ess=0.5,
    )

    @jax.jit
    def stage(key, state, step):
        tuning = {"step_size": step, "inverse_mass_matrix": state.particles.var(axis=0)}
        state, info = kernel(key, state, 5, extend_params(tuning))
        acceptance = jnp.nan_to_num(info.update_info.acceptance_rate).mean()
        return state, step * jnp.exp(2 * (acceptance - 0.7)), info.log_likelihood_increment

    state, total = tempered.init(particles), 0.0
    step = jnp.asarray(0.2, dtype=particles.dtype)
    for key in jax.random.split(jax.random.key(seed), 500):
        state, step, increment = stage(key, state, step)
        total += float(increment)
        if not state.tempering_param < 1:
            return total
    return np.nan


METHODS = {
    "pymc_bma": ours,
    "nutpie + bridge": nutpie_bridge,
    "pm.sample_smc": sample_smc,
    "BlackJAX SMC": blackjax_smc,
}
NEED_GRADIENTS = {"nutpie + bridge", "BlackJAX SMC"}
