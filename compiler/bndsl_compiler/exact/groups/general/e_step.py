"""The E step of a grouped model: each part's own, on its rows completed with weighted values of the group variables."""

from __future__ import annotations

from dataclasses import replace

from bndsl_compiler.exact.groups.general.integration import sigma_points
from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows, is_missing


class GroupedExpectation:
    """It is planned once for a table, and then called with the parameters of each EM step."""

    def __init__(self, network: Network, rows: Rows) -> None:
        self._model = GroupedModel(network, rows)
        self._parts = [part for part in self._model.cells.parts if learned_layouts(part.network)]
        self._seen = frozenset(name for name, column in rows.columns.items() if not is_missing(column).all())

    def __call__(self, parameters: Parameters) -> Statistics:
        total, conditional, integral = self._model.possible(parameters)
        statistics, (cells, weights, noise) = Statistics(), sigma_points(integral)
        values = conditional.values(cells, noise) if self._parts else {}
        for part in self._parts:
            for rows, points in self._model.cells.rows(part, cells, values):
                shares = weights[points] if rows.weights is None else weights[points] * rows.weights
                if shares.any():
                    seen = frozenset(part.network.variables.keys() & self._seen)
                    source = LocalRows(replace(rows, weights=shares), seen)
                    statistics.merge(source.complete(part.network) or source.expectation(part.network)(parameters))
        return replace(statistics, objective=total.loglik, log_factors=0.0, approximate=total.approximate)
