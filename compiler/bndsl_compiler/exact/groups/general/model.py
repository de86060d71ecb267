"""The log likelihood and the posterior of any grouped model.

Numeric group variables are integrated out of each copy of the rows, and variable elimination then sums over the copies.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import gram
from bndsl_compiler.exact.groups.general.conditional import Cells, Conditional
from bndsl_compiler.exact.groups.general.copies import Copies
from bndsl_compiler.exact.groups.general.integration import Integral, Laplace, by_quadrature, without_noise
from bndsl_compiler.exact.groups.general.quadratic import is_quadratic
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.node_scope import noise_cov_sqrts
from bndsl_compiler.exact.quadrature.gaps import may_be_censored
from bndsl_compiler.exact.quadrature.methods import Effort, cruder
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import descendants
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.results import GroupedLoglik, LevelPosterior
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Diagnostic, Error, error, listing

_ROW_NODES = 1e7  # the rows that quadrature may evaluate, unless that leaves too few nodes for each level


class Solution(NamedTuple):
    total: GroupedLoglik
    conditional: Conditional
    integral: Integral  # whose weights include the probability of each cell's copy


class GroupedModel:
    """It is planned once for a table. A group variable with no child is left to its part, unless `every` is asked."""

    def __init__(self, network: Network, rows: Rows, every: bool = False) -> None:
        self.network, self.rows = network, rows
        read = {parent for parents in network.parents.values() for parent in parents}
        latent = [name for name in latent_variables(network, rows) if every or name in read]
        self._discrete = [name for name in latent if network.variables[name].discrete]
        self._numeric = numeric = [name for name in latent if name not in self._discrete]
        self._single = len({network.variables[name].groups for name in numeric}) == 1
        for name in (name for name in network.non_gaussian if network.variables[name].groups and name in read):
            if may_be_censored(network, name, rows).any():
                raise self._refusal(name, "is censored and has a child", "Let its children read a copy of the column.")
            if name in numeric and not self._single:
                raise self._refusal(name, "is not Gaussian, and there are other groups with numeric effects", _GAUSSIAN)
        self._quadratic = bool(numeric) and is_quadratic(network, rows, self._discrete, numeric)
        self.cells = Cells(network, Copies(network, rows, self._discrete, numeric), numeric)
        self._plans: dict[tuple[str, ...], Laplace] = {}

    @np.errstate(all="ignore")
    def solve(self, parameters: Parameters) -> Solution:
        conditional, copies = Conditional(self.cells, parameters), self.cells.copies
        if not (noises := conditional.noises):
            integral = without_noise(conditional)
        elif self._single and not self._quadratic:
            integral = by_quadrature(conditional, Effort.shared(_ROW_NODES, copies.counts[copies.table.codes].sum()))
        else:
            if noises not in self._plans:
                self._plans[noises] = Laplace(conditional, self._quadratic)
            integral = self._plans[noises](conditional)
        if noises and not np.isfinite(integral.logs).all():
            self._require_densities(parameters)
        loglik, probs = copies.elimination.run(integral.logs)
        estimate = None if integral.errors is None else float(np.linalg.norm(probs * integral.errors))
        total = GroupedLoglik(loglik, cruder(integral.method, conditional.approximate), estimate)
        weights = integral.weights * probs[copies.copies[integral.cells]]
        return Solution(total, conditional, integral._replace(weights=weights))

    def possible(self, parameters: Parameters) -> Solution:
        """Solve, and raise an error if the table is impossible."""
        if not np.isfinite((solution := self.solve(parameters)).total.loglik):
            raise self._impossible(solution)
        return solution

    @np.errstate(all="ignore")
    def posterior(self, parameters: Parameters, at: Ints) -> LevelPosterior:
        (_, method, estimate), conditional, integral = self.possible(parameters)
        copies, asked = self.cells.copies, self.cells.copies.table.codes[at]
        kept = np.flatnonzero(integral.weights > 0)
        originals = copies.originals[integral.cells[kept]]
        counts = np.bincount(originals, minlength=copies.table.size)
        size = sum(self.network.variables[name].size for name in self._numeric)
        shape = int(counts[asked].max(initial=1)), len(at)
        require_memory(32.0 * np.prod(shape) * (2 + size) ** 2, f"the posterior of {len(at):,} rows' levels")
        # A row with fewer components than the others repeats its last one, with no weight.
        places = np.minimum(numbers := np.arange(shape[0])[:, None], counts[asked] - 1)
        chosen = kept[np.argsort(originals, kind="stable")][(counts.cumsum() - counts)[asked] + places].ravel()
        weights = integral.weights[chosen].reshape(shape) * (places == numbers)
        cells, noise, index = integral.cells[chosen], integral.means[:, chosen], np.tile(at, shape[0])
        states = {name: copies.states(name, index, cells).reshape(shape) for name in self._discrete}

        def stacked(noise: Floats) -> Floats:
            values = conditional.values(cells, noise).values() if len(at) else ()
            return np.concatenate([noise[:0], *values]).reshape(size, *shape).swapaxes(0, 1)

        means, columns = stacked(noise), integral.sqrts[..., chosen].swapaxes(0, 1)
        sqrts = np.zeros((shape[0], size, len(columns), len(at)))
        for number, column in enumerate(columns):
            sqrts[:, :, number] = stacked(noise + column) - means
        ends = np.cumsum([0, *(self.network.variables[name].size for name in self._numeric)]).tolist()
        spans = dict(zip(self._numeric, map(slice, ends, ends[1:]), strict=True))
        return LevelPosterior(weights / weights.sum(axis=0), states, spans, means, gram(sqrts), method, estimate)

    def _require_densities(self, parameters: Parameters) -> None:
        """Refuse an observation without noise, which only a few values of the group variables would allow."""
        network = self.network
        for name in descendants(network, self._numeric) & self.rows.columns.keys():
            size = network.variables[name].size
            for own in (case.distribution for case in network.nodes[name] if case.distribution.role is LINEAR_GAUSSIAN):
                if not noise_cov_sqrts(network, own.noise, size, parameters).any(axis=-2).all():
                    message = f"`{name}` is observed without noise, so it has no density given {listing(self._numeric)}"
                    hint = "Give it a variance above 0, or write the model without the group."
                    raise NotExact(Diagnostic(message, network.variables[name].span, hint))

    def _impossible(self, solution: Solution) -> Error:
        copies = self.cells.copies
        allowed = sums(copies.originals, np.isfinite(solution.integral.logs[copies.copies]), copies.table.size)
        place = "" if allowed.all() else self.rows.place(int(copies.table.first[allowed.argmin()]))
        which = "the rows that share this row's levels" if place else "the rows"
        hint = "Look for a probability or a variance of 0 among the values given."
        return error(f"{which} are together impossible under the model", None, hint, place)

    def _refusal(self, name: str, cause: str, hint: str) -> NotExact:
        message = f"the group variable `{name}` cannot be integrated out: it {cause}"
        return NotExact(Diagnostic(message, self.network.variables[name].span, hint))


_GAUSSIAN = "Make it Gaussian, as with a normal effect under a log link in place of a gamma one."
