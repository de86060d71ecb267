"""Unconstrained coordinates that cover a parameter's whole posterior, with exact Jacobians.

Unlike those of a fit, they respect the bounds of a prior, and keep an `ordered` parameter in order.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import expit, log_expit

from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Kind, Parameter, Structure
from bndsl_compiler.ir.priors import bounds, is_covariance, is_full_covariance
from bndsl_compiler.sampling.posterior.transforms import Transform, transform_of

_TINY = 1e-300


class Chart:
    """The coordinates of one parameter. Tied and spherical entries share theirs. Arrays have a leading axis."""

    def __init__(self, parameter: Parameter, prior: GeneralPrior, origin: Floats) -> None:
        self._shape, self._repeats = parameter.shape, tuple(range(1, 1 + len(parameter.indexes) * parameter.tied))
        if parameter.structure is Structure.SPHERICAL and len(parameter.own_axes) == 1:
            self._repeats += (len(self._shape),)
        self._first = tuple(slice(1 if axis in self._repeats else None) for axis in range(1, 1 + len(self._shape)))
        origin, low, high = (np.asarray(one[self._first]) for one in (origin, *bounds(parameter, prior)))
        free = np.asarray(parameter.unanchored[self._first])
        self.free, self._constant = free, 0.0
        self._transform: Transform
        if parameter.kind is Kind.PROBABILITIES:
            mass = (origin * free).sum(axis=-1, keepdims=True)
            self.free = free & (mass > 0) & (free.sum(axis=-1, keepdims=True) > 1)
            origin = np.where(self.free, mass / np.maximum(free.sum(axis=-1, keepdims=True), 1), origin)
            self._constant = (np.log(mass[..., 0].clip(_TINY)) * (self.free.sum(axis=-1) - 1).clip(0)).sum()
            self._transform = transform_of(replace(parameter, ordered=False), origin, free)
        elif is_covariance(parameter):
            self._transform = transform_of(replace(parameter, ordered=False), origin, free)
            moving = free.diagonal(axis1=-2, axis2=-1)
            if is_full_covariance(parameter):
                self._constant = (origin.shape[-1] + 1) / 2 * np.linalg.slogdet(origin)[1][moving.any(axis=-1)].sum()
            else:
                once = slice(1 if parameter.structure is Structure.SPHERICAL else None)
                self._constant = np.log(origin.diagonal(axis1=-2, axis2=-1)[..., once][moving[..., once]]).sum()
        else:
            self._transform = _Bounded(origin, free, low, high, parameter.ordered and origin.ndim > 0)
        self.size = self._transform.size

    def value(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the parameter, and the log determinant of the Jacobian."""
        values, log_jacobian = self._transform.value(points)
        return np.broadcast_to(values, (len(points), *self._shape)), log_jacobian + self._constant

    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool = True) -> Floats:
        by_value = by_value.sum(axis=self._repeats, keepdims=True)
        return self._transform.gradient(points, values[:, *self._first], by_value, jacobian)

    def point(self, values: Floats) -> Floats:
        return self._transform.point(values[:, *self._first])


class _Bounded(Transform):
    """The identity, a logarithm or a logit, by the ends of each entry. An ordered one starts at the entry before."""

    def __init__(self, origin: Floats, free: Flags, low: Floats, high: Floats, ordered: bool) -> None:
        self._shape = origin.shape
        columns = origin.shape[-1] if ordered else 1
        self._origin, self._free = origin.reshape(-1, columns), free.reshape(-1, columns)
        low, high = (np.where(free, end, origin).reshape(-1, columns) for end in (low, high))
        self._low, self._high = low, np.minimum.accumulate(high[:, ::-1], axis=1)[:, ::-1]
        self._has_low = np.isfinite(low) | (np.arange(columns) > 0)
        self._has_high = np.isfinite(self._high)
        self._both, self._one = self._has_low & self._has_high, self._has_low ^ self._has_high
        self._is_plain = not (self._has_low | self._has_high)[self._free].any()
        super().__init__(int(free.sum()), False)

    def value(self, points: Floats) -> tuple[Floats, Floats]:
        steps = self._placed(points)
        if self._is_plain:
            return np.where(self._free, steps, self._origin).reshape(-1, *self._shape), np.zeros(len(points))
        values, grown, shares = np.empty_like(steps), np.exp(steps), expit(steps)
        for k, high in enumerate(self._high.T):
            low = np.maximum(self._low[:, k], values[..., k - 1]) if k else self._low[:, 0]
            rest = np.where(self._has_low[:, k], low + grown[..., k], high - grown[..., k])
            rest = np.where(self._one[:, k], rest, steps[..., k])
            inside = np.where(self._both[:, k], low + (high - low) * shares[..., k], rest)
            values[..., k] = np.where(self._free[:, k], inside, self._origin[:, k])
        logits = np.log(self._high - self._lows(values)) + 2 * log_expit(steps) - steps
        logs = np.where(self._both, logits, steps * self._one)
        return values.reshape(-1, *self._shape), logs[:, self._free].sum(axis=1)

    def gradient(self, points: Floats, values: Floats, by_value: Floats, jacobian: bool) -> Floats:
        steps = self._placed(points)
        pulls = by_value.reshape(steps.shape).copy()
        if self._is_plain:
            return pulls[:, self._free]
        lows, shares = self._lows(values.reshape(steps.shape)), expit(steps)
        widths, follows = self._high - lows, self._free & (lows > self._low)
        for k in range(steps.shape[-1] - 1, 0, -1):
            squeezed = pulls[..., k] * (1 - shares[..., k]) - jacobian / widths[..., k]
            pulls[..., k - 1] += np.where(follows[..., k], np.where(self._both[:, k], squeezed, pulls[..., k]), 0)
        by_log = pulls * np.where(self._has_low, 1, -1) * np.exp(steps) + jacobian
        by_logit = pulls * widths * shares * (1 - shares) + jacobian * (1 - 2 * shares)
        return np.where(self._both, by_logit, np.where(self._one, by_log, pulls))[:, self._free]

    def point(self, values: Floats) -> Floats:
        values = values.reshape(-1, *self._origin.shape)
        above, below = (np.log(np.maximum(gap, _TINY)) for gap in (values - self._lows(values), self._high - values))
        steps = np.where(self._has_low, above, 0) - np.where(self._has_high, below, 0)
        return np.where(self._has_low | self._has_high, steps, values)[:, self._free]

    def _placed(self, points: Floats) -> Floats:
        steps = np.zeros((len(points), *self._origin.shape))
        steps[:, self._free] = points
        return steps

    def _lows(self, values: Floats) -> Floats:
        before = np.concatenate([np.full((*values.shape[:2], 1), -np.inf), values[..., :-1]], axis=-1)
        return np.maximum(self._low, before)
