"""The `learn` step of models/penguins.bn, as one would write it in NumPyro. It leaves out the query."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def model(species, flipper, mass):
    pi = numpyro.sample("pi", dist.Dirichlet(jnp.ones(3)))
    with numpyro.plate("species", 3):
        m = numpyro.sample("m", dist.Normal(200, 100))
        s = numpyro.sample("s", dist.HalfNormal(50))
        mu = numpyro.sample("mu", dist.Normal(0, 10_000))
        w = numpyro.sample("W", dist.Normal(0, 100))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1000))
    with numpyro.plate("rows", len(species)):
        numpyro.sample("kind", dist.Categorical(pi), obs=species)
        numpyro.sample("flipper", dist.Normal(m[species], s[species]), obs=flipper)
        numpyro.sample("mass", dist.Normal(mu[species] + w[species] * flipper, sigma[species]), obs=mass)


with (Path(__file__).parents[2] / "models" / "penguins.csv").open(encoding="utf-8") as file:
    rows = [row for row in csv.DictReader(file) if row["body_mass_g"] not in ("", "NA")]
species = np.unique([row["species"] for row in rows], return_inverse=True)[1]
flipper, mass = (np.array([float(row[name]) for row in rows]) for name in ("flipper_length_mm", "body_mass_g"))

numpyro.enable_x64()
mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, chain_method="sequential", progress_bar=False)
mcmc.run(jax.random.key(0), species, flipper, mass)
mcmc.print_summary()
