"""The log likelihood of any grouped model.

Numeric group variables are integrated out of each copy of the rows, and variable elimination then sums over the copies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.groups.general.conditional import Cells, Conditional
from bndsl_compiler.exact.groups.general.copies import Copies, lacking
from bndsl_compiler.exact.groups.general.elimination import TooWide
from bndsl_compiler.exact.groups.general.integration import Integral, Laplace, by_quadrature, without_noise
from bndsl_compiler.exact.groups.general.quadratic import quadratic_given
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.learning.statistics.sufficient import learned_layouts
from bndsl_compiler.exact.node_scope import noise_cov_sqrts
from bndsl_compiler.exact.quadrature.gaps import may_be_censored
from bndsl_compiler.exact.quadrature.methods import Effort, cruder
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import descendants
from bndsl_compiler.ir.groups import Grouping, group_variables, latent_variables
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.results import GroupedLoglik
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Diagnostic, error, listing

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
    """It is planned once for a table. A group variable with no child is left to its part, unless `every` is asked."""

    def __init__(self, network: Network, rows: Rows, every: bool = False, for_em: bool = False) -> None:
        self._for_em = for_em
        self.network, self.rows, self._plans = network, rows, dict[tuple[str, ...], Laplace]()
        variables, read = network.variables, {parent for parents in network.parents.values() for parent in parents}
        for name in read & network.non_gaussian.keys():
            if variables[name].groups and may_be_censored(network, name, rows).any():
                message = f"the group variable `{name}` is censored, so no other variable can depend on it"
                raise NotExact(Diagnostic(message, variables[name].span, "Remove the censored levels, or the arrow."))
        latent = [name for name in latent_variables(network, rows) if every or name in read]
        for child, parent in ((name, parent) for name in latent for parent in network.parents[name]):
            if parent not in network.nodes and (gaps := lacking(rows, parent)).any():
                message = f"the input `{parent}` is missing for this row's level, and `{child}` depends on it"
                raise error(message, None, "Fill it in, or give it a distribution.", rows.place(int(gaps.argmax())))
        numeric = [name for name in latent if not variables[name].discrete]
        states = quadratic_given(network, rows, numeric) if numeric else {}
        self._quadratic = states is not None
        if states is not None and self._planned(latent, states):
            return
        self._quadratic, inner = False, _inside_outermost(network, rows, numeric)
        if not (self._planned(latent, {}, few=bool(inner)) or (inner and self._planned(latent, {}, inner=inner))):
            raise self._refusal(latent)

    @cached_property
    def _is_mixture(self) -> bool:
        """Whether the rows have hidden states, even in a copy."""
        read = {parent for parents in self.network.parents.values() for parent in parents}.difference(self.discrete)
        return any(self.network.variables[name].discrete and lacking(self.rows, name).any() for name in read)

    def _planned(
        self, latent: list[str], states: dict[str, Flags], inner: frozenset[str] = frozenset(), few: bool = False
    ) -> bool:
        """Plan to enumerate these `states` of the rows too, and to solve the `inner` variables at each outer point."""
        network, rows = self.network, self.rows
        self.discrete = [name for name in latent if network.variables[name].discrete and name not in inner]
        self.numeric = [name for name in latent if not network.variables[name].discrete and name not in inner]
        most = max(_FEW_ROWS, _FEW_EACH * rows.count) if states or few else max(_MOST_ROWS, _MOST_EACH * rows.count)
        try:
            copies = Copies(network, rows, {n: lacking(rows, n) for n in self.discrete} | states, self.numeric, most)
        except TooWide:
            return False
        self.cells = Cells(
            network, copies, self.numeric, inner, self._for_em and (self._quadratic or not copies.separate)
        )
        others = network.non_gaussian.keys() & self.numeric
        return copies.separate or all(others.isdisjoint(parents) for parents in network.parents.values())

    @np.errstate(all="ignore")
    def solve(self, parameters: Parameters, penalties: Mapping[str, Floats] | None = None) -> Solution:
        conditional, copies = Conditional(self.cells, parameters, penalties or {}), self.cells.copies
        if not (noises := conditional.noises):
            integral = without_noise(conditional)
        elif copies.separate and not self._quadratic:
            effort = Effort.shared(_STEP_NODES if self._for_em else _NODES, copies.counts[copies.table.codes].sum())
            effort = effort._replace(draws=_STEP_DRAWS) if self._for_em else effort
            integral = by_quadrature(conditional, effort, scan=self._is_mixture or not self._for_em)
        else:
            if noises not in self._plans:
                self._plans[noises] = Laplace(conditional, self._quadratic)
            integral = self._plans[noises](conditional)
            if self._for_em and not self._quadratic and learned_layouts(self.network):
                integral = self._plans[noises].at_means(conditional, integral)
        self._require_densities(parameters, impossible=bool(noises) and not np.isfinite(integral.logs).all())
        logliks, probs = copies.elimination.run(integral.logs)
        estimate = None if noises or not conditional.error else conditional.error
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

    def _require_densities(self, parameters: Parameters, impossible: bool) -> None:
        """Refuse an observation without noise where the group variables decide whether it has a density."""
        network, below = self.network, descendants(self.network, self.numeric) if impossible else set()
        for name in network.nodes.keys() & self.rows.columns.keys():
            cases = [case for case in network.nodes[name] if case.distribution.role is LINEAR_GAUSSIAN]
            refs = (ref for case in cases for ref in (*case.distribution.noise.indexes, *(c.ref for c in case.guard)))
            if cases and (name in below or any(ref.name in self.discrete for ref in refs)):
                size = network.variables[name].size
                sqrts = (noise_cov_sqrts(network, case.distribution.noise, size, parameters) for case in cases)
                ranks = np.concatenate([sqrt.any(axis=-2).sum(axis=-1) for sqrt in sqrts], axis=None)
                if ranks.min() < (size if name in below else ranks.max()):
                    message = f"`{name}` is observed without noise, so the group variables cannot be integrated out"
                    raise NotExact(Diagnostic(message, network.variables[name].span, "Give it a variance above 0."))

    def _refusal(self, latent: list[str]) -> NotExact:
        variables = self.network.variables
        if names := [name for name in latent if name in self.network.non_gaussian]:
            message = f"`{names[0]}` is not Gaussian, so it cannot be integrated out beside the effects of other groups"
            hint = "Make it Gaussian, as with a normal effect under a log link in place of a gamma one."
        else:
            names = [name for name in latent if variables[name].discrete]
            message = f"summing over {listing(names)} would take too long, since the rows tie too many levels together"
            hint = "Leave out one of the groups, or make the one with the fewest levels an `input`."
        return NotExact(Diagnostic(message, variables[names[0]].span, hint))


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
