"""Values near a fit at which the Fisher information has its usual rank.

A maximum often lies where the score vanishes even for an identified parameter: at a probability, a rate or a variance
of 0, or at a moving average with a zero on the unit circle.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.learning.initialise.starts import never_observed
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Problem
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.exact.learning.m_step.tables import free_states, shared_out, table_rows
from bndsl_compiler.exact.learning.m_step.variances import covariances, widened
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network, case_terms
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters, Structure
from bndsl_compiler.ir.rows import Rows

_DAMPING = 0.97  # of a weight on a hidden series, for each lag, which moves the zeros of its filter outwards


def regular_point(maximiser: Maximiser, problem: Problem, parameters: Parameters, rows: Rows) -> Parameters:
    network, values, rng = maximiser.network, dict(parameters), np.random.default_rng(0)
    nodes = {part.noise.parameter: key[0] for key, part in problem.parts.items() if isinstance(part, Regression)}
    hidden = {variable.name for variable in never_observed(network, rows) if not variable.discrete}
    visible = _visible_variances(network, parameters, rows, hidden)
    terms = (term for cases in network.nodes.values() for case in cases for term in case_terms(case))
    series = {name for name in hidden if network.variables[name].dynamic}
    lags = {term.coefficient: term.parent.lag for term in terms if term.parent and term.parent.name in series}
    for name, parameter in maximiser.learned.items():
        if parameter.kind.is_probability:
            cells, states = free_states(parameter).shape
            noise = rng.uniform(0.05, 0.4, (1 if parameter.tied else cells, states)) / states
            values[name] = shared_out(parameter, values[name], table_rows(parameter, values[name]) + noise)
        elif name in maximiser.unknowns.scaled and parameter.kind is Kind.POSITIVE:
            low, high = maximiser.unknowns.scaled[name]
            moderate = values[name].clip(0.01 if low > -np.inf else 0, 100 if high < np.inf else np.inf)
            values[name] = np.where(parameter.free, moderate, values[name])
        elif parameter.kind is Kind.POSITIVE:
            values[name] = np.where(parameter.free & (values[name] < 0.01), values[name] + 0.01, values[name])
        elif name in lags:
            values[name] = np.where(parameter.free, _DAMPING ** (1 + lags[name]) * values[name], values[name])
        elif name in nodes:
            variances = covariances(parameter, values[name]).diagonal(axis1=1, axis2=2)
            spread = visible.get(nodes[name], np.full(1, np.inf))
            spread = np.where(np.isfinite(spread), spread, problem.spread(nodes[name], parameters))
            added = 0.05 * variances + 1e-3 * spread
            if parameter.structure is Structure.SPHERICAL or not parameter.own_axes:
                added = added.mean(axis=1, keepdims=True)
            values[name] = np.where(parameter.free, widened(parameter, values[name], added), values[name])
    return values


def _visible_variances(network: Network, values: Parameters, rows: Rows, hidden: set[str]) -> dict[str, Floats]:
    """Return the least variance with which each hidden component would vary as much as an observed descendant.

    Its own spread gives no scale, since that vanishes with its variance. The result is infinite if nothing reads it.
    """
    found, reader = {name: np.full(network.variables[name].size, np.inf) for name in hidden}, Reader(rows)
    links = [
        (child, term.parent, term)
        for child, cases in network.nodes.items()
        for case in cases
        if case.distribution.role is LINEAR_GAUSSIAN
        for term in case_terms(case)
        if term.parent and term.parent.name in hidden
    ]
    spreads = dict(found)
    for child in {child for child, _, _ in links} - hidden:
        spreads[child] = np.ma.masked_invalid(rows.columns[child]).var(axis=1).filled(0)
    for _ in range(sum(map(len, found.values()))):  # each pass reaches one generation further from the data
        unreached = {name: np.isinf(own) for name, own in found.items()}
        if not any(flags.any() for flags in unreached.values()):
            break
        for child, parent, term in links:
            own, size = found[parent.name], len(spreads[child])
            read = np.arange(len(own)) if parent.component is None else np.array([parent.component])
            weights = np.eye(size) if len(read) == size else np.ones((size, len(read)))
            if term.coefficient:
                weights = np.abs(values[term.coefficient]).reshape(-1, size, len(read)).max(axis=0)
            factor = 1.0 if term.factor is None else np.nanmean(reader.evaluate(term.factor, needed=False) ** 2)
            needed = spreads[child][:, None] / ((term.scale * weights) ** 2 * factor)
            least = np.where(needed > 0, needed, np.inf).min(axis=0)
            own[read] = np.where(unreached[parent.name][read], np.minimum(own[read], least), own[read])
    return found
