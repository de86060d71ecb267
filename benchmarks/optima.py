"""Local maxima: on 50 simulated models with hidden states, is the default fit as good as EM started from the truth?

    python benchmarks/optima.py [OFFSET]

Each offset gives 50 other models. The target is 49.
"""

import timing  # noqa: F401

# isort: split

import sys
import time

import numpy as np

import bndsl

MODELS = 50
SHORTFALL = 0.01  # in log likelihood


def weights(rng, count):
    return rng.dirichlet(np.full(count, 3.0)) * 0.8 + 0.2 / count


def covariances(rng, count, size):
    roots = rng.normal(size=(count, size, size + 2)) * rng.uniform(0.5, 1.3, (count, 1, 1))
    return roots @ roots.mT / (size + 2) + 0.05 * np.eye(size)


def spaced(rng, count, least, most):
    return rng.permutation(rng.uniform(least, most, count).cumsum())


def chain(rng, name, count, stay=(0.7, 0.97)):
    """Return the lines and the values of a Markov chain."""
    staying = rng.uniform(*stay, (count, 1))
    moves = rng.dirichlet(np.full(count, 2.0), count) * (1 - staying) + np.eye(count) * staying
    lines = [f"hidden {name} : 1..{count}", f"{name}[1] ~ Cat(p_{name})", f"{name}[t] ~ Cat(A_{name}[{name}[t-1]])"]
    return lines, {f"p_{name}": np.full(count, 1 / count), f"A_{name}": moves}


def scalar_mixture(rng):
    count = int(rng.integers(2, 6))
    lines = [f"hidden K : 1..{count}", "K ~ Cat(p)", "y ~ N(m[K], v[K])"]
    return lines, {"p": weights(rng, count), "m": spaced(rng, count, 2, 6), "v": rng.uniform(0.4, 1.5, count) ** 2}


def full_mixture(rng):
    count, size = int(rng.integers(3, 8)), int(rng.integers(2, 5))
    lines = [f"hidden K : 1..{count}", f"Y : real[{size}]", "K ~ Cat(p)", "Y ~ N(m[K], S[K])"]
    return lines, {"p": weights(rng, count), "m": rng.normal(0, 3, (count, size)), "S": covariances(rng, count, size)}


def constrained_mixture(rng):
    lines, values = full_mixture(rng)
    full, shape = values["S"], rng.choice(["diag", "spherical", "tied"])
    identity = np.eye(full.shape[-1])
    shapes = {"diag": full * identity, "spherical": full[:, :1, :1] * identity, "tied": full[[0] * len(full)]}
    return [*lines, f"{shape} S"], values | {"S": shapes[shape]}


def latent_classes(rng):
    count, items, answers = int(rng.integers(2, 6)), range(rng.integers(6, 10)), int(rng.integers(2, 4))
    lines = [f"hidden K : 1..{count}", "K ~ Cat(p)"]
    lines += [line for item in items for line in (f"Q{item} : 1..{answers}", f"Q{item} ~ Cat(q{item}[K])")]
    tables = {f"q{item}": rng.dirichlet(np.full(answers, 0.6), count) * 0.85 + 0.15 / answers for item in items}
    return lines, {"p": weights(rng, count), **tables}


def experts(rng):
    count, gated = int(rng.integers(2, 5)), rng.random() < 0.5
    lines = [f"hidden K : 1..{count}", "x ~ N(0, 1)", f"K ~ Cat({'softmax(b + V·x)' if gated else 'p'})"]
    gate = {"b": np.append(0, rng.normal(0, 0.4, count - 1)), "V": np.append(0, rng.normal(0, 1.2, count - 1))}
    values = {"a": rng.normal(0, 2, count), "w": spaced(rng, count, 1, 2) - count, "v": rng.uniform(0.1, 0.6, count)}
    return [*lines, "y ~ N(a[K] + w[K]·x, v[K])"], values | (gate if gated else {"p": weights(rng, count)})


