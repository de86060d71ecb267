"""What sets the later starts of a Gaussian series apart: random lag weights, and random shares of the variance.

Imputation alone gives nearly the same start every time, and these likelihoods often have several maxima.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network, Variable, case_terms
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters

_SPREAD = 3.0  # the noise on the logs of the variances


class SeriesStarts:
    """Draws the scalar weights and variances that have no value. It draws none unless only Gaussians are hidden."""

    def __init__(self, network: Network, supplied: Parameters, hidden: Sequence[Variable]) -> None:
        series = {variable.name for variable in hidden if variable.dynamic}
        if any(variable.discrete for variable in hidden):
            series = set()
        scalars = (p for name, p in network.parameters.items() if series and supplied[name].size == 1)
        unset = {parameter.name: parameter for parameter in scalars if np.isnan(supplied[parameter.name]).all()}
        self._supplied, self._variances = supplied, [p for p in unset.values() if p.kind.is_variance]
        self._polynomials: dict[tuple[str, str], dict[int, str]] = {}  # a node's weights on one parent, by lag
        for node, cases in network.nodes.items():
            parents = {node, *series} if series.intersection(network.parents[node]) else set()
            general = (case for case in cases if not case.steps and case.distribution.role is LINEAR_GAUSSIAN)
            for term in (term for case in general for term in case_terms(case)):
                if term.coefficient in unset and term.parent and term.parent.lag and term.parent.name in parents:
                    self._polynomials.setdefault((node, term.parent.name), {})[term.parent.lag] = term.coefficient
        if not any(parent in series for _, parent in self._polynomials):
            self._polynomials = {}
        self.weight_count = len({name for names in self._polynomials.values() for name in names.values()})

    def with_weights(self, rng: np.random.Generator) -> Parameters:
        """Return the supplied values with a random stationary autoregression and an invertible moving average."""
        values = dict(self._supplied)
        for (node, parent), names in self._polynomials.items():
            weights = _stationary_weights(len(names), rng) * (1 if node == parent else -1)
            for lag, weight in zip(sorted(names), weights, strict=True):
                values[names[lag]] = np.full_like(values[names[lag]], weight)
        return values

    def with_other_shares(self, start: Callable[[], Parameters], rng: np.random.Generator) -> Parameters:
        """Return a start's values, with all the variances but one lowered at random."""
        values, logs = dict(start()), _SPREAD * rng.standard_normal(len(self._variances))
        for parameter, log in zip(self._variances, logs, strict=True):
            factor = np.exp((log - logs.max()) / (2 if parameter.kind is Kind.STD else 1))
            values[parameter.name] = np.asarray(factor * values[parameter.name])
        return values


def _stationary_weights(order: int, rng: np.random.Generator) -> Floats:
    """Draw partial autocorrelations, and turn them into weights by the Durbin-Levinson recursion."""
    weights = np.zeros(0)
    for correlation in rng.uniform(-1, 1, order):
        weights = np.append(weights - correlation * weights[::-1], correlation)
    return weights
