"""Compile a network's decision problem to a LIMID over discrete variables alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.decisions.likelihoods import Integrals
from bndsl_compiler.exact.decisions.potentials import Potential, Scope, cells, sorted_potential, union
from bndsl_compiler.exact.node_scope import NodeScope, linear_gaussian, linear_terms, node_scope_of, table, term_columns
from bndsl_compiler.exact.quadrature.methods import cruder
from bndsl_compiler.ir.distributions import UNDECIDED
from bndsl_compiler.ir.graph import ancestors, reachable
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Ref, Role, Term, term_refs
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.transforms.binning import binnable, with_bins
from bndsl_compiler.ir.transforms.censoring import uncensored
from bndsl_grammar.diagnostics import error, listing


@dataclass(frozen=True, eq=False)
class Limid:
    """A limited-memory influence diagram. Variables are numbered topologically, so a node is last in its own scope."""

    names: Sequence[str]
    sizes: Sequence[int]
    cpts: Mapping[int, Potential]
    decisions: Mapping[int, Scope]  # the variables that each decision observes
    utilities: Sequence[Potential]
    approximate: str = ""  # the method that integrated its tables, if any did
    error: float | None = None  # the largest of that method's estimates

    @cached_property
    def parents(self) -> dict[int, Scope]:
        return {v: factor.scope[:-1] for v, factor in self.cpts.items()} | dict(self.decisions)

    def ancestors(self, variables: Iterable[int]) -> set[int]:
        return reachable(variables, self.parents)

    def pruned(self, utilities: Sequence[Potential], decisions: Iterable[int] = ()) -> Limid:
        """Remove the barren nodes: keep only the ancestors of these utilities and decisions."""
        kept = self.ancestors([*union(utility.scope for utility in utilities), *decisions])
        cpts = {v: factor for v, factor in self.cpts.items() if v in kept}
        sees = {v: scope for v, scope in self.decisions.items() if v in kept}
        return replace(self, cpts=cpts, decisions=sees, utilities=utilities)

    def following(self, policies: Mapping[int, Floats]) -> Limid:
        """Turn these decisions into chance nodes that follow their policies."""
        settled = {v: Potential((*self.decisions[v], v), policy) for v, policy in policies.items()}
        undecided = {v: scope for v, scope in self.decisions.items() if v not in policies}
        return replace(self, cpts={**self.cpts, **settled}, decisions=undecided)

    def policy_shape(self, decision: int) -> tuple[int, ...]:
        return tuple(self.sizes[v] for v in (*self.decisions[decision], decision))

    def require_room(self, scope: Sequence[int], copies: int) -> None:
        what = f"`solve` needs a table over {listing(self.names[v] for v in scope)}, which"
        require_memory(8 * copies * cells(scope, self.sizes), what, hint="Let the decisions see less.")


def limid_of(network: Network, parameters: Parameters, also: Iterable[str] = ()) -> Limid:
    """Build the LIMID of the decisions, the utilities, the variables `also`, and their ancestors."""
    network = uncensored(network)
    sees = {name: c[0].distribution.sees for name, c in network.nodes.items() if c[0].distribution.role is UNDECIDED}
    terms = [term for utility in network.utilities for term in utility.terms]
    wanted = [*sees, *also, *(ref.name for term in terms for ref in term_refs(term))]
    for name in binnable(network, ancestors(network, wanted)):
        # Quadrature knows nothing of a truncated node, so that must read no numbers.
        if name not in wanted or not node_scope_of(network, name).continuous:
            network, _ = with_bins(network, name, name in wanted, Range())
    needed = ancestors(network, wanted)
    if inputs := sorted(name for name in needed if network.variables[name].role is Role.INPUT):
        hint = "Give each a distribution, such as `N(3, 0)` for a known value."
        raise error(f"`solve` depends on the input {listing(inputs)}, which nothing gives", hint=hint)
    names = [name for name in network.nodes if name in needed and network.variables[name].discrete]
    numbers = {name: number for number, name in enumerate(names)}
    decisions = {numbers[name]: union([[numbers[ref.name] for ref in refs]]) for name, refs in sees.items()}
    diagram = Limid(names, [network.variables[name].size for name in names], {}, decisions, ())
    builder = _Builder(network, parameters, diagram, numbers, Integrals(network, parameters, needed))
    # Later nodes need more integrals, so starting from the last refuses a hopeless diagram at once.
    tables = [(numbers[name], builder.cpt(name)) for name in reversed(names) if name not in sees]
    cpts = dict(reversed(tables))
    utilities, method = builder.utilities(terms), builder.approximate
    return replace(diagram, cpts=cpts, utilities=utilities, approximate=method, error=builder.error if method else None)


@dataclass
class _Builder:
    network: Network
    parameters: Parameters
    diagram: Limid
    numbers: Mapping[str, int]
    integrals: Integrals
    approximate: str = ""
    error: float = 0.0

    def cpt(self, name: str) -> Potential:
        family = self._node_scope(name)
        if family.is_likelihood:
            parents = self._expected(family)
        else:
            parents = self._potential(family.discrete, table(family, self.parameters, family.grid()), 1)
        return Potential((*parents.scope, self.numbers[name]), parents.values)

    def utilities(self, terms: Sequence[Term]) -> list[Potential]:
        """Eliminate the continuous variables, children first. Utilities are linear, so each is replaced by its mean."""
        tables = _PotentialSum()
        gradients: dict[str, _PotentialSum] = defaultdict(_PotentialSum)  # the utility of one unit of each component

        def add(offset: Potential, weights: Potential, columns: Sequence[Ref]) -> None:
            tables.add(offset)
            for name in dict.fromkeys(ref.name for ref in columns):
                values = np.zeros((*weights.values.shape[:-1], self.network.variables[name].size))
                for place, ref in enumerate(columns):
                    if ref.name == name:
                        values[..., ref.component] = weights.values[..., place]
                gradients[name].add(Potential(weights.scope, values))

        for term in terms:
            columns, indexes = term_columns(self.network, [term]), tuple(dict.fromkeys(term.indexes))
            grid = np.indices((*(self.network.variables[ref.name].size for ref in indexes), 1), sparse=True)
            states = dict(zip(indexes, grid, strict=False))
            offset, weights = linear_terms(self.network, [term], 1, columns, self.parameters, states)
            add(self._potential(indexes, offset[..., 0], 0), self._potential(indexes, weights[..., 0, :], 1), columns)
        for name in reversed(list(self.network.nodes)):
            if name in gradients:
                family = self._node_scope(name)
                if name in self.network.non_gaussian or name in self.integrals.read:
                    means = self._expected(family)
                    for unit in gradients.pop(name).potentials():
                        tables.add(self._dot(unit, means, "...i,...i"))
                    continue
                node = linear_gaussian(family, self.parameters, family.grid())
                intercepts = self._potential(family.discrete, node.offset, 1)
                coefficients = self._potential(family.discrete, node.weights, 2)
                for unit in gradients.pop(name).potentials():
                    add(
                        self._dot(unit, intercepts, "...i,...i"),
                        self._dot(unit, coefficients, "...i,...ij"),
                        family.continuous,
                    )
        return tables.potentials()

    def _expected(self, family: NodeScope) -> Potential:
        def require_room(refs: Sequence[Ref]) -> None:
            self.diagram.require_room([self.numbers[ref.name] for ref in refs], len(refs) + 16 * family.variable.size)

        found = self.integrals.expected(family.variable.name, require_room)
        self.approximate, self.error = cruder(self.approximate, found.approximate), max(self.error, found.error)
        return self._potential(found.given, found.values, 1)

    def _node_scope(self, name: str) -> NodeScope:
        family = node_scope_of(self.network, name)
        self.diagram.require_room([self.numbers[ref.name] for ref in family.discrete], 4 * family.variable.size)
        return family

    def _potential(self, refs: Sequence[Ref], values: Floats, own_axes: int) -> Potential:
        """Build a potential from an array over a node's grid, which ends in one row and may lack leading axes."""
        shape = tuple(self.network.variables[ref.name].size for ref in refs)
        own = values.shape[values.ndim - own_axes :]
        full = np.broadcast_to(values, (*shape, 1, *own)).reshape(shape + own)
        return sorted_potential([self.numbers[ref.name] for ref in refs], full).narrowed()

    def _dot(self, one: Potential, other: Potential, subscripts: str) -> Potential:
        scope = union([one.scope, other.scope])
        self.diagram.require_room(scope, 4 * one.values.shape[-1])
        return Potential(scope, np.einsum(subscripts, one.spread(scope), other.spread(scope)))


class _PotentialSum:
    """A sum of potentials, in which those with the same scope are added together."""

    def __init__(self) -> None:
        self._by_scope: dict[Scope, Floats] = {}

    def add(self, factor: Potential) -> None:
        if factor.values.any():
            scope, values = factor.narrowed()
            self._by_scope[scope] = self._by_scope.get(scope, 0) + values

    def potentials(self) -> list[Potential]:
        return [Potential(scope, np.asarray(values)) for scope, values in self._by_scope.items()]
