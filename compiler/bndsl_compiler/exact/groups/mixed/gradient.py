"""The gradient of a mixed model's objective, and an estimate of its curvature.

The derivatives in the offsets and loadings are exact. What is left of the chain rule needs no factorisation, so central
differences carry them on to any parameter, however the model's expressions use it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.groups.mixed.objective import Objective, Point
from bndsl_compiler.exact.groups.mixed.responses import Response
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.learning.posterior.priors import log_prior
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.priors import in_priors

_DIFFERENCE, _RELATIVE = 1e-3, 1e-4  # a step in rough standard errors, and one that must not cross 0
_MOST_ROUNDS = 8  # of the search for those steps
_WELL_LEARNED = 0.3  # the share of an effect's variance that the data explains, in its worst direction


class Slopes(NamedTuple):
    gradient: Floats
    information: Floats  # a positive semidefinite estimate of minus the Hessian


class _Differences(NamedTuple):
    """Differences in some of the coordinates other than the fixed effects."""

    places: Ints
    steps: Floats
    values: Parameters
    moved: Callable[[int, int], Parameters]  # takes a place and a sign

    def of(self, numbers: Callable[[Parameters], Floats], second: bool = True) -> tuple[Floats, Floats]:
        """Return the first derivatives in each coordinate, on a first axis, and the `second` ones or else 0."""
        below, above = (np.array([numbers(self.moved(place, sign)) for place in self.places]) for sign in (-1, 1))
        steps = self.steps.reshape(-1, *[1] * (below.ndim - 1))
        return (above - below) / (2 * steps), (
            above + below - 2 * numbers(self.values)
        ) / steps**2 if second else 0 * steps


class Gradient:
    """Calling it gives the `Slopes` at a point. It remembers the steps that suited the last one."""

    def __init__(self, objective: Objective) -> None:
        self._model, self._space = model, space = objective.model, objective.space
        self.poorly_learned = False  # whether some covariance was nearly singular at the last point
        priors = [name for name, parameter in model.network.parameters.items() if parameter.prior]
        priors += in_priors(model.network.parameters)
        self._parts: list[tuple[Ints, Callable[[Point, _Differences], Slopes]]] = [
            (self._reading(space.in_predictors), self._of_predictors),
            (self._reading(priors), self._of_priors),
            *((self._reading(r.other_parameters), partial(self._of_response, span, r)) for span, r in model.spans),
        ]
        # An effect's covariance is smooth where its root crosses 0, and nothing else need be.
        elsewhere = np.isin(np.arange(len(space.others)), np.concatenate([own for own, _ in self._parts]))
        self._bounded = space.coordinates.bounded[space.others] & elsewhere
        self._parts += [
            (self._reading(read), partial(self._of_effect, n)) for n, read in model.noise_parameters.items()
        ]
        start = np.abs(space.start[space.rank :])
        self._steps = _RELATIVE * np.where(start, start, 1.0)

    def __call__(self, point: Point) -> Slopes:
        mode, rank, size = point.integral.mode, self._space.rank, len(point.position)
        self.poorly_learned = False
        for _ in range(_MOST_ROUNDS):
            gradient, information = np.zeros(size), np.zeros((size, size))
            steps = np.where(self._bounded, _RELATIVE * np.abs(point.position[rank:]), self._steps)
            moved = cache(partial(self._moved, point, steps))
            for places, slopes in self._parts:
                if len(places := places[steps[places] > 0]):
                    own = slopes(point, _Differences(places, steps[places], mode.design.values, moved))
                    gradient[rank + places] += own.gradient
                    information[rank + places[:, None], rank + places] += own.information
            wanted = _DIFFERENCE / np.sqrt(np.fmin(information.diagonal()[rank:], np.inf))
            wanted = np.where(self._bounded | np.isinf(wanted), steps, wanted.clip(steps / 1e3, steps * 1e3))
            self._steps = np.where(self._bounded, self._steps, wanted)
            if ((steps <= 30 * wanted) & (wanted <= 30 * steps)).all():
                break
        gradient[:rank], information[:rank, :rank] = mode.fixed_gradient(point.integral.adjoints[0]), mode.absorbed[2]
        return Slopes(*(np.where(np.isfinite(own), own, 0.0) for own in (gradient, information)))

    def _reading(self, parameters: Collection[str]) -> Ints:
        """Return those of the other coordinates on which these parameters depend."""
        sources = with_sources(self._model.network.parameters, parameters)
        return np.flatnonzero([self._space.names[place] in sources for place in self._space.others])

    def _moved(self, point: Point, steps: Floats, place: int, sign: int) -> Parameters:
        space, coordinates = self._space, self._space.coordinates
        name, moved = space.names[space.others[place]], coordinates.origin.copy()
        moved[space.others] = point.position[space.rank :]
        moved[space.others[place]] += sign * steps[place]
        value = coordinates.charts[name].value(moved[coordinates.spans[name]])
        return with_derived(coordinates.declared, {**point.integral.mode.design.values, name: value})

    def _of_response(self, span: slice, response: Response, point: Point, differences: _Differences) -> Slopes:
        weights = self._model.weights[span]
        has_fisher = self._model.gaussian and response.number is not None
        rates, bends = differences.of(partial(point.integral.terms, span, response), not has_fisher)
        found = Slopes(rates[:, 0] @ weights, (rates[:, -1] * weights) @ rates[:, -1].T)
        return found if has_fisher else _at_least(*found, -bends[:, 0] @ weights)

    def _of_priors(self, point: Point, differences: _Differences) -> Slopes:
        rates, bends = differences.of(lambda values: np.array(log_prior(self._model.network, values)))
        return Slopes(rates, np.diag(np.abs(bends)))

    def _of_predictors(self, point: Point, differences: _Differences) -> Slopes:
        def stacked(values: Parameters) -> Floats:
            predictors, columns = self._space.predictors(values)
            return np.vstack([predictors.offset, columns, predictors.departures])

        mode, effects = point.integral.mode, self._model.effects
        by_offset, by_loading, by_column = point.integral.adjoints
        offsets, columns, departures = np.split(
            differences.of(stacked, second=False)[0], [1, 1 + len(mode.fixed)], axis=1
        )
        offsets, loadings = offsets[:, 0] + mode.fixed @ columns, self._model.loadings(departures, point.sqrts)
        gradient = offsets @ by_offset + (loadings * by_loading).sum(axis=(1, 2))
        gradient += 0.0 if by_column is None else (columns * by_column).sum(axis=(1, 2))
        moved, bend = offsets + (loadings * mode.noise[effects.cliques]).sum(axis=1), np.abs(mode.bend)
        spread = np.einsum("jin,ian,kan->jk", loadings * bend, point.integral.covariances, loadings)
        return Slopes(gradient, (moved * bend) @ moved.T + spread)

    def _of_effect(self, name: str, point: Point, differences: _Differences) -> Slopes:
        """Go through the covariance, which is smooth where its square root is not.

        The information is Fisher's, as if the levels' posteriors were independent. It vanishes at a singular
        covariance, where the curvature of the coordinates themselves takes over.
        """
        effects, sqrt = self._model.effects, point.sqrts[name]
        place, grouping, inverse = effects.places[name], effects.groupings[name], _generalised_inverse(sqrt)
        left, right = point.predictors.departures[place], point.integral.adjoints[1][place]
        by_sqrt = (left @ right.T)[None]
        if len(sqrt) > 1:
            by_sqrt = np.array([[sums(grouping.codes, a * b, grouping.size) for a in left] for b in right]).T
        twice = by_sqrt @ inverse
        by_covariance = (twice + twice.mT - (sqrt @ inverse).mT @ twice) / 2
        covariance = partial(effects.covariance, name)
        rates, bends = differences.of(covariance)
        learned = np.eye(sqrt.shape[-1]) - point.integral.covariances[place, place][..., grouping.first].T
        scaled = learned @ (inverse @ rates @ inverse.mT)
        found = Slopes((rates * by_covariance).sum(axis=(1, 2, 3)), np.einsum("jlab,klba->jk", scaled, scaled) / 2)
        self.poorly_learned |= sqrt.shape[-1] > 1 and np.linalg.eigvalsh(learned.mean(axis=0))[0] < _WELL_LEARNED
        return _at_least(*found, -(bends * by_covariance).sum(axis=(1, 2, 3)))


def _at_least(gradient: Floats, information: Floats, curvatures: Floats) -> Slopes:
    return Slopes(gradient, information + np.diag(np.maximum(curvatures - information.diagonal(), 0.0)))


def _generalised_inverse(sqrt: Floats) -> Floats:
    """Its rank does not depend on the units."""
    sds = np.sqrt((sqrt * sqrt).sum(axis=2, keepdims=True))
    scales = np.divide(1.0, sds, out=np.zeros(sds.shape), where=sds > 0)
    if sqrt.shape[1] == 1:
        return sqrt * scales**2
    return (np.linalg.inv if np.linalg.det(sqrt * scales).all() else np.linalg.pinv)(sqrt * scales) * scales.mT
