"""A *site* is a likelihood of unobserved Gaussians: a likelihood node below them, or a range that one lies in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact import node_scope
from bndsl_compiler.exact.distributions import NUMERIC, UNIVARIATE
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.links import Scale, to_predictor
from bndsl_compiler.exact.distributions.validity import require_trials, valid_eta
from bndsl_compiler.exact.node_scope import NodeScope, States
from bndsl_compiler.exact.quadrature.integrand import Factor
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.blocks import column_of
from bndsl_compiler.exact.static.factors import filled_parents
from bndsl_compiler.exact.static.observation_pattern import Column
from bndsl_compiler.ir.distributions import LIKELIHOOD, Link
from bndsl_compiler.ir.network import Case, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.ranges import Range
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.binning import Binned

_EVERYWHERE = (-np.inf, np.inf)
_LIKELY = 4.75  # standard deviations, beyond which lies a probability of 1e-6


class Configurations(NamedTuple):
    """Rows in which a group's discrete variables have states, and its Gaussians their means. Each is one integral."""

    rows: Rows
    columns: Mapping[Column, int]  # the place of each of those Gaussians
    parameters: Parameters
    cov_sqrt: Floats  # of those Gaussians, (integrals, columns, any width)


@dataclass(frozen=True)
class RangeSite:
    column: Column
    discrete = ()
    jumps = True

    @property
    def name(self) -> str:
        return self.column[0]

    @property
    def columns(self) -> tuple[Column, ...]:
        return (self.column,)

    def factors(self, given: Configurations, matters: Flags) -> Iterator[Factor]:
        """Yield the likelihood, with loadings on the group's columns."""
        rows, (name, component) = given.rows, self.column
        within, loadings = rows.ranges[self.column], np.zeros((rows.count, 1, len(given.columns)))
        loadings[..., given.columns[self.column]] = 1.0
        ends = np.broadcast_to([within.low, within.high], (rows.count, 1, 2))
        yield Factor(partial(_log_indicator, within), rows.columns[name][component, :, None], loadings, ends, ends)


@dataclass(frozen=True, eq=False)
class NodeSite:
    node: NodeScope
    columns: tuple[Column, ...]  # its Gaussian parents that some row lacks
    enumerated: bool  # whether each of its own states is a configuration, as when other nodes depend on it

    @property
    def name(self) -> str:
        return self.node.variable.name

    @property
    def discrete(self) -> tuple[str, ...]:
        return (*(ref.name for ref in self.node.discrete), *[self.name] * self.enumerated)

    @property
    def jumps(self) -> bool:
        return any(case.distribution.family in ("Within", "Uniform") for case in self.node.cases)

    def factors(self, given: Configurations, matters: Flags) -> Iterator[Factor]:
        """Yield the likelihood of each case, with loadings on the group's columns, which are 0 unless it `matters`."""
        for case in self.cases(given):
            yield case.factor(case.log_likelihood, matters)

    def densities(self, given: Configurations) -> Floats | None:
        """Return 0 where its value lies on a point mass, and 1 elsewhere; or None if there is no point mass."""
        states = {ref: given.rows.columns[ref.name] for ref in self.node.discrete}
        reader = filled_parents(self.node, Reader(given.rows, placed=given.rows.lines is not None))
        return node_scope.density_counts(self.node, given.parameters, states, reader)

    def cases(self, given: Configurations) -> Iterator[SiteCase]:
        """Yield the cases that apply in some configuration."""
        rows = given.rows
        numbers = node_scope.case_numbers(self.node, {ref: rows.columns[ref.name] for ref in self.node.discrete})
        for number, case in enumerate(self.node.cases):
            if (applies := np.broadcast_to(numbers == number, rows.count)).any():
                yield SiteCase(self.node, case, given, applies)


