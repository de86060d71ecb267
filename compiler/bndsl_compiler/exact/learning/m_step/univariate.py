"""The rows' share of Newton's method for every family but the softmax: links, multipliers, censoring and cuts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.exact.distributions import ORDINAL, UNIVARIATE
from bndsl_compiler.exact.distributions.base import Numeric
from bndsl_compiler.exact.distributions.links import Scale, link_expansion, to_eta, to_predictor
from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.likelihood_rows import Batch, LikelihoodData, thinned
from bndsl_compiler.exact.learning.m_step.scales import HUGE, LINKS
from bndsl_compiler.ir.distributions import FAMILIES, Link, Support
from bndsl_compiler.ir.parameters import Floats, Parameters

_SAMPLE = 4096  # about so many rows give a start
_MOST_STARTS, _LEAST_ROWS = 16, 8  # cells that get starts of their own, and the rows that each needs
_CANONICAL = {"Poisson": Link.LOG, "Bernoulli": Link.LOGIT, "Binomial": Link.LOGIT, "Ordinal": Link.IDENTITY}
_PROPORTIONS = ("Bernoulli", "Binomial")

# The log densities, and by predictor their derivatives and minus their second derivatives, where None stands for 0.
Derivatives = tuple[Floats, Sequence[Any], Sequence[Sequence[Any]]]


class _Predictor(NamedTuple):
    """A linear predictor that has something to learn."""

    number: int
    span: slice  # among the active coefficients
    columns: Any  # a slice or an array that picks them


class UnivariateRegression(GLMRegression):
    """It has one predictor for each argument. Arrays have the shape (cells, rows or 1)."""

    def __init__(self, design: Design, data: LikelihoodData) -> None:
        super().__init__(design, data)
        layout, distribution = design.layout, design.layout.case.distribution
        self._family, self._arguments = UNIVARIATE[distribution.family], distribution.arguments
        self._support = FAMILIES[distribution.family].support
        self._links = [LINKS[layout.kinds[a.parameter]] if a.parameter else a.link for a in self._arguments]
        self._factored = [number for number, argument in enumerate(self._arguments) if argument.factor is not None]
        self._varies = [any(counts[1:]) for counts in design.coverage.tolist()]
        self._predictors: list[_Predictor] = []
        start = 0
        for number, active in enumerate(design.active):
            if width := len(own := active.nonzero()[0]):
                columns = slice(width) if own[-1] == width - 1 else own
                self._predictors.append(_Predictor(number, slice(start, start := start + width), columns))
        link = self._links[distribution.family == "Binomial"]
        scaled = self._support is not Support.COUNT or distribution.family == "Binomial"
        scaled = scaled and any(a.scale != 1 or a.factor is not None for a in self._arguments)
        plain = not scaled and not distribution.censoring
        self.canonical = plain and _CANONICAL.get(distribution.family) is link
        self.concave = self.canonical or (plain and link is Link.PROBIT and distribution.family in _PROPORTIONS)
        self.exact_values = self._support is Support.STATES
        self._last: tuple[bytes, float, Floats] = (b"", 0.0, np.zeros(0))

    @cached_property
    def units(self) -> Floats:
        units = np.ones((self.design.layout.height, 1))
        if self._support is Support.REAL:
            units[[number for number, link in enumerate(self._links) if link is Link.IDENTITY]] = self._spread_of_y
        return units

    def _loglik(self, parameters: Parameters) -> float:
        return self._densities(parameters)[0]

    def sharpness(self, parameters: Parameters) -> Floats:
        """Return the largest density at a row of each cell, relative to the row's scale. A collapse makes it huge."""
        return self._densities(parameters)[1]

    def eta(self, batch: Batch, coefficients: Floats) -> list[Floats]:
        """Return the family's arguments, on their unconstrained scales."""
        return list(starmap(to_eta, self._linked(batch, coefficients)))

    def conjugate_statistics(self, parameters: Parameters) -> Floats:
        """Return each cell's total count, and its total exposure or number of trials: (2, cells)."""
        coefficients, totals = self.standardised(parameters), np.zeros((2, len(self.count)))
        for batch in self.batches():
            _, _, trials, multiplier = self._linked(batch, coefficients)[0]
            y, weights, exposure = batch.response[:, 0], batch.weights[:, 0], multiplier
            if len(self._arguments) > 1:  # only an imputed row can have more successes than trials
                weights = weights * (y <= (exposure := multiplier * trials))
            for total, values in zip(totals, (y, exposure), strict=True):
                total[batch.places] += (weights * values).sum(axis=1)
        return totals

    def drop_impossible(self, parameters: Parameters) -> None:
        """Give no weight to the rows that are impossible at these values, as imputed ones may be."""
        coefficients, harmless = self.standardised(parameters), 0.0 if self._support is Support.COUNT else 0.5
        for number, batch in enumerate(self._held):
            if (wrong := ~(self._log_probs(batch, coefficients) > -(HUGE**0.5))[:, None]).any():
                response = np.where(wrong, harmless, batch.response)
                self._held[number] = batch._replace(weights=batch.weights * ~wrong, response=response)

    @property
    def _censored(self) -> Numeric:
        """The family, which is one of numbers wherever a row is censored."""
        assert isinstance(self._family, Numeric)
        return self._family

    def _linked(self, batch: Batch, coefficients: Floats) -> list[tuple[Scale, Link, Floats, Any]]:
        """Return each argument's scale, link, linear predictor and multiplier."""
        own, scales = coefficients[batch.places], self._family.scales
        return [
            (scales[number], link, self._predictor(batch, own, number), self._multiplier(batch, number))
            for number, link in enumerate(self._links)
        ]

    def _multiplier(self, batch: Batch, number: int) -> Floats | float:
        if number not in self._factored:
            return self._arguments[number].scale
        return batch.multipliers[:, self._factored.index(number)]

    def _predictor(self, batch: Batch, own: Floats, number: int) -> Floats:
        return (own[:, number, None] @ batch.columns)[:, 0] if self._varies[number] else own[:, number, :1]

    def _derivatives(self, batch: Batch, coefficients: Floats) -> Derivatives:
        """Apply the chain rule, from the family's scales to the linear predictors."""
        eta, slopes, bends = zip(*starmap(link_expansion, self._linked(batch, coefficients)), strict=True)
        family, y = self._family, batch.response[:, 0]
        logs, score, second = (
            self._censored.tail_expansion(eta, y, batch.side < 0) if batch.side else family.expansion(eta, y)
        )
        scores, information = list(score), list(map(list, second))
        for number, _, _ in self._predictors:
            if (slope := slopes[number]) is not None:
                for other, _, _ in self._predictors:
                    information[number][other] = information[number][other] * slope
                    information[other][number] = information[other][number] * slope
                information[number][number] = information[number][number] - score[number] * bends[number]
                scores[number] = score[number] * slope
        return logs, scores, information

    def _add_batch(self, batch: Batch, coefficients: Floats, gradient: Floats, information: Floats) -> float:
        places, weights = batch.places, batch.weights[:, 0]
        logs, scores, seconds = self._derivatives(batch, coefficients)
        for count, (number, span, chosen) in enumerate(self._predictors, 1):
            columns = batch.columns[:, chosen]
            gradient[places, span] += np.vecdot(columns, (weights * scores[number])[:, None])
            for other, other_span, others in self._predictors[:count]:
                if (second := seconds[number][other]) is not None:
                    weighted = (weights * second)[:, None]
                    weighted = weighted * columns if columns.shape[1] > 1 else weighted
                    block = weighted @ batch.columns[:, others].mT
                    information[places, span, other_span] += block
                    if other != number:
                        information[places, other_span, span] += block.mT
        return _total(weights, logs)

    def _log_probs(self, batch: Batch, coefficients: Floats) -> Floats:
        family, eta, y = self._family, self.eta(batch, coefficients), batch.response[:, 0]
        return self._censored.log_tail(eta, y, batch.side < 0) if batch.side else family.log_prob(eta, y)

    def _densities(self, parameters: Parameters) -> tuple[float, Floats]:
        coefficients = self.standardised(parameters)
        if (key := coefficients.tobytes()) != self._last[0]:
            total, sharpest = 0.0, np.zeros(len(self.count))
            for batch in self.batches():
                logs = self._log_probs(batch, coefficients)
                total += _total(batch.weights[:, 0], logs)
                if self._support not in (Support.STATES, Support.COUNT) and self._predictors and not batch.side:
                    own = np.fmax.reduce(np.exp(logs) * self._scale_of(batch.response[:, 0]), axis=1)
                    sharpest[batch.places] = np.fmax(sharpest[batch.places], own)
            self._last = key, total if abs(total) < HUGE**0.5 else math.nan, sharpest
        return self._last[1:]

    def _scale_of(self, y: Floats) -> Floats | float:
        """Return the scale on which a value is resolved: its distance from the end of the support, or the spread."""
        if self._support is Support.NON_NEGATIVE:
            return np.where(y > 0, y, self._spread_of_y)
        return (
            self._spread_of_y if self._support is Support.REAL else y * (1 - y) if self._support is Support.UNIT else y
        )

    @cached_property
    def _spread_of_y(self) -> float:
        """The median distance of the values from their median, or failing that any positive scale."""
        step = -(-self._data.size // _SAMPLE)
        y = np.concatenate([batch.response[..., ::step] for batch in self.batches()], axis=None)
        distances = np.abs(y - np.partition(y, len(y) // 2)[len(y) // 2])
        return float(np.partition(distances, len(y) // 2)[len(y) // 2] or distances.max() or abs(y[0]) or 1.0)

    def _typical_predictors(self, coefficients: Floats) -> Floats:
        step = -(-self._data.size // _SAMPLE)
        sample = self._held if step == 1 and not self._data.stored else thinned(self.batches(), step)
        if len(sample) == 1 == len(self.count):
            return self._typical(*(own[0] for own in self._outcomes(sample[0], coefficients)))[None]
        parts = []
        for batch in sample:
            cells = np.arange(len(self.count))[batch.places, None]
            arrays = np.broadcast_arrays(cells, *self._outcomes(batch, coefficients))
            parts.append(np.reshape(arrays, (len(arrays), -1)))
        rows = np.concatenate(parts, axis=1)
        found = np.tile(self._typical(*rows[1:]), (len(self.count), 1))
        for cell in range(len(found)) if 1 < len(found) <= _MOST_STARTS else ():
            if (own := rows.compress((rows[0] == cell) & (rows[2] > 0), axis=1)).shape[1] >= _LEAST_ROWS:
                found[cell] = self._typical(*own[1:])
        return found

    def _outcomes(self, batch: Batch, coefficients: Floats) -> list[Floats]:
        """Return the values or the shares of successes, their weights, and the multipliers."""
        y, weights = batch.response[:, 0], batch.weights[:, 0]
        if self.design.layout.case.distribution.family == "Binomial":
            trials = self.eta(batch, coefficients)[0]
            y, weights = y / np.maximum(trials, 1), weights * trials
        return [y, weights, *batch.multipliers.swapaxes(0, 1)]

    def _typical(self, y: Floats, weights: Floats, *multipliers: Floats) -> Floats:
        if self._support not in (Support.STATES, Support.COUNT) and y.min() == y.max():
            y = y * (1 - 0.1 * (np.arange(len(y)) % 2))  # or rounding would pass for their spread
        found = np.array(self._family.start(y, weights), dtype=float)
        for number, _, _ in self._predictors:
            argument, scale, eta = self._arguments[number], self._family.scales[number], found[number]
            typical = argument.scale
            if argument.factor is not None:
                own = multipliers[self._factored.index(number)]
                typical = own.max() if scale is Scale.LOGIT else own @ weights / weights.sum()
            eta = eta if typical == 1 else scale.eta(scale.natural(eta) / typical)
            found[number] = to_predictor(scale, self._links[number], eta)
        return np.where(np.isfinite(found), found, 0.0)


class OrdinalRegression(UnivariateRegression):
    """Proportional odds (McCullagh, 1980). It has a predictor for each cut, and the response is the state's number."""

    def _log_probs(self, batch: Batch, coefficients: Floats) -> Floats:
        return ORDINAL.log_prob(self.eta(batch, coefficients), batch.response[:, 0])

    def eta(self, batch: Batch, coefficients: Floats) -> list[Floats]:
        own, states = coefficients[batch.places], batch.response[:, 0].astype(int)
        cuts = np.full((len(own), own.shape[1] + 1), np.inf)
        cuts[:, 0], cuts[:, 1:-1] = -np.inf, own[:, 1:, 0]
        cuts[~(np.diff(cuts) > 0).all(axis=1)] = np.nan  # even around a state that no row shows
        states += np.arange(len(own))[:, None] * cuts.shape[1]
        return [self._predictor(batch, own, 0) * self._multiplier(batch, 0), cuts.take(states), cuts.take(states + 1)]

    def _derivatives(self, batch: Batch, coefficients: Floats) -> Derivatives:
        y, multiplier, size = batch.response[:, 0], self._multiplier(batch, 0), self.design.layout.height
        logs, score, second = ORDINAL.expansion(self.eta(batch, coefficients), y)
        scores = [multiplier * score[0]]
        information: list[list[Any]] = [[multiplier**2 * second[0][0]]]
        for cut in range(1, size):
            lower, upper = y == cut, y == cut - 1  # the rows whose state has this as its lower cut, and as its upper
            scores.append(score[1] * lower + score[2] * upper)
            row = [multiplier * (second[0][1] * lower + second[0][2] * upper), *[None] * (cut - 2)]
            row += [second[1][2] * upper] if cut > 1 else []
            information.append([*row, second[1][1] * lower + second[2][2] * upper])
        return logs, scores, information

    def _typical(self, y: Floats, weights: Floats, *multipliers: Floats) -> Floats:
        counts = np.bincount(y.astype(int), weights, self.design.layout.size)
        return np.append(0.0, ORDINAL.start_cuts(counts.astype(float)))


def _total(weights: Floats, logs: Floats) -> float:
    return float(np.vdot(weights, logs) if logs.shape == weights.shape else (weights * logs).sum())