def gaussian_hmm(rng):
    count, size = int(rng.integers(2, 7)), int(rng.integers(1, 4))
    lines, values = chain(rng, "Z", count, (0.4, 0.97))
    if size == 1:
        values |= {"m": spaced(rng, count, 0.5, 3), "S": rng.uniform(0.4, 1.6, count) ** 2}
    else:
        lines.append(f"Y : real[{size}]")
        values |= {"m": rng.normal(0, 1.5, (count, size)), "S": covariances(rng, count, size)}
    return [*lines, "Y[t] ~ N(m[Z[t]], S[Z[t]])"], values


def discrete_hmm(rng):
    count, symbols = int(rng.integers(2, 5)), int(rng.integers(5, 9))
    lines, values = chain(rng, "Z", count, (0.8, 0.97))
    if rng.random() < 0.4:
        return [*lines, "Y[t] ~ Poisson(r[Z[t]])"], values | {"r": spaced(rng, count, 0.6, 1.5) ** 2}
    table = rng.dirichlet(np.full(symbols, 0.4), count) * 0.9 + 0.1 / symbols
    return [*lines, f"Y : 1..{symbols}", "Y[t] ~ Cat(B[Z[t]])"], values | {"B": table}


def factorial_hmm(rng, size=1):
    sizes = [(2, 2), (2, 2, 2), (2, 3), (2, 2, 2), (3, 3)][rng.integers(5)]
    lines, values = [f"Y : real[{size}]"] * (size > 1), {"v": rng.uniform(0.3, 0.7) ** 2 * np.eye(size).squeeze()}
    for name, count in zip("FGH", sizes, strict=False):
        own_lines, own_values = chain(rng, name, count)
        levels = rng.normal(0, 1.5, (count, size)) if size > 1 else spaced(rng, count, 1, 6)
        lines, values = lines + own_lines, values | own_values | {f"m_{name}": levels - levels[0]}
    return [*lines, f"Y[t] ~ N({' + '.join(f'm_{name}[{name}[t]]' for name in 'FGH'[: len(sizes)])}, v)"], values


def vector_factorial_hmm(rng):
    return factorial_hmm(rng, int(rng.integers(2, 4)))


def autoregressive_hmm(rng):
    count = int(rng.integers(2, 5))
    lines, values = chain(rng, "Z", count, (0.85, 0.98))
    values |= {"c": rng.normal(0, 1, count), "w": rng.uniform(-0.8, 0.9, count), "v": rng.uniform(0.3, 1.4, count) ** 2}
    return [*lines, "y[1] ~ N(0, 1)", "y[t] ~ N(c[Z[t]] + w[Z[t]]·y[t-1], v[Z[t]])"], values


FAMILIES = (
    *(scalar_mixture, full_mixture, constrained_mixture, latent_classes, experts),
    *(gaussian_hmm, discrete_hmm, factorial_hmm, vector_factorial_hmm, autoregressive_hmm),
)


def simulated(seed):
    """Return a family's name, a model without values, the same with its true values, and a table drawn from it."""
    rng, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    lines, values = family(rng)
    model, count = bndsl.loads("\n".join(lines)), int(rng.integers(300, 900))
    truth, variables = model.with_values(values), model.network.variables
    frame = truth.sample(1, length=count, seed=seed) if model.network.dynamic else truth.sample(count, seed=seed)
    observed = [label for variable in variables.values() if not variable.hidden for label in variable.labels]
    return family.__name__.replace("_", " "), model, truth, frame.select(observed)


def loglik_from(truth, frame):
    """Return the maximum next to the truth. Where EM collapses from there, the truth's own likelihood is the bar."""
    try:
        return truth.learn(frame).loglik
    except bndsl.Error:
        return truth.score(frame).loglik


def main(offset=0):
    reached = 0
    print(f"{'seed':>6} {'model':<22} {'starts':>6} {'seconds':>8} {'above the fit from the truth':>30}")
    for seed in range(offset * MODELS, (offset + 1) * MODELS):
        family, model, truth, frame = simulated(seed)
        start = time.process_time()
        fit = model.learn(frame)
        seconds, gap = time.process_time() - start, fit.loglik - loglik_from(truth, frame)
        reached += gap > -SHORTFALL
        print(f"{seed:>6} {family:<22} {fit.exact.restarts:>6} {seconds:>8.2f} {gap:>30.3f}", flush=True)
    print(f"As good as EM from the truth in {reached} of {MODELS}; target {MODELS - 1}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
