"""A mixed model as observations, each with the predictor offset + coefficients · columns + loadings · noise."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact import node_scope
from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.groups.effects import Effects
from bndsl_compiler.exact.groups.mixed.responses import Response, find_responses, is_gaussian, reads
from bndsl_compiler.exact.node_scope import NodeScope, States
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Term, expression_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameter, Parameters
from bndsl_compiler.ir.priors import in_priors, is_full_covariance
from bndsl_compiler.ir.rows import Rows

_NO_ROWS = np.zeros(0, dtype=np.intp)


class Predictors(NamedTuple):
    """Each array has a last axis of observations."""

    offset: Floats  # at the effects' means
    weights: Floats  # (d,): of the effects themselves
    departures: Floats  # (d,): of each effect's departure from its own line


class MixedModel:
    """The observations are those of each response in turn, and then the rows that are only `asked` about."""

    def __init__(
        self,
        network: Network,
        rows: Rows,
        effects: Sequence[str],
        responses: Sequence[tuple[NodeScope, Ints, int | None]],
        asked: Ints,
    ) -> None:
        self.network = network
        self.rows = rows.take(np.concatenate([*(at for _, at, _ in responses), asked]))
        self.effects = Effects(network, self.rows, effects)
        ends = list(accumulate((len(at) for _, at, _ in responses), initial=0))
        self.responses = {
            (start, stop): Response(scope, Reader(self.rows, slice(start, stop)), number)
            for (scope, _, number), (start, stop) in zip(responses, pairwise(ends), strict=True)
        }
        self.asked, self.weights = slice(ends[-1], None), np.zeros(self.rows.count)
        for span, response in self.spans:
            once = self.rows.weights is None or response.scope.variable.groups
            self.weights[span] = 1.0 if once else self.rows.weights[span]  # type: ignore[index]
        self.gaussian = all(r.number is None or is_gaussian(r.case, r.number) for _, r in self.spans)

    @classmethod
    def of(cls, network: Network, values: Parameters, rows: Rows, asked: Ints = _NO_ROWS) -> MixedModel | None:
        """Return None unless the network is a mixed model on these rows."""
        regularized = any(parameter.regularizer for parameter in network.parameters.values())
        if network.dynamic or regularized or rows.likelihoods or rows.ranges:
            return None
        responses = find_responses(network, values, rows, effects := latent_variables(network, rows))
        return cls(network, rows, effects, responses, asked) if responses else None

    @property
    def spans(self) -> Iterator[tuple[slice, Response]]:
        return ((slice(*ends), response) for ends, response in self.responses.items())

    def expansion(self, values: Parameters, predictor: Floats) -> Floats:
        """Return the responses' weighted expansions, stacked on a first axis. A predictor may have an axis of nodes."""
        found = np.zeros((3, *predictor.shape))
        for span, response in self.spans:
            for whole, part in zip(found, response.expansion(values, predictor[..., span]), strict=True):
                np.multiply(part, self.weights[span], out=whole[..., span])
        return found

    def predictors(self, values: Parameters) -> Predictors:
        effects, count = self.effects, self.rows.count
        offset, weights = np.zeros(count), np.zeros((len(effects.cliques), count))
        for span, response in self.spans:
            refs, reader = node_scope.term_columns(self.network, response.terms), response.reader
            constant, own = node_scope.linear_terms(
                self.network, response.terms, 1, refs, values, response.states, reader
            )
            offset[span] = constant[:, 0]
            for ref, weight in zip(refs, own[:, 0].T, strict=True):
                if ref.name in effects.places:
                    weights[effects.place(ref), span] = weight
                else:
                    offset[span] += weight * reader.cells(ref)
        means, transfer = effects.means(values)
        return Predictors(offset + (weights * means).sum(axis=0), weights, matvec(transfer.swapaxes(0, 1), weights))

    def loadings(self, departures: Floats, sqrts: Mapping[str, Floats]) -> Floats:
        """Turn weights on the effects' departures, (..., d, observations), into weights on their noise."""
        found = np.empty(departures.shape)
        for name, place in self.effects.places.items():
            found[..., place, :] = matvec(self.effects.by_row(name, sqrts[name].mT), departures[..., place, :])
        return found

    def whitenings(self, predictors: Predictors) -> dict[str, Floats]:
        """For each full covariance, return a basis of effects whose shares in the predictors are orthonormal."""
        found = {}
        for effect, parameter in self.variances:
            weights = predictors.departures[self.effects.places[effect]] * np.sqrt(self.weights / self.weights.sum())
            if is_full_covariance(parameter) and parameter.free.all() and not parameter.tied:
                triangle = np.asarray(np.linalg.qr(weights.T, mode="r"))
                independent = np.abs(triangle.diagonal()) > 1e-7 * np.linalg.norm(triangle, axis=0)[: len(triangle)]
                if len(triangle) == parameter.shape[-1] == len(weights) and independent.all():
                    found[parameter.name] = np.linalg.inv(triangle)
        return found

    def columns(self, values: Parameters, departures: Floats, numbers: Mapping[str, Ints], count: int) -> Floats:
        """Return the design matrix, (count, observations). `numbers` gives each coefficient's row, or -1."""
        require_memory(40.0 * count * self.rows.count, f"a design matrix of {count:,} coefficients")
        found, places = np.zeros((count + 1, self.rows.count)), np.arange(self.rows.count)

        def add(terms: Iterable[Term], reader: Reader, states: States, rates: Floats, applies: Flags | bool) -> None:
            at = places[reader.at or slice(None)]
            for term in (term for term in terms if term.coefficient in numbers):
                parents = node_scope.component_refs(self.network, term.parent) if term.parent else ()
                own = numbers[term.coefficient or ""]
                own = own.reshape(*own.shape[: len(term.indexes)], len(rates), -1)
                own = own[tuple(states[ref] for ref in term.indexes) or None]
                factor = 1.0 if term.factor is None else reader.evaluate(term.factor, term.span, applies, values)
                for i, j in np.ndindex(own.shape[1:]):
                    cells = reader.cells(parents[j]) if parents else 1.0
                    found[own[:, i, j], at] += term.scale * factor * applies * rates[i] * cells

        for _, response in self.spans:
            add(response.terms, response.reader, response.states, np.ones((1, 1)), True)
        for name, scope in self.effects.scopes.items():
            states = scope.states_in(reader := Reader(self.rows))
            cases, rates = node_scope.case_numbers(scope, states), departures[self.effects.places[name]]
            for number, case in enumerate(scope.cases):
                add(case.distribution.terms, reader, states, rates, cases == number)
        return found[:-1]

    @cached_property
    def terms(self) -> list[Term]:
        """The terms of the predictors and of the effects' means."""
        cases = (case for scope in self.effects.scopes.values() for case in scope.cases)
        return [*(t for _, r in self.spans for t in r.terms), *(t for case in cases for t in case.distribution.terms)]

    @property
    def has_exogenous_columns(self) -> bool:
        """Whether no node reads a response that depends on an effect."""
        names = {r.scope.variable.name for _, r in self.spans if reads(r.terms, self.effects.places)}
        return all(names.isdisjoint(parents) for parents in self.network.parents.values())

    @cached_property
    def noise_parameters(self) -> dict[str, set[str]]:
        """The parameters that each effect's covariance reads."""
        noises = {name: [case.distribution.noise for case in s.cases] for name, s in self.effects.scopes.items()}
        return {
            name: {read for noise in own for read in (noise.parameter, *expression_parameters(noise.factor))}
            for name, own in noises.items()
        }

    @cached_property
    def variances(self) -> list[tuple[str, Parameter]]:
        """Each effect with each learned variance that it has."""
        pairs = (
            (effect, self.network.parameters[n]) for effect, own in self.noise_parameters.items() for n in sorted(own)
        )
        return [(effect, parameter) for effect, parameter in pairs if parameter.any_free and parameter.kind.is_variance]

    @cached_property
    def fixed_effects(self) -> set[str]:
        """Those of the `linear_parameters` whose prior is flat or a given Gaussian."""
        return self.linear_parameters - in_priors(self.network.parameters)

    @cached_property
    def linear_parameters(self) -> set[str]:
        """The learned coefficients that only move the predictors' means, and do so linearly."""
        declared = self.network.parameters
        others = {name for term in self.terms for name in expression_parameters(term.factor)}
        others.update(*(r.other_parameters for _, r in self.spans), *self.noise_parameters.values())
        others |= {t.coefficient for t in self.terms if t.coefficient and reads((t,), self.effects.places)}
        plain = {term.coefficient for term in self.terms if term.coefficient}
        others = with_sources(declared, others | {name for name in plain if declared[name].formula is not None})
        return {name for name in plain - others if declared[name].any_free and not declared[name].ordered}
