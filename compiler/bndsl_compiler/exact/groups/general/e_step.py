"""The E step of a grouped model: each part's own, on its rows completed with weighted values of the group variables."""

from __future__ import annotations

from dataclasses import replace

from bndsl_compiler.exact.groups.general.conditional import Conditional
from bndsl_compiler.exact.groups.general.integration import sigma_points
from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts, row_penalties
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows, is_missing


class GroupedExpectation:
    """It is planned once for a table, and then called with the parameters of each EM step.

    The rows of an outer integral come with their posterior weights as `shares`, and add no log likelihood.
    """

    def __init__(self, network: Network, rows: Rows, shares: Floats | None = None) -> None:
        self._model, self._shares = GroupedModel(network, rows, for_em=True), shares
        self._parts = [part for part in self._model.cells.parts if learned_layouts(part.network)]
        self._seen = frozenset(name for name, column in rows.columns.items() if not is_missing(column).all())

    def __call__(self, parameters: Parameters) -> Statistics:
        model, copies = self._model, self._model.cells.copies
        total, _, conditional, integral = model.possible(parameters, row_penalties(model.network, parameters))
        cells, weights, noise = sigma_points(integral)
        if self._shares is not None:
            weights = weights * self._shares[copies.table.first[copies.originals[cells]]]
        statistics = Statistics(total.loglik if self._shares is None else 0.0, approximate=total.approximate)
        values = conditional.values(cells, noise) if self._parts else {}
        for part in self._parts:
            for rows, points in model.cells.rows(part, cells, values):
                if part.network.grouped:
                    statistics.merge(GroupedExpectation(part.network, rows, weights[points])(parameters))
                elif (shares := weights[points] * (1.0 if rows.weights is None else rows.weights)).any():
                    statistics.merge(self._of_part(part.network, replace(rows, weights=shares), conditional))
        return statistics

    def _of_part(self, network: Network, rows: Rows, conditional: Conditional) -> Statistics:
        """Its objective is only what `row_penalty` has left out."""
        source, parameters = LocalRows(rows, self._seen.intersection(network.variables)), conditional.parameters
        read = (name for layout in learned_layouts(network).values() for name in case_parameters(layout.case))
        if statistics := source.complete(network):
            return replace(statistics, log_factors=0.0)
        statistics = source.expectation(network)(parameters)
        if conditional.penalties.keys().isdisjoint(read):
            return replace(statistics, objective=0.0)
        return replace(statistics, objective=statistics.objective - conditional.of_rows(network, rows, ()).sum())
