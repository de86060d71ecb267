"""The observed nodes of a mixed model, each a likelihood of one linear predictor."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bndsl_compiler.exact import node_scope
from bndsl_compiler.exact.distributions import NUMERIC, UNIVARIATE
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.links import link_expansion
from bndsl_compiler.exact.node_scope import NodeScope, States
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN, TABLE, Link
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.network import Case, Network, Ref, Term, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import Rows, lacking
from bndsl_compiler.ir.transforms.censoring import censoring_of

_UNIMODAL = UNIVARIATE.keys() - {"StudentT", "Uniform"}  # in the effects, so that Newton's method finds the mode


@dataclass(frozen=True, eq=False)
class Response:
    """One case of a node, in the rows where it applies and is observed."""

    scope: NodeScope  # of this case alone
    reader: Reader
    number: int | None  # the argument that is the predictor; None if it reads no effect and is not Gaussian

    @property
    def case(self) -> Case:
        return self.scope.cases[0]

    @property
    def terms(self) -> tuple[Term, ...]:
        return () if self.number is None else self.case.distribution.arguments[self.number].terms

    @cached_property
    def states(self) -> States:
        return self.scope.states_in(self.reader)

    @cached_property
    def other_parameters(self) -> frozenset[str]:
        """The parameters that it reads outside the predictor."""
        arguments = self.case.distribution.arguments
        others = tuple(replace(a, terms=()) if number == self.number else a for number, a in enumerate(arguments))
        return frozenset(case_parameters(Case(replace(self.case.distribution, arguments=others))))

    def expansion(self, values: Parameters, predictor: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the log likelihood up to a constant, its slope in the predictor, and minus its curvature."""
        if (number := self.number) is None:
            return np.broadcast_to(self.logliks(values, predictor), predictor.shape), 0 * predictor, 0 * predictor
        family, eta = UNIVARIATE[name := node_scope.case_family(self.case)], self._eta(values, predictor)
        found = family.expansion(eta, self._own)
        parts = found.log_prob, found.score[number], found.information[number][number]
        for below, holds in self._censored:
            found = NUMERIC[name].tail_expansion(eta, self._own, below)
            tails = found.log_prob, found.score[number], found.information[number][number]
            parts = tuple(np.where(holds, *pair) for pair in zip(tails, parts, strict=True))  # type: ignore[assignment]
        logs, slope, bend = parts
        if eta[number] is not predictor:
            multiplier = node_scope.argument_multiplier(self.case, self.reader, True, values, number)
            link = self.case.distribution.arguments[number].link
            _, first, second = link_expansion(family.scales[number], link, predictor, multiplier)
            if first is not None and second is not None:
                slope, bend = slope * first, bend * first**2 - slope * second
        return logs, slope, bend if bend.shape == logs.shape else bend + np.zeros(logs.shape)

    def logliks(self, values: Parameters, predictor: Floats) -> Floats:
        if self.number is not None and self.scope.variable.discrete:
            return self.expansion(values, predictor)[0]
        if self.number is not None:
            return node_scope.case_log_likelihood(self.case, self._eta(values, predictor), self._own, self.states)
        if not self.scope.variable.discrete:
            return node_scope.log_likelihood(self.scope, values, self.states, self.reader)
        table = node_scope.log_table(self.scope, values, self.states, self.reader)
        return np.take_along_axis(table, self._cells[:, None], axis=1)[:, 0]

    def _eta(self, values: Parameters, predictor: Floats) -> Eta:
        assert self.number is not None
        eta = node_scope.case_eta(
            self.scope, self.case, values, self.states, self.reader, True, {self.number: predictor}
        )
        if self.case.distribution.family != "Ordinal":
            return eta
        cuts = np.pad(eta[1], ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        return eta[0], *np.take_along_axis(cuts, np.add.outer(self._cells, [0, 1]), axis=1).T

    @cached_property
    def _censored(self) -> list[tuple[bool, Flags]]:
        sides = zip((False, True), node_scope.censored(self.case, self.states), strict=True)
        return [(below, holds) for below, holds in sides if holds.any()]

    @cached_property
    def _cells(self) -> Ints:
        return self.reader.cells(Ref(self.scope.variable.name))

    @cached_property
    def _own(self) -> Floats:
        return 1.0 * (self._cells == self.case.distribution.success) if self._cells.ndim == 1 else self._cells[0]


def find_responses(
    network: Network, values: Parameters, rows: Rows, effects: Collection[str]
) -> list[tuple[NodeScope, Ints, int | None]] | None:
    """Return each response's scope, rows and predictor, or None if this is no mixed model."""
    missing = {name: lacking(rows, name) for name in network.variables}
    found = []
    for name, cases in network.nodes.items():
        variable, parents = network.variables[name], [p for p in network.parents[name] if p not in effects]
        shown = ~missing[name]
        if name in effects:
            if shown.any() or any(case.distribution.role is not LINEAR_GAUSSIAN for case in cases):
                return None
            shown = ~shown
        elif variable.groups:
            shown = shown & np.isin(np.arange(rows.count), Grouping.of(rows, variable.groups).first)
        elif rows.weights is not None:
            shown = shown & (rows.weights > 0)
        if any((missing[parent] & shown).any() or censoring_of(network, parent) for parent in parents):
            return None
        if name in effects or not shown.any():
            continue
        scope, at = node_scope.node_scope_of(network, name), np.flatnonzero(shown)
        numbers = node_scope.case_numbers(scope, scope.states_in(Reader(rows, at)))
        for number, case in enumerate(cases):
            if len(own := at[np.broadcast_to(numbers == number, len(at))]):
                reading = [n for n, a in enumerate(case.distribution.arguments) if reads(a.terms, effects)]
                if not _is_supported(case, values, len(reading)) or variable.components:
                    return None
                predictor = reading[0] if reading else 0 if is_gaussian(case, 0) else None
                found.append((node_scope.node_scope_of(network, name, (replace(case, guard=()),)), own, predictor))
    return found


def is_gaussian(case: Case, number: int) -> bool:
    """Return whether the log likelihood is quadratic in this argument's sum of terms."""
    distribution = case.distribution
    plain = not (number or distribution.censoring) and distribution.link is Link.IDENTITY
    return plain and node_scope.case_family(case) in ("Normal", "LogNormal") and not distribution.arguments[0].parameter


def reads(terms: tuple[Term, ...], effects: Collection[str]) -> bool:
    return any(term.parent and term.parent.name in effects for term in terms)


def _is_supported(case: Case, values: Parameters, predictors: int) -> bool:
    distribution, family = case.distribution, node_scope.case_family(case)
    if not predictors and (distribution.role is TABLE or family == "Cat"):
        return True
    last = distribution.arguments[-1]
    noiseless = family == "Normal" and (not last.scale or (last.parameter and (values[last.parameter] == 0).any()))
    return family in _UNIMODAL and predictors < 2 and not noiseless