@dataclass(frozen=True, eq=False)
class SiteCase:
    """One case of a site, as a function of the linear predictors that read the group's Gaussians."""

    node: NodeScope
    case: Case
    given: Configurations
    applies: Flags

    def factor(self, log: Callable[[Ints, Floats], Floats], matters: Flags) -> Factor:
        rows, columns, parameters, _ = self.given
        node, count, (reader, states) = self.node, rows.count, self._reading(None)
        size = max((place.stop for place in self._places.values()), default=0)
        offset, loadings = np.zeros((count, size)), np.zeros((count, size, len(columns)))
        for number, place in self._places.items():
            argument = self.case.distribution.arguments[number]
            refs, needed = node_scope.term_columns(node.network, argument.terms), self.applies & self._known
            total, weights = node_scope.linear_terms(
                node.network, argument.terms, place.stop - place.start, refs, parameters, states, reader, needed
            )
            if argument.link is Link.SOFTMAX:  # only the differences between logits count
                total, weights = total - total[:, :1], weights - weights[:, :1]
            offset[:, place] = total
            for i, ref in enumerate(refs):
                offset[:, place] += weights[..., i] * np.nan_to_num(reader.cells(ref))[:, None]
                if column_of(ref) in columns:
                    loadings[:, place, columns[column_of(ref)]] = weights[..., i]
        loadings[~(self.applies & matters)] = 0.0
        self._require_valid(offset, loadings, self.applies & matters)
        return Factor(log, offset, loadings, *(self._marks(size) if size else ()))

    def log_likelihood(self, sources: Ints, predictors: Floats) -> Floats:
        """The signature is that of `Factor.log`. A row that lacks the node's value has 0."""
        case, (reader, states), own = self.case, self._reading(sources), self._own[sources]
        needed = (self.applies & self._known)[sources]
        if self.node.variable.discrete:
            logs = self._log_probability(predictors, reader, states, needed, own)
        else:
            eta, family = self._eta(predictors, reader, states, needed), NUMERIC[self._family]
            if self._family == "Binomial":
                require_trials(self.node.variable.name, own, eta[0], reader, needed, case.span)
            within = self._range
            logs = family.log_within(eta, within) if within else node_scope.case_log_likelihood(case, eta, own, states)
        logs = np.broadcast_to(logs, predictors.shape[::-2]).T
        return logs if needed.all() else np.where(needed[:, None], logs, 0.0)

    def log_square(self, sources: Ints, predictors: Floats) -> Floats:
        """Return the log of a numeric node's second moment, or -inf where it has none or the case does not apply."""
        eta = self._eta(predictors, *self._reading(sources), self.applies[sources])
        mean, variance = NUMERIC[self._family].moments(eta)
        logs = np.broadcast_to(np.log(mean**2 + variance), predictors.shape[::-2]).T
        return np.where(self.applies[sources, None] & (logs < np.inf), logs, -np.inf)

    def _require_valid(self, offset: Floats, loadings: Floats, needed: Flags) -> None:
        """Refuse arguments that define no distribution at the mean or, in a question, at any likely value.

        Elsewhere their likelihood is 0, so that learning can pass a probability such as exp(η) on its way.
        """
        if self.case.distribution.family not in UNIVARIATE.keys() - {"Ordinal"}:
            return
        probes, (reader, states) = offset[..., None], self._reading(None)
        if not reader.placed:
            spread = loadings @ self.given.cov_sqrt
            sds = np.linalg.norm(spread, axis=2)[:, None]
            steps = _LIKELY * spread @ spread.mT / np.where(sds > 0, sds, 1.0)
            probes = np.concatenate([probes, probes + steps, probes - steps], axis=2)
        eta = self._eta(probes, reader, states, needed)
        valid_eta(self.node.variable.name, self._family, eta, reader, needed, self.case.span)

    def _log_probability(self, predictors: Floats, reader: Reader, states: States, needed: Flags, own: Ints) -> Floats:
        distribution = self.case.distribution
        if distribution.role is not LIKELIHOOD:
            alone = NodeScope(self.node.network, self.node.variable, (self.case,), self.node.discrete, ())
            table = node_scope.log_table(alone, self.given.parameters, states)
        elif distribution.family == "Bernoulli":  # which spares the other state's probability
            eta = self._eta(predictors, reader, states, needed)
            return UNIVARIATE["Bernoulli"].log_prob(eta, 1.0 * (own == distribution.success))
        else:
            table = node_scope.case_log_table(self.case, self._eta(predictors, reader, states, needed))
        return np.take_along_axis(table[(None,) * (3 - table.ndim)], own[None, :, None], axis=2)[..., 0]

    def _eta(self, predictors: Floats, reader: Reader, states: States, needed: Flags) -> Eta:
        """Return the arguments, with the axes (nodes, rows)."""
        by_argument = {
            number: predictors[:, place.start].T
            if place.stop == place.start + 1
            else predictors[:, place].transpose(2, 0, 1)
            for number, place in self._places.items()
        }
        return node_scope.case_eta(self.node, self.case, self.given.parameters, states, reader, needed, by_argument)

    def _marks(self, size: int) -> tuple[Floats, ...]:
        """Return the `marks` and the `bounds` of the factor, for the few families that have any."""
        distribution, own = self.case.distribution, self._own
        if isinstance(distribution, Binned) or not (
            distribution.range or distribution.family in ("StudentT", "Uniform")
        ):
            return ()
        marks, bounds = np.full((len(own), size, 2), np.nan), np.tile(_EVERYWHERE, (len(own), size, 1))
        if within := distribution.range:
            marks[:] = within.low, within.high
            bounds[own == distribution.success] = within.low, within.high
            bounds[own == 1 - distribution.success] = _complement(within)
        for number, place in self._places.items() if not within else ():
            if NUMERIC[self._family].scales[number] is Scale.REAL:
                ends = [[self._range.low], [self._range.high]] if self._range else own[None]
                reader = self._reading(None)[0]
                scale = node_scope.argument_multiplier(self.case, reader, False, self.given.parameters, number)
                marks[:, place.start] = to_predictor(Scale.REAL, distribution.arguments[number].link, ends / scale).T
                if distribution.family == "Uniform" and not self._range and not distribution.censoring:
                    bounds[:, place.start, 1 - number] = np.where(
                        scale > 0, marks[:, place.start, 0], _EVERYWHERE[1 - number]
                    )
        return (marks,) if distribution.family == "StudentT" else (marks, bounds)

    def _reading(self, sources: Ints | None) -> tuple[Reader, States]:
        reader = Reader(self.given.rows, sources, placed=self.given.rows.lines is not None)
        return reader, self.node.states_in(reader)

    @cached_property
    def _places(self) -> dict[int, slice]:
        """The predictors of each argument that has any."""
        places, stop = {}, 0
        for number, argument in enumerate(self.case.distribution.arguments):
            if _reads(node_scope.term_columns(self.node.network, argument.terms), self.given.columns):
                size = self.node.variable.size if argument.link is Link.SOFTMAX else 1
                places[number] = slice(stop, stop := stop + size)
        return places

    @cached_property
    def _own(self) -> np.ndarray:
        rows, variable = self.given.rows, self.node.variable
        if not variable.discrete:
            return node_scope.recorded(self.node, Reader(rows))
        return rows.columns.get(variable.name, np.full(rows.count, MISSING_STATE))

    @cached_property
    def _known(self) -> Flags:
        return self._own != MISSING_STATE if self.node.variable.discrete else ~np.isnan(self._own) | bool(self._range)

    @property
    def _range(self) -> Range | None:
        return self.given.rows.ranges.get((self.node.variable.name, 0))

    @property
    def _family(self) -> str:
        return node_scope.case_family(self.case)


Site = RangeSite | NodeSite


def _reads(refs: Collection[Ref], columns: Collection[Column]) -> bool:
    return any(column_of(ref) in columns for ref in refs)


def _log_indicator(within: Range, sources: Ints, predictors: Floats) -> Floats:
    return np.where(within.contains(predictors[:, 0]), 0.0, -np.inf)


def _complement(within: Range) -> tuple[float, float]:
    """Return the least interval that holds every number outside the range."""
    return within.high if within.low == -np.inf else -np.inf, within.low if within.high == np.inf else np.inf
