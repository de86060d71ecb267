"""The first query of models/waste.bn, as one would write it in NumPyro: Gibbs for the states, NUTS for the rest."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs


def normal(name, mean, variance, obs=None):
    return numpyro.sample(name, dist.Normal(mean, jnp.sqrt(variance)), obs=obs)


def model():
    broken = numpyro.sample("Filter", dist.Categorical(jnp.array([0.95, 0.05])))
    waste = numpyro.sample("Waste", dist.Categorical(jnp.array([2 / 7, 5 / 7])), obs=0)
    burning = numpyro.sample("Burning", dist.Categorical(jnp.array([0.85, 0.15])))
    leakage = normal("Leakage", jnp.array([[-3.9, -3.2], [-0.4, -0.5]])[broken, waste], jnp.array([2e-5, 1e-4])[broken])
    dust_mean, dust_variance = jnp.array([[6.5, 6], [7.5, 7]]), jnp.array([[0.03, 0.04], [0.1, 0.1]])
    dust = normal("Dust", dust_mean[burning, waste] + leakage, dust_variance[burning, waste])
    normal("CO2", jnp.array([-2.0, -1.0])[burning], jnp.array([0.1, 0.3])[burning], obs=-0.9)
    metals = normal("MetalsIn", jnp.array([0.5, -0.5])[waste], jnp.array([0.01, 0.005])[waste])
    normal("MetalsOut", dust + metals, 0.002)
    normal("Light", 3 - dust / 2, 0.25, obs=1.1)


numpyro.enable_x64()
kernel = DiscreteHMCGibbs(NUTS(model))
mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, chain_method="sequential", progress_bar=False)
mcmc.run(jax.random.key(0))
mcmc.print_summary()
