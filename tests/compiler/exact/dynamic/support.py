"""Models, data with holes, and the answers of the static engine on the unrolled network."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.testing import assert_allclose

from bndsl_compiler.check.program import check
from bndsl_compiler.exact.dynamic.simulation import simulate_series
from bndsl_compiler.exact.dynamic.timeline import given_steps
from bndsl_compiler.exact.learning.initialise.random_values import random_values
from bndsl_compiler.exact.static.query import marginals
from bndsl_compiler.ir.network import Role
from bndsl_compiler.ir.questions import Observation, Question, Target
from bndsl_compiler.ir.results import Moments
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.unroll import step_name, unroll
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source


def model(text, seed=0, **values):
    """Lines may be parted by semicolons. Parameters with no value get random ones."""
    program = check(parse(Source("test.bn", text.replace(";", "\n"))))
    given = {**program.parameters, **{name: np.asarray(value, dtype=float) for name, value in values.items()}}
    return program.network, dict(random_values(program.network, given, (), np.random.default_rng(seed)))


def table(bounds=None, **columns):
    """Integers are states, and floats are cells with the rows first."""
    arrays = {name: np.asarray(cells) for name, cells in columns.items()}
    arrays = {name: cells if cells.dtype.kind == "i" else np.atleast_2d(cells.T) for name, cells in arrays.items()}
    return Rows(next(iter(arrays.values())).shape[-1], arrays, bounds=None if bounds is None else np.array(bounds))


def targets(*names):
    return [Target(name, name) for name in names]


def chance_variables(network):
    return [name for name, v in network.variables.items() if v.role is Role.CHANCE and not v.auxiliary]


def drawn(network, parameters, lengths, seed=0, holes=0.0, spared=()):
    """Sequences from the model, with no hidden variable, and a share of the other cells empty."""
    rng, bounds = np.random.default_rng(seed), np.append(0, np.cumsum(lengths))
    given = {name: steps.stop - 1 for name, steps in given_steps(network)}
    steps = np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths)

    def each(variable, draw):
        shape = () if variable.discrete else (variable.size,)
        return draw((*shape, bounds[-1])) if variable.dynamic else np.repeat(draw((*shape, len(lengths))), lengths, -1)

    inputs = {
        name: each(v, lambda shape, v=v: rng.integers(v.size, size=shape) if v.discrete else rng.uniform(0.5, 2, shape))
        for name, v in network.variables.items()
        if name in given or (v.role is Role.INPUT and not v.period)
    }
    rows = simulate_series(network, parameters, len(lengths), 0, rng, inputs=Rows(bounds[-1], inputs, bounds=bounds))
    columns = dict(inputs)
    for name in chance_variables(network):
        if not (variable := network.variables[name]).hidden:
            empty = each(variable, rng.random) < holes * (name not in spared) * (steps >= given.get(name, 0))
            columns[name] = np.where(empty, -1 if variable.discrete else np.nan, rows.columns[name])
    return replace(rows, columns=columns)


def cell(network, name, step):
    return step_name(name, step) if network.variables[name].dynamic else name


def evidence(network, rows, start, steps, until):
    """The inputs of `steps` rows from `start`, and the other cells of the first `until`."""
    items = {}
    for name, column in rows.columns.items():
        for step in range(1, 1 + (steps if network.variables[name].role is Role.INPUT else until)):
            value = column[..., start + step - 1]
            if value >= 0 if column.ndim == 1 else not np.isnan(value).all():
                key = cell(network, name, step)
                items[key] = Observation(key, int(value) if column.ndim == 1 else tuple(value))
    return tuple(items.values())


def unrolled_marginals(network, parameters, rows, names, start, steps, until):
    asked = targets(*dict.fromkeys(cell(network, name, step) for name in names for step in range(1, steps + 1)))
    return marginals(
        unroll(network, steps), parameters, Question(tuple(asked), evidence(network, rows, start, steps, until))
    )


def sequences(rows):
    return [(start, stop - start) for start, stop in pairwise(rows.sequence_bounds.tolist())]


def assert_same_marginal(found, row, expected, tolerance=1e-8):
    if isinstance(expected, Moments):
        assert_allclose(found.mean[..., row], expected.mean, rtol=tolerance, atol=tolerance)
        assert_allclose(found.cov[..., row], expected.cov, rtol=tolerance, atol=tolerance)
    else:
        assert_allclose(found[..., row], expected, rtol=tolerance, atol=tolerance)
