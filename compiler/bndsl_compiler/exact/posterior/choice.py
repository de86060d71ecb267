"""Chooses the quickest way to evaluate a model's likelihood for many sets of values."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective
from bndsl_compiler.exact.learning.derivatives.surface import Surface
from bndsl_compiler.exact.learning.nonlinear.structure import (
    all_cases,
    expression_sources,
    read_parameters,
    varying_derived,
    with_freedom,
)
from bndsl_compiler.exact.learning.source import LocalRows, RowSource, decisions_as_inputs, without_determined_lags
from bndsl_compiler.exact.posterior import engines
from bndsl_compiler.exact.posterior.complete import Broadcast, is_complete
from bndsl_compiler.exact.posterior.likelihoods import ROWS_IN_A_CALL, Likelihood, Looped, Stacked
from bndsl_compiler.exact.posterior.linear import Linear, linear_likelihood
from bndsl_compiler.exact.static.condensing import condensed
from bndsl_compiler.exact.static.observation_pattern import pattern_of_rows
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import GeneralPrior, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error

_MOST_OBSERVATIONS = 4_000_000  # of all the nodes together, in a regression's design
_MIXED_ROWS = 2**14  # in a stack, since each has many nodes of quadrature
_MOST_CROSSED = 256  # effects in a stack
_QUADRATURE_ERROR = 1e-4  # in the log likelihood


class Choice:
    """A model and its rows, without the priors or `regularize`. `point` holds valid values."""

    def __init__(self, network: Network, source: RowSource, point: Parameters) -> None:
        network, self.source, self.point = decisions_as_inputs(network), source, point
        declared = {
            name: replace(p.without_prior(), regularizer=None) if p.has_prior or p.regularizer else p
            for name, p in network.parameters.items()
        }
        self.network, read, derived = (
            replace(network, parameters=declared),
            read_parameters(network),
            varying_derived(declared),
        )
        self.read = {name: p for name, p in declared.items() if name in read and (p.any_free or name in derived)}

    @cached_property
    def rows(self) -> Rows | None:
        """The rows that have weight, or None if they are not in memory."""
        rows = self.source.rows if isinstance(self.source, LocalRows) else self.source.sample(self.network)
        if rows.total_weight < self.source.total_weight * (1 - 1e-12):
            return None
        if rows.weights is None or self.network.dynamic or self.network.grouped:
            return rows
        return rows.take(np.flatnonzero(rows.weights))

    @cached_property
    def mixed(self) -> MixedModel | None:
        """The mixed model or the regression, if it is one."""
        network, rows = self.network, self.rows
        if rows is None or not (network.grouped or rows.count * len(network.nodes) <= _MOST_OBSERVATIONS):
            return None
        plain = all(case.distribution.family in ("N", "Normal", "LogNormal") for case in all_cases(network))
        has_effects = network.grouped and latent_variables(network, rows)
        return engines.mixed_model(network, self.point, rows) if plain or has_effects else None

    @property
    def has_effects(self) -> bool:
        return bool(self.mixed and self.mixed.effects.size)

    @cached_property
    def may_have_ridge(self) -> bool:
        """Whether the likelihood may be level along a curve. A straight ridge is seen in its curvature."""
        if self.mixed and all(p.kind.is_variance or name in self.mixed.fixed_effects for name, p in self.read.items()):
            return False
        return bool(expression_sources(self.network)) or self.source.complete(self.network) is None

    def linear(self, priors: Mapping[str, GeneralPrior]) -> Linear | None:
        return linear_likelihood(self.mixed, self.point, self.read, priors) if self.mixed else None

    def likelihood(self, priors: Mapping[str, GeneralPrior]) -> Likelihood:
        """It may integrate out those coefficients that have one of these priors."""
        if linear := self.linear(priors):
            return linear
        if (rows := self.rows) is not None and not (self.network.dynamic or self.network.grouped):
            rows = condensed(self.network, rows, pattern_of_rows(self.network, rows))
        if rows is None or (rows.count > ROWS_IN_A_CALL / 2 and self.source.complete(self.network)):
            return Looped(self._surface)
        return self.stacked(rows)

    def stacked(self, rows: Rows) -> Stacked:
        network = self.network
        stacked = partial(Stacked, network, rows, self.point, self.read)
        if not (network.grouped or network.dynamic):
            kind = Broadcast if is_complete(network, rows, self.read) else Stacked
            return kind(network, rows, self.point, self.read, partial(engines.of_table, rows.count))
        if not network.grouped:
            return stacked(partial(engines.of_series, self.point))
        most = self.grouped_rows(_MIXED_ROWS)
        if self.has_effects:
            return stacked(partial(engines.of_mixed, self.point, self.order), most, weighed=True)
        return stacked(engines.of_groups, most, weighed=True)

    def grouped_rows(self, most: int) -> int:
        """Return how many rows a stack may have. Crossed effects leave a dense matrix, which grows with the stack."""
        assert self.rows
        if engines.outermost(self.network, self.rows):
            return most
        if not (self.mixed and self.has_effects):
            return 1
        crossed = self.mixed.effects.size - max(own.size for own in self.mixed.effects.groupings.values())
        return min(most, self.rows.count * (_MOST_CROSSED // crossed))

    @cached_property
    def order(self) -> int:
        """The order of quadrature for a mixed model: one that serves where the effects' variances are larger too."""
        assert self.mixed and self.rows
        spreads = (parameter for _, parameter in self.mixed.variances)
        wider = {**self.point, **{p.name: np.where(p.free, 2.0, 1.0) * self.point[p.name] for p in spreads}}
        model = MixedModel.of(with_freedom(self.network, (), self.network.parameters), self.point, self.rows)
        assert model
        for objective in (Objective(model, values) for values in (wider, self.point)):
            if point := objective.at(objective.space.start):
                objective.refined(point, _QUADRATURE_ERROR)
                return objective.order
        return 0

    def sloped(self) -> Surface | None:
        """Return the surface, if an E step gives all its slopes."""
        with suppress(Error):
            return None if self.has_effects or self._surface.differenced else self._surface
        return None

    @cached_property
    def _surface(self) -> Surface:
        derived = {name for name, parameter in self.read.items() if parameter.formula is not None}
        network = with_freedom(self.network, derived, self.network.parameters.keys() - self.read.keys())
        return Surface(without_determined_lags(network, self.point, self.source), self.point, self.source)
