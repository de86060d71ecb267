"""Simulation-based calibration of `infer` (Talts and others, 2018).

    python benchmarks/calibration.py [DATA_SETS] [TEXT]

Each data set is simulated with NumPy, from values that are drawn from the prior. If the posterior is right, the rank of
each true value among the draws is uniform. A Kolmogorov-Smirnov test judges the ranks, and their distance from the
middle, which shows a posterior that is too wide or too narrow. The run fails if any p-value is below 0.01 over their
number. TEXT chooses the models whose name contains it.
"""

import timing

# isort: split

import sys

import numpy as np
from scipy import special, stats

import bndsl

DRAWS = 500
MODELS = {}


def model(name, text):
    """List a function that returns the true values and a table."""
    return lambda simulate: MODELS.setdefault(name, (text, simulate))


@model(
    "robust regression",
    "input x\ny ~ StudentT(4, a + b·x, scale = s)\nprior a ~ N(0, 4)\nprior b ~ Cauchy(0, 1)\nprior s ~ HalfNormal(1)",
)
def _(rng):
    a, b, s, x = rng.normal(0, 2), rng.standard_cauchy(), abs(rng.normal()), rng.normal(3, 1, 15)
    return {"a": a, "b": b, "s": s}, {"x": x, "y": a + b * x + s * rng.standard_t(4, 15)}


@model(
    "hierarchical logistic regression",
    "input X : real[4]\ny ~ Bernoulli(logistic(w·X))\ny : {0, 1}\nprior w ~ N(0, sd = tau)\nprior tau ~ HalfNormal(1)",
)
def _(rng):
    tau, x = abs(rng.normal()), rng.normal(size=(4, 60))
    y = 1 * (rng.random(60) < special.expit((w := rng.normal(0, tau, 4)) @ x))
    return {"w": w, "tau": tau}, {f"X.{i + 1}": own for i, own in enumerate(x)} | {"y": y}


@model(
    "mixture",
    "hidden K : 1..2\nK ~ Cat(p)\ny ~ N(m[K], sd = s)\nordered m\n"
    "prior p ~ Dirichlet(5)\nprior m ~ N(0, 9)\nprior s ~ LogNormal(0, sd = 0.3)",
)
def _(rng):
    p, m, s = rng.dirichlet([5, 5]), np.sort(rng.normal(0, 3, 2)), rng.lognormal(0, 0.3)
    return {"p": p, "m": m, "s": s}, {"y": rng.normal(rng.choice(m, 50, p=p), s)}


@model(
    "correlated slopes by group",
    "group g\ninput x\nhidden u : real[2]\nu[g] ~ N(0, G)\ny ~ N(a + u[g].1 + (b + u[g].2)·x, sd = s)\n"
    "prior a ~ N(0, 4)\nprior b ~ N(0, 1)\nprior G ~ InvWishart(5, [[2, 0], [0, 1]])\nprior s ~ HalfNormal(1)",
)
def _(rng):
    a, b, s, g, x = rng.normal(0, 2), rng.normal(), abs(rng.normal()), np.arange(32) // 4, rng.normal(size=32)
    covariance = stats.invwishart.rvs(5, np.diag([2.0, 1.0]), random_state=rng)
    u = rng.multivariate_normal([0, 0], covariance, 8)[g]
    return {"a": a, "b": b, "s": s, "G": covariance}, {
        "g": g,
        "x": x,
        "y": rng.normal(a + u[:, 0] + (b + u[:, 1]) * x, s),
    }


@model(
    "local level",
    "hidden L\nL[1] ~ N(0, 4)\nL[t] ~ N(L[t-1], sd = q)\ny[t] ~ N(L[t], sd = r)\n"
    "prior q ~ HalfNormal(0.5)\nprior r ~ HalfNormal(1)",
)
def _(rng):
    q, r = abs(rng.normal(0, 0.5)), abs(rng.normal())
    return {"q": q, "r": r}, {"y": rng.normal(np.append(rng.normal(0, 2), rng.normal(0, q, 39)).cumsum(), r)}


def ranks(text, simulate, data_sets):
    """Return the share of the posterior below each true entry, in each data set; and how many were not trusted."""
    loaded, found, untrusted = bndsl.loads(text), [], 0
    for seed in range(data_sets):
        truth, table = simulate(np.random.default_rng([1, seed]))
        draws = loaded.infer(table, draws=DRAWS, seed=seed).exact
        untrusted += bool(draws.problems)
        below = np.hstack([(draws.values[name] < own).reshape(len(draws.weights), -1) for name, own in truth.items()])
        found.append(draws.weights @ below)
    return np.array(found).T, untrusted


def main(data_sets, chosen):
    print(
        "| model | entries | not trusted | in the 90% interval | least p-value | CPU time |",
        "|" + " --- |" * 6,
        sep="\n",
    )
    p_values = []
    for name, (text, simulate) in MODELS.items():
        if chosen in name:
            start = timing.cpu_seconds()
            found, untrusted = ranks(text, simulate, data_sets)
            p_values += (own := [stats.kstest(one, "uniform").pvalue for one in (*found, *abs(2 * found - 1))])
            covered, seconds = (abs(found - 0.5) < 0.45).mean(), timing.cpu_seconds() - start
            print(
                f"| {name} | {len(found)} | {untrusted} | {covered:.1%} | {min(own):.2g} | {seconds:.0f} s |",
                flush=True,
            )
    if min(p_values) < 0.01 / len(p_values):
        sys.exit("The ranks are not uniform.")
    print(f"\nThe ranks are uniform, in {data_sets} data sets for each model.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 250, "".join(sys.argv[2:3]))
