"""Models from text, questions from plain values, and random ones."""

import numpy as np

from bndsl_compiler.check.program import check
from bndsl_compiler.exact.static import query
from bndsl_compiler.ir.questions import Likelihood, Observation, Question, Target
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source
from tests.oracles.random_networks import random_network, with_holes


def compiled(text):
    program = check(parse(Source("model.bn", text)))
    return program.network, program.parameters


def answer(text):
    """The answer to the text's last step."""
    program = check(parse(Source("model.bn", text)))
    step = program.steps[-1]
    engine = {"query": query.marginals, "joint": query.joint, "map": query.most_probable}[step.kind]
    return engine(program.network, program.parameters, step.question)


def targets(names):
    return tuple(Target(name, name) for name in names)


def evidence(given, likelihoods=None, do=None):
    """From the oracle's way of writing it."""

    def observations(values, intervention):
        for name, value in values.items():
            if np.ndim(value) == 0 and value >= 0:
                yield Observation(name, int(value), intervention)
            elif np.ndim(value) == 1 and not np.isnan(value).all():
                yield Observation(name, tuple(map(float, value)), intervention)

    soft = (Likelihood(name, tuple(weights)) for name, weights in (likelihoods or {}).items())
    return (*observations(given, False), *observations(do or {}, True), *soft)


def question(names, given, likelihoods=None, do=None):
    return Question(targets(names), evidence(given, likelihoods, do))


def row_of(columns, row):
    return {name: cells[..., row] for name, cells in columns.items()}


def rows_of(weights=None, **columns):
    """From lists: of integers for states, and of floats for a scalar."""
    arrays = {name: np.array(cells) for name, cells in columns.items()}
    arrays = {name: np.atleast_2d(cells) if cells.dtype == float else cells for name, cells in arrays.items()}
    return Rows(next(iter(arrays.values())).shape[-1], arrays, None if weights is None else np.array(weights, float))


def scene(seed, zeros=0.0, discrete=4, continuous=4):
    """A network, and possible evidence of every kind."""
    rng = np.random.default_rng(seed)
    truth = random_network(rng, discrete, continuous, zeros=zeros)
    drawn = truth.sample(rng, 1)
    do = {name: cells[..., 0] for name, cells in drawn.items() if rng.random() < 0.1}
    given = row_of(with_holes(drawn, rng, 0.6), 0)
    given = {name: value for name, value in given.items() if name not in do and rng.random() < 0.8}
    soft = {name: rng.random(truth.nodes[name].size) for name in truth.discrete if rng.random() < 0.2}
    return rng, truth, (given, soft, do)
