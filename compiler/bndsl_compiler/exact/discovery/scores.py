"""Each family's share of the BIC, as log likelihood less penalty: higher is better."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from bndsl_compiler.exact.discovery.counts import Counts
from bndsl_compiler.exact.discovery.graphs import Graph, Parents
from bndsl_compiler.exact.discovery.regressions import NO_SCATTER, Moments, moments_of, regression_logliks
from bndsl_compiler.ir.limits import memory_limit
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.rows import Rows


class Scores:
    """For rows with no empty cell. A family that cannot be learned scores -inf.

    `observed`, of shape (variables, rows), says which cells were not filled in.
    """

    def __init__(self, variables: Sequence[Variable], rows: Rows, observed: Flags | None = None) -> None:
        self._weights, self._observed = rows.weights, observed
        self._price = math.log(rows.total_weight) / 2
        self._sizes = {number: variable.size for number, variable in enumerate(variables) if variable.discrete}
        codes = {number: np.asarray(rows.columns[variables[number].name], np.intp) for number in self._sizes}
        self._counts = Counts(codes, self._sizes, rows.weights, rows.count)
        self._continuous = [number for number, variable in enumerate(variables) if not variable.discrete]
        self._places = {number: place for place, number in enumerate(self._continuous)}
        self._values = np.empty((rows.count, len(self._continuous)))
        self._unit_logliks = np.zeros(len(variables))  # what the change to standard units took away
        for number, place in self._places.items():
            self._values[:, place], unit = _standardised(rows.columns[variables[number].name][0])
            self._unit_logliks[number] = -rows.total_weight * math.log(unit)
        self._size_of_each = np.array([variable.size for variable in variables], float)
        self._moments: dict[Parents, Moments] = {}
        self._kept_bytes = 0
        self.family, self.neighbours, self.shown = cache(self._family), cache(self._neighbours), cache(self._shown)

    def bic(self, graph: Graph) -> float:
        """As `score` gives it: lower is better."""
        return -2 * float(sum(map(self.family, range(len(graph)), graph)) + self._unit_logliks.sum())

    def penalty(self, child: int, parents: Parents) -> float:
        cells = math.prod(float(self._sizes.get(parent, 1)) for parent in parents)
        each = self._sizes[child] - 1 if child in self._sizes else len(parents & self._places.keys()) + 2
        return self._price * cells * each

    def _family(self, child: int, parents: Parents) -> float:
        """In standard units, so that no choice depends on the user's."""
        loglik = self._counts.loglik(child, parents) if child in self._sizes else self._regression(child, parents)[0]
        return loglik - self.penalty(child, parents)

    def _neighbours(self, child: int, parents: Parents) -> Floats:
        """For each variable, the family's score once it has joined the parents, or left them."""
        scores = np.full(len(self._size_of_each), -np.inf)
        if child in self._sizes:
            self._counts.logliks_with_each(child, parents, scores)
            scores -= self.penalty(child, parents) * self._size_of_each
        else:
            scores[self._continuous] = self._regression(child, parents)[1] - self.penalty(child, parents | {child})
            for other in self._sizes.keys() - parents:
                scores[other] = self.family(child, parents | {other})
        for parent in parents:
            scores[parent] = self.family(child, parents - {parent})
        scores[child] = -np.inf
        return scores

    def _regression(self, child: int, parents: Parents) -> tuple[float, Floats]:
        indexes, slopes = self._split(parents)
        if (moments := self._moments.get(indexes)) is None:
            cells = self._counts.cells(indexes)[0]
            weights = np.bincount(cells, self._weights)
            if weights[weights > 0].min() <= 1:  # which spares the moments of very many cells
                return -math.inf, np.full(len(self._places), -np.inf)
            moments = moments_of(self._values, cells, self._weights)
            if self._kept_bytes > min(memory_limit() / 4, 2**28):
                self._moments, self._kept_bytes = {}, 0
            self._moments[indexes] = moments
            self._kept_bytes += moments.grams.nbytes
        return regression_logliks(moments, self._places[child], slopes)

    def _shown(self, child: int, parents: Parents) -> bool:
        """Whether the observed cells alone settle each regression. If not, EM could shrink its variance to nothing."""
        if self._observed is None or child in self._sizes:
            return True
        (indexes, slopes), whole = self._split(parents), self._observed[[child, *parents]].all(axis=0)
        if not whole.any():
            return False
        cells = self._counts.cells(indexes)[0]
        values = self._values[:, [*slopes, self._places[child]]][whole]
        moments = moments_of(values, cells[whole], None if self._weights is None else self._weights[whole])
        every_cell = len(moments.weights) == np.count_nonzero(np.bincount(cells[self._observed[child]]))
        return every_cell and regression_logliks(moments, len(slopes), range(len(slopes)))[0] > -math.inf

    def _split(self, parents: Parents) -> tuple[Parents, list[int]]:
        """The discrete ones, and the places of the others among the values."""
        indexes = parents.intersection(self._sizes)
        return indexes, [self._places[parent] for parent in sorted(parents - indexes)]


def collinear(variables: Sequence[Variable], rows: Rows) -> list[str]:
    """The continuous variables that are exact linear functions of each other, in the rows that show them all."""
    names = [variable.name for variable in variables if not variable.discrete]
    values = np.array([rows.columns[name][0] for name in names]).reshape(len(names), rows.count)
    values = values[:, ~np.isnan(values).any(axis=0)]
    if not 1 < len(names) < values.shape[1]:
        return []
    values = np.array([_standardised(column)[0] for column in values])
    variances, directions = np.linalg.eigh(values @ values.T / values.shape[1])
    involved = np.linalg.norm(directions[:, variances < NO_SCATTER], axis=1) > 1e-4
    return [name for name, flag in zip(names, involved & values.any(axis=1), strict=True) if flag]


def _standardised(values: Floats) -> tuple[Floats, float]:
    """The values about their mean, in units of their deviation; and that unit."""
    largest = float(np.abs(values).max()) or 1.0  # squares of the values themselves could overflow
    centred = (values - values[0]) / largest
    centred -= centred.mean()
    deviation = float(centred.std())
    deviation = deviation if deviation > 1e-14 else 1.0  # what differs only by rounding stays a constant
    return centred / deviation, deviation * largest
