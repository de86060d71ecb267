"""The log likelihood of any grouped model.

Numeric group variables are integrated out of each copy of the rows, and variable elimination then sums over the copies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.groups.general import refusals
from bndsl_compiler.exact.groups.general.conditional import Cells, Conditional
from bndsl_compiler.exact.groups.general.copies import Copies
from bndsl_compiler.exact.groups.general.elimination import TooWide
from bndsl_compiler.exact.groups.general.integration import Integral, Laplace, by_quadrature, without_noise
from bndsl_compiler.exact.groups.general.quadratic import quadratic_given
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.learning.statistics.sufficient import learned_layouts
from bndsl_compiler.exact.quadrature.methods import PLAIN_LAPLACE, Effort, cruder
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.groups import Grouping, group_variables, latent_variables
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.results import GroupedLoglik
from bndsl_compiler.ir.rows import Rows, lacking
from bndsl_grammar.diagnostics import error

# The rows that quadrature may evaluate, for an answer and in a step of EM, unless that leaves too few for each level.
_NODES, _STEP_NODES, _STEP_DRAWS = 4e6, 5e5, 2**11
# The most rows in all the copies, in a small table and for each row of a large one.
_MOST_ROWS, _MOST_EACH = 2**22, 1024
_FEW_ROWS, _FEW_EACH = 2**17, 32  # where quadrature or Laplace's method would do instead


class Solution(NamedTuple):
    total: GroupedLoglik
    by_row: Floats  # one row of each set that shares no level with the others has that set's log likelihood
    conditional: Conditional
    integral: Integral  # whose weights include the probability of each cell's copy


class GroupedModel:
    """It is planned once for a table. A group variable with no child is left to its part, unless `every` is asked.

    It prefers an exact plan, then quadrature or Laplace's method, and last quadrature around a nested model.
    """

    def __init__(
        self, network: Network, rows: Rows, every: bool = False, for_em: bool = False, fine: bool = False
    ) -> None:
        self.fine = fine
        self.network, self.rows, self._for_em, self._plans = network, rows, for_em, dict[tuple[str, ...], Laplace]()
        variables, read = network.variables, {parent for parents in network.parents.values() for parent in parents}
        latent = [name for name in latent_variables(network, rows) if every or name in read]
        refusals.require_parents(network, rows, latent)
        self._mixture = any(variables[n].discrete and not variables[n].groups and lacking(rows, n).any() for n in read)
        numeric = [name for name in latent if not variables[name].discrete]
        refusals.require_trials(network, numeric)
        states = quadratic_given(network, rows, numeric) if numeric else {}
        if states is not None:
            with suppress(NotExact) if numeric else nullcontext():
                self._plan(latent, states, few=bool(states))
                return
        inner = _inside_outermost(network, rows, numeric)
        try:
            self._plan(latent, None, few=bool(inner))
        except NotExact:
            if not inner:
                raise
            self._plan([name for name in latent if name not in inner], None, inner=inner)

    def _plan(
        self, latent: list[str], states: dict[str, Flags] | None, few: bool = False, inner: frozenset[str] = frozenset()
    ) -> None:
        """Any `states` of the rows are enumerated too, and the log likelihood is then quadratic in the noise."""
        network, rows, self._quadratic = self.network, self.rows, states is not None
        self.discrete = [name for name in latent if network.variables[name].discrete]
        self.numeric = [name for name in latent if not network.variables[name].discrete]
        enumerated = {name: lacking(rows, name) for name in self.discrete} | (states or {})
        most = max(_FEW_ROWS, _FEW_EACH * rows.count) if few else max(_MOST_ROWS, _MOST_EACH * rows.count)
        try:
            copies = Copies(network, rows, enumerated, self.numeric, most)
        except TooWide:
            raise refusals.too_wide(network, list(enumerated)) from None
        for refusal in () if copies.separate or self._quadratic else refusals.against_laplace(network, self.numeric):
            raise refusal
        repeats = self._for_em and (self._quadratic or not copies.separate)
        self.cells, self._mixture = Cells(network, copies, self.numeric, inner, repeats), self._mixture or bool(inner)

    @np.errstate(all="ignore")
    def solve(self, parameters: Parameters, penalties: Mapping[str, Floats] | None = None) -> Solution:
        conditional, copies = Conditional(self.cells, parameters, penalties or {}), self.cells.copies
        integral = self._integrated(conditional)
        impossible = self.numeric if conditional.noises and not np.isfinite(integral.logs).all() else ()
        refusals.require_densities(self.network, parameters, self.rows, self.discrete, impossible)
        logliks, probs = copies.elimination.run(integral.logs)
        if integral.method == PLAIN_LAPLACE and not np.isfinite(logliks).all():
            raise refusals.no_mode(self.network, self.numeric)
        estimate = None if conditional.noises or not conditional.error else conditional.error
        estimate = estimate if integral.errors is None else float(np.linalg.norm(probs * integral.errors))
        total = GroupedLoglik(float(logliks.sum()), cruder(integral.method, conditional.approximate), estimate)
        integral = integral._replace(weights=integral.weights * probs[copies.copies[integral.cells]])
        return Solution(total, sums(copies.block_rows, logliks, self.rows.count), conditional, integral)

    def possible(self, parameters: Parameters, penalties: Mapping[str, Floats] | None = None) -> Solution:
        """Solve, and raise an error if the table is impossible."""
        if not np.isfinite((solution := self.solve(parameters, penalties)).total.loglik):
            message = "the rows that share this row's levels are together impossible under the model"
            hint = "Look for a probability or a variance of 0 among the values given."
            raise error(message, None, hint, self.rows.place(int(np.isfinite(solution.by_row).argmin())))
        return solution

    def _integrated(self, conditional: Conditional) -> Integral:
        copies = self.cells.copies
        if not (noises := conditional.noises):
            return without_noise(conditional)
        if copies.separate and not self._quadratic:
            effort = Effort.shared(_STEP_NODES if self._for_em else _NODES, copies.counts[copies.table.codes].sum())
            effort = effort._replace(draws=_STEP_DRAWS) if self._for_em else effort
            return by_quadrature(conditional, effort, self._mixture or not self._for_em, self.fine)
        if noises not in self._plans:
            self._plans[noises] = Laplace(conditional, self._quadratic)
        if not (integral := self._plans[noises](conditional)):
            raise refusals.no_mode(self.network, self.numeric)
        if self._for_em and not self._quadratic and learned_layouts(self.network):
            return self._plans[noises].at_means(conditional, integral)
        return integral


def _inside_outermost(network: Network, rows: Rows, numeric: Sequence[str]) -> frozenset[str]:
    """Return the group variables that vary within the coarsest numeric one's levels, if they are all nested in them."""
    groupings = {groups: Grouping.of(rows, groups) for groups in group_variables(network)}
    if not (own := [groupings[network.variables[name].groups] for name in numeric]):
        return frozenset()

    def lies_in(one: Grouping, other: Grouping) -> bool:
        return np.array_equal(other.codes[one.first][one.codes], other.codes)

    outer = min(own, key=lambda grouping: grouping.size)
    inner = {groups for groups, grouping in groupings.items() if not lies_in(outer, grouping)}
    names = {name for name in network.nodes if network.variables[name].groups in inner}
    nested = all(lies_in(groupings[groups], outer) for groups in inner)
    return frozenset(names if nested else ())
