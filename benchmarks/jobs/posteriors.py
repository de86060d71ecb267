"""Effective draws a second from `infer`, against JAGS and a plain NumPyro script with the same priors.

The time is that of the whole job. The peer's is scaled to our least effective size, so the ratio is that of the rates.
"""

from collections.abc import Callable
from typing import NamedTuple

import arviz
import numpy as np
from statsmodels.datasets import nile

import bndsl
from jobs import Race, jags, job, lme4, unplanned
from jobs.groups import SLOPES

SLEEP_PRIORS = """
prior a ~ N(0, 1e6)
prior b ~ N(0, 1e6)
prior G ~ InvWishart(3, [[600, 0], [0, 30]])
prior v ~ InvGamma(1, 100)
"""
SLEEP_JAGS = """model {
  for (i in 1:length(y)) { y[i] ~ dnorm(a + u[g[i], 1] + (b + u[g[i], 2]) * x[i], precision) }
  for (j in 1:18) { u[j, 1:2] ~ dmnorm(zero, P) }
  a ~ dnorm(0, 1e-6)
  b ~ dnorm(0, 1e-6)
  P ~ dwish(R, 3)
  precision ~ dgamma(1, 100)
  G <- inverse(P)
  v <- 1 / precision
}"""
NILE = """
hidden L
L[1] ~ N(1000, 1e6)
L[t] ~ N(L[t-1], q)
volume[t] ~ N(L[t], r)
prior q ~ InvGamma(1, 1000)
prior r ~ InvGamma(1, 10000)
"""
NILE_JAGS = """model {
  L[1] ~ dnorm(1000, 1e-6)
  for (t in 2:length(y)) { L[t] ~ dnorm(L[t - 1], steps) }
  for (t in 1:length(y)) { y[t] ~ dnorm(L[t], precision) }
  steps ~ dgamma(1, 1000)
  precision ~ dgamma(1, 10000)
  q <- 1 / steps
  r <- 1 / precision
}"""


class Problem(NamedTuple):
    text: str
    frame: object
    by_jags: Callable
    script: Callable  # a NumPyro model


def sleepstudy():
    frame, scale = lme4.data_set("sleepstudy"), np.diag([600.0, 30.0])
    g, x, y = np.unique(frame.Subject, return_inverse=True)[1], frame.Days.to_numpy(), frame.Reaction.to_numpy()
    data = {"g": g + 1, "x": x, "y": y, "zero": [0, 0], "R": scale}

    def script():
        import jax.numpy as jnp
        import numpyro as ppl
        import numpyro.distributions as dist

        a, b = (ppl.sample(name, dist.Normal(0, 1000)) for name in "ab")
        v = ppl.sample("v", dist.InverseGamma(1, 100))
        covariance = jnp.linalg.inv(ppl.sample("P", dist.Wishart(3, np.linalg.inv(scale))))
        u = ppl.sample("u", dist.MultivariateNormal(0, ppl.deterministic("G", covariance)).expand([18]))
        ppl.sample("y", dist.Normal(a + u[g, 0] + (b + u[g, 1]) * x, v**0.5), obs=y)

    starts = {"a": 250, "b": 10, "precision": 1e-3}
    return Problem(SLOPES + SLEEP_PRIORS, frame, lambda: jags.sample(SLEEP_JAGS, data, starts, "abGv", 10_000), script)


def the_nile():
    y = nile.load().data.volume.to_numpy()

    def script():
        import numpyro as ppl
        import numpyro.distributions as dist

        q, r = ppl.sample("q", dist.InverseGamma(1, 1000)), ppl.sample("r", dist.InverseGamma(1, 10000))
        first, steps = ppl.sample("first", dist.Normal(1000, 1000)), ppl.sample("z", dist.Normal().expand([len(y)]))
        ppl.sample("y", dist.Normal(first + q**0.5 * (steps.cumsum() - steps[0]), r**0.5), obs=y)

    starts = {"L": y, "steps": 1e-3, "precision": 1e-4}
    return Problem(NILE, {"volume": y}, lambda: jags.sample(NILE_JAGS, {"y": y}, starts, "qr", 20_000), script)


PROBLEMS = {"sleepstudy": sleepstudy, "the Nile": the_nile}


def race(problem, theirs):
    """`theirs` returns one chain for each entry. Both are seeded, so every run has the same effective sizes."""
    model = bndsl.loads(problem.text)

    def ours():
        return unplanned(model).infer(problem.frame).exact

    def check(draws, chains):
        for label, chain in chains.items():
            name, _, index = label.rstrip("]").partition("[")
            mean = draws.summaries[name].mean[tuple(int(i) - 1 for i in index.split(",") if i)]
            assert abs(mean - chain.mean()) < 0.25 * chain.std(), f"{label} is {mean:.4g}, not {chain.mean():.4g}"

    least = min(np.nanmin(sizes) for sizes in ours().ess.values())
    return Race(ours, theirs, check, least / min(arviz.ess(chain[None]) for chain in theirs().values()))


@job("`infer` {}: 2,000 effective draws", "JAGS", PROBLEMS)
def _(name):
    jags.require()
    return race(problem := PROBLEMS[name](), problem.by_jags)


@job("`infer` {}: the same against NUTS", "NumPyro", PROBLEMS)
def _(name):
    import jax
    from numpyro.infer import MCMC, NUTS

    problem = PROBLEMS[name]()

    def theirs():
        (mcmc := MCMC(NUTS(problem.script), num_warmup=1000, num_samples=2000, progress_bar=False)).run(
            jax.random.key(0)
        )
        draws = {own: np.asarray(values) for own, values in mcmc.get_samples().items() if own in "abGvqr"}
        return {
            f"{own}[{','.join(str(i + 1) for i in index)}]": values[:, *index]
            for own, values in draws.items()
            for index in np.ndindex(values.shape[1:])
        }

    return race(problem, theirs)
