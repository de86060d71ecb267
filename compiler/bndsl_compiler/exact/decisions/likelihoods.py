"""Integrates the continuous variables of an influence diagram out of the nodes that are not linear in them.

Discrete nodes that read the same random numbers are dependent even given their discrete parents. So, by the chain rule,
each gets a table given the earlier ones, and a mean is given all of them. The discrete parents of the whole group are
set by intervention, as in the factorisation into confounded components of Tian and Pearl (2002).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.node_scope import linear_gaussian, node_scope_of
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.graph import reachable
from bndsl_compiler.ir.network import Network, Ref
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import Moments, RowMarginals
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_grammar.diagnostics import Diagnostic, error

_MOST_INTEGRALS = 4096  # for one table
_LARGEST_ERROR = 0.02


class Expected(NamedTuple):
    """A discrete node's probabilities, or a numeric node's mean."""

    given: Sequence[Ref]
    values: Floats  # (*given, 1, size); arbitrary where the given states are impossible together
    approximate: str  # the method's name, or empty for a closed form
    error: float


class Integrals:
    """The tables and means of the `needed` nodes."""

    def __init__(self, network: Network, parameters: Parameters, needed: Collection[str]) -> None:
        self._network, self._parameters = network, parameters
        self._order = [name for name in network.nodes if name in needed]
        self._numeric_parents = {
            name: [parent for parent in network.parents[name] if not network.variables[parent].discrete]
            for name in self._order
        }
        self._known: set[str] = set()  # Gaussians that have no noise, and so are functions of discrete variables
        for name in self._order:
            is_gaussian = not network.variables[name].discrete and name not in network.non_gaussian
            if is_gaussian and self._known.issuperset(self._numeric_parents[name]):
                node = node_scope_of(network, name)
                if not linear_gaussian(node, parameters, node.grid()).cov_sqrt.any():
                    self._known.add(name)
        discrete = (name for name in self._order if network.variables[name].discrete)
        self._readers = {name: sources for name in discrete if (sources := self._sources(name))}
        self.read = set[str]().union(*self._readers.values())  # the random numbers on which discrete nodes depend

    def expected(self, name: str, require_room: Callable[[Sequence[Ref]], None]) -> Expected:
        group, variables = self._group(name), self._network.variables
        members = reachable(group, self._numeric_parents)
        names = (v for member in self._order if member in members for v in (*self._network.parents[member], member))
        given = [Ref(v) for v in dict.fromkeys(names) if variables[v].discrete and v != name]
        require_room(given)
        shape = [variables[ref.name].size for ref in given]
        if (count := math.prod(shape)) > _MOST_INTEGRALS and self._sources(name) - {name}:
            raise self._too_hard(name, f"that takes {count:,} integrals")
        rows = self._rows(dict(zip(given, np.indices(shape).reshape(len(given), count), strict=True)), count, members)
        found = self._marginals(name, intervene(self._network, rows.columns.keys() - group), rows)
        marginal, possible = found.marginals[name], found.logliks > -np.inf
        values = np.where(possible, marginal.mean if isinstance(marginal, Moments) else marginal, 0.0)
        if not np.isfinite(values).all():
            hint = "A `StudentT` has a mean only where its `df` is above 1."
            span = self._network.nodes[name][0].span
            raise error(f"the expected utility is undefined, since `{name}` has no finite mean", span, hint)
        if variables[name].discrete:
            values[0, ~possible] = 1.0
        # The rows' errors were added in quadrature, which bounds that of any one row.
        if not (estimate := found.error or 0.0) < _LARGEST_ERROR * math.sqrt(count):
            raise self._too_hard(name, f"{found.approximate} is too imprecise")
        return Expected(given, values.T.reshape(*shape, 1, -1), found.approximate, estimate)

    def _sources(self, name: str) -> set[str]:
        """Return the random numbers that reach a node through numbers alone, itself included if it is one."""
        numbers = reachable([name], self._numeric_parents) - self._known
        return numbers - {name} if self._network.variables[name].discrete else numbers

    def _group(self, name: str) -> set[str]:
        """Return a node, and the discrete nodes that say something of its sources: for a table, only earlier ones."""
        last = self._order.index(name) if self._network.variables[name].discrete else len(self._order)
        others = self._readers.keys() & self._order[:last]
        group, sources = {name}, self._sources(name)
        while joining := {other for other in others - group if self._readers[other] & sources}:
            group |= joining
            sources = sources.union(*(self._readers[other] for other in joining))
        return group

    def _rows(self, states: dict[Ref, Ints], count: int, members: Collection[str]) -> Rows:
        """Return a row for each combination of the states, with the values of the known numbers there."""
        columns: dict[str, np.ndarray] = {ref.name: cells for ref, cells in states.items()}
        reader = Reader(Rows(count, columns), placed=False)
        for name in (name for name in self._order if name in members and name in self._known):
            node = node_scope_of(self._network, name)
            offset, weights, _ = linear_gaussian(node, self._parameters, states)
            terms = (weights[..., i] * reader.cells(ref)[:, None] for i, ref in enumerate(node.continuous))
            columns[name] = np.broadcast_to(sum(terms, offset), (count, node.variable.size)).T
        return reader.rows

    def _marginals(self, name: str, network: Network, rows: Rows) -> RowMarginals:
        from bndsl_compiler.exact.quadrature.api import row_marginals  # which a discrete diagram never loads

        return row_marginals(network, self._parameters, rows, [Target(name, name)])

    def _too_hard(self, name: str, reason: str) -> NotExact:
        message = f"`solve` must integrate out the continuous variables behind `{name}`, and {reason}"
        hint = "Let fewer discrete nodes depend on the same continuous variables, or shorten the `horizon`."
        return NotExact(Diagnostic(message, self._network.nodes[name][0].span, hint))
