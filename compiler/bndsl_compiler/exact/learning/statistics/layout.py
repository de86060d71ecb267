"""The layout of one case's sufficient statistics: its discrete cells and its continuous columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from bndsl_compiler.exact.node_scope import component_refs
from bndsl_compiler.ir.distributions import GIVEN, LIKELIHOOD, LINEAR_GAUSSIAN, TABLE, UNDECIDED
from bndsl_compiler.ir.network import Case, Expression, Network, Ref, case_terms, expression_parameters
from bndsl_compiler.ir.parameters import Kind

Key = tuple[str, int]  # a node's name, and the number of one of its cases, counted from 0


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """The layout of a case. A *cell* is one combination of the states of `scope`, in C order, without the guard.

    `continuous` is what an E step supplies, stacked in that order. Statistics are kept of the *columns*: each
    distinct product of a factor and a parent's component, then a Gaussian's own components. The constant 1 has none.
    """

    case: Case
    size: int  # the node's states or components
    scope: tuple[Ref, ...]  # a table's indexes and then the node itself; the indexes of a Gaussian or a likelihood node
    shape: tuple[int, ...]
    continuous: tuple[
        Ref, ...
    ]  # single components, a scalar's numbered 0: of parents and inputs, then a Gaussian's own
    factors: tuple[Expression, ...]  # every distinct factor of a term or of the variance
    columns: tuple[tuple[int | None, int | None], ...]  # places in `continuous` and in `factors`; None stands for 1
    term_columns: tuple[tuple[int, ...] | None, ...]  # the columns that each term multiplies; None for the constant
    noise_factor: int | None  # a place in `factors`
    spans: tuple[slice, ...]  # the linear predictors of a Gaussian's mean, or of each argument of a likelihood node
    kinds: Mapping[str, Kind]  # of a likelihood node's bare parameters
    needs_parameters: bool  # a factor holds a parameter, so the rows alone give no statistics

    @property
    def height(self) -> int:
        """The number of linear predictors."""
        return int(self.spans[-1].stop)

    @property
    def cell_count(self) -> int:
        return math.prod(self.shape)


@lru_cache(maxsize=8)
def layouts(network: Network) -> Mapping[Key, Layout]:
    """Return the layout of every case that adds to the likelihood."""
    return {
        (name, number): _layout(network, name, case)
        for name, cases in network.nodes.items()
        for number, case in enumerate(cases)
        if case.distribution.role not in (UNDECIDED, GIVEN)
    }


def _layout(network: Network, name: str, case: Case) -> Layout:
    distribution, terms = case.distribution, case_terms(case)
    scope = list(distribution.indexes)
    continuous: dict[Ref, int] = {}
    factors: dict[Expression, int] = {}
    columns: dict[tuple[int | None, int | None], int] = {}

    def factor_place(factor: Expression | None) -> int | None:
        return None if factor is None else factors.setdefault(factor, len(factors))

    def columns_of(parent: Ref | None, factor: Expression | None) -> tuple[int, ...] | None:
        if parent is None and factor is None:
            return None
        found, multiplier = [], factor_place(factor)
        for ref in component_refs(network, parent) if parent else [None]:
            place = None if ref is None else continuous.setdefault(ref, len(continuous))
            found.append(columns.setdefault((place, multiplier), len(columns)))
        return tuple(found)

    term_columns = tuple([columns_of(term.parent, term.factor) for term in terms])
    noise_factor = None
    if distribution.role is LINEAR_GAUSSIAN:
        noise_factor = factor_place(distribution.noise.factor)
        columns_of(Ref(name), None)
    elif distribution.role is TABLE:
        scope.append(Ref(name))
    size, kinds = network.variables[name].size, {}
    sizes = [size]
    if distribution.role is LIKELIHOOD and distribution.family != "Cat":
        sizes = [1, size - 1] if distribution.family == "Ordinal" else [1] * len(distribution.arguments)
        kinds = {a.parameter: network.parameters[a.parameter].kind for a in distribution.arguments if a.parameter}
    distinct = tuple(dict.fromkeys(scope))
    return Layout(
        case=case,
        size=size,
        scope=distinct,
        shape=tuple(network.variables[ref.name].size for ref in distinct),
        continuous=tuple(continuous),
        factors=tuple(factors),
        columns=tuple(columns),
        term_columns=term_columns,
        noise_factor=noise_factor,
        spans=tuple(slice(stop - own, stop) for own, stop in zip(sizes, accumulate(sizes), strict=True)),
        kinds=kinds,
        needs_parameters=any(any(expression_parameters(factor)) for factor in distribution.factors),
    )
