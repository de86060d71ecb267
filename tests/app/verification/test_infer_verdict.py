"""The verdict on `infer` and on the steps after it, and NumPyro's sampler against closed forms."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import special, stats

import bndsl
from benchmarks.mutations import is_listed, mutated, paths
from bndsl.verification.checks import verify
from bndsl.verification.record import Sampling
from bndsl_compiler.sampling.posterior.hmc import fitted_metric
from bndsl_compiler.sampling.posterior.pareto import tail_fit
from bndsl_compiler.sampling.posterior.sampler import Sampler

COUNTS = [1, 4, 2, 3, 0, 5, 2, 2]
SCHOOLS = {"k": np.arange(1, 9), "y": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18]}
TOSSES = {"x": ["yes", "no", "yes", "yes", "no"] * 2, "z": ["yes", "no", "no", "yes", "no"] * 2, "bet": ["no"] * 10}
HYPERPRIORS = "prior mu ~ N(0, sd = 5); prior tau ~ HalfCauchy(5)"
MODELS = {
    "counts": ("y ~ Poisson(rate); prior rate ~ Gamma(shape = 2, rate = 0.5); infer; query y, y > 5", {"y": COUNTS}),
    "hierarchy": (
        f"input k : 1..8; input se; y ~ N(theta[k], se^2); prior theta ~ N(mu, sd = tau); {HYPERPRIORS}; infer",
        SCHOOLS,
    ),
    "groups": (
        f"group k; input se; hidden u; u[k] ~ N(mu, sd = tau); y ~ N(u[k], se^2); {HYPERPRIORS}; infer draws = 1000",
        SCHOOLS,
    ),
    "bet": (
        "x, z, bet : {no, yes}; x ~ Bernoulli(p); z ~ Bernoulli(q[x]); decision bet | x; utility U = pay[bet, z];"
        "pay = [[1, 0], [0, 1]]; clamp pay; infer; map x | z = yes; effect x on z; solve",
        TOSSES,
    ),
}


@cache
def steps_of(name):
    """Return each step's inputs and its entry."""
    text, data = MODELS[name]
    run = bndsl.run(bndsl.loads(text.replace(";", "\n")), engine="exact", data=data)
    pairs = zip(run.outcomes, run.to_dict()["steps"], strict=True)
    return {entry["step"]: (outcome.result.problem, entry) for outcome, entry in pairs}


def sampler_of(text, data):
    result = bndsl.loads(text.replace(";", "\n")).infer(data, draws=300)
    return Sampler(result.model.network, result.data.rows, result.exact, np.random.default_rng(0)), result.exact


@pytest.mark.parametrize("name", MODELS)
def test_a_right_answer_agrees_and_a_changed_number_disagrees(name):
    rng = np.random.default_rng(0)
    for problem, entry in steps_of(name).values():
        verdict = verify(problem, entry, Sampling())
        assert verdict.status == "agree", verdict
        numbers = [path for path in paths(entry) if not is_listed(path, verdict)]
        for place in rng.permutation(len(numbers))[: 3 if entry["step"] == "infer" else 1]:
            assert verify(problem, mutated(entry, numbers[place], rng), Sampling()).status == "disagree", numbers[place]


def test_an_answer_cannot_excuse_itself_by_its_own_errors():
    problem, entry = steps_of("hierarchy")["infer"]
    entry = copy.deepcopy(entry)
    entry["approximate"]["mu"]["mean"] += 2
    entry["mcse"]["mu"]["mean"], entry["ess"]["mu"] = 5.0, 2.0
    assert verify(problem, entry, Sampling()).status == "disagree"


def test_a_tail_at_the_posterior_mean_disagrees():
    problem, entry = steps_of("counts")["query"]
    entry = copy.deepcopy(entry)
    entry["approximate"]["y > 5"]["prob"] = stats.poisson.sf(5, (2 + sum(COUNTS)) / 8.5) - 0.001
    assert verify(problem, entry, Sampling()).status == "disagree"


def test_wrong_starts_do_not_move_the_target():
    problem, entry = steps_of("counts")["infer"]
    offered = replace(problem.offered, values={"rate": 3 * problem.offered.values["rate"]})
    assert verify(replace(problem, offered=offered), entry, Sampling()).status == "agree"


def test_the_mcmc_engine_finds_the_conjugate_posterior_and_its_evidence():
    model = bndsl.loads(MODELS["counts"][0].replace(";", "\n").partition("query")[0])
    [result] = bndsl.run(model, engine="mcmc", data={"y": COUNTS}).results
    shape, rate = 2 + sum(COUNTS), 8.5
    evidence = (
        special.gammaln(shape) - shape * np.log(rate) + 2 * np.log(0.5) - special.gammaln(np.add(COUNTS, 1)).sum()
    )
    assert "NumPyro" in result.method
    assert result.summary["rate"]["upper"] == pytest.approx(stats.gamma.ppf(0.975, shape, scale=1 / rate), rel=0.02)
    assert result.log_evidence == pytest.approx(evidence, abs=0.01)


def test_the_gradient_and_the_coordinates_of_ordered_bounded_and_hierarchical_priors():
    text = (
        "input k : 1..3; y ~ N(a[k] + b[k] + c[k], sd = s); ordered a; prior a ~ Uniform(-4, 6); ordered b;"
        "prior b ~ N(m, 1); prior c ~ StudentT(5, m, scale = s); prior m ~ N(0, 1); prior s ~ LogNormal(m, sd = 1)"
    )
    sampler, _ = sampler_of(text, {"k": [1, 2, 3] * 3, "y": [0.1, 1.2, 3.0, -0.5, 0.7, 2.2, 0.4, 1.9, 2.5]})
    density = sampler.density
    point, steps = np.random.default_rng(1).normal(size=(1, density.size)), 1e-6 * np.eye(density.size)
    slopes = (density.at(point + steps).values - density.at(point - steps).values)[:, 0] / 2e-6
    assert density.at(point).gradients[0] == pytest.approx(slopes, rel=1e-5, abs=1e-5)
    values = density.values(point)
    assert (np.diff([-4, *values["a"][0], 6]) > 0).all()
    assert density.points(values) == pytest.approx(point)


def test_the_metric_of_a_gaussian_is_exact_wherever_the_points_lie():
    cov, points = np.array([[1e6, 0.999], [0.999, 1e-6]]), np.random.default_rng(0).uniform(size=(50, 2)) * [5e3, 1e-4]
    root = fitted_metric(points, -points @ np.linalg.inv(cov))
    assert root @ root.T == pytest.approx(cov, rel=1e-3)


def test_the_pareto_fit_finds_the_shape():
    largest = np.sort(stats.genpareto.rvs([0.0, 0.7], size=(4000, 2), random_state=0), axis=0)
    assert tail_fit(largest)[0] == pytest.approx([0.0, 0.7], abs=0.08)
