"""The mean and standard deviation that a 95% interval implies, where tails are too heavy to estimate them by sampling.

In a conjugate posterior a variance is inverse gamma, a covariance is inverse Wishart, and a coefficient is Student's t.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from bndsl_compiler.ir.parameters import Floats, Kind, Parameter
from bndsl_compiler.ir.priors import is_full_covariance

_RELATIVE = 0.05
_WIDTHS = (1.83, 2.0)  # of half a t interval, in standard deviations, from 3 degrees of freedom up


@np.errstate(all="ignore")
def moments_from_interval(
    parameter: Parameter, lower: Floats, upper: Floats, moments: Floats, proportional: Floats
) -> tuple[Floats, Floats]:
    """Return bounds on the mean and the sd, each of shape (2, *shape), with NaN where there are none.

    The moments below the order `moments` are finite. An entry off the diagonal of a covariance has no interval, so its
    moments follow from the diagonal and from `proportional`, which is any multiple of the posterior's scale matrix.
    """
    if parameter.kind is Kind.COEFFICIENT:
        half, centre = (upper - lower) / 2, (upper + lower) / 2
        least, most = (np.where(moments >= 3, half / width, np.nan) for width in _WIDTHS[::-1])
        return np.stack([centre - 0.01 * half, least]), np.stack([centre + 0.01 * half, most])
    power = 0.5 if parameter.kind is Kind.STD else 1.0
    low, high = np.full(lower.shape, 0.01), np.full(lower.shape, 1e4)
    for _ in range(40):  # bisection for the shape, since the ratio of the ends falls as it grows
        shape = np.sqrt(low * high)
        too_wide = (special.gammaincinv(shape, 0.975) / special.gammaincinv(shape, 0.025)) ** power > upper / lower
        low, high = np.where(too_wide, shape, low), np.where(too_wide, high, shape)
    scale = lower * special.gammaincinv(shape, 0.975) ** power
    mean, square = (np.exp(special.gammaln(shape - p) - special.gammaln(shape)) for p in (power, 2 * power))
    found = scale * np.stack(
        [np.where(shape > power, mean, np.nan), np.where(shape > 2 * power, square - mean**2, np.nan) ** 0.5]
    )
    if is_full_covariance(parameter):
        implied = _inverse_wishart_moments(shape.diagonal(axis1=-2, axis2=-1)[..., None], found[0], proportional)
        found = np.where(np.eye(lower.shape[-1], dtype=bool), found, implied)
    return found - _RELATIVE * np.abs(found), found + _RELATIVE * np.abs(found)


def _inverse_wishart_moments(shape: Floats, means: Floats, proportional: Floats) -> Floats:
    """Return each entry's mean and sd, given the shape of the inverse gammas on the diagonal and their `means`."""
    mean = proportional * (means / proportional).diagonal(axis1=-2, axis2=-1)[..., None]
    diagonal = mean.diagonal(axis1=-2, axis2=-1)
    products = diagonal[..., :, None] * diagonal[..., None, :]
    variance = (shape * mean**2 + (shape - 1) * products) / ((2 * shape - 1) * (shape - 2))
    return np.stack([mean, np.where(shape > 2, variance, np.nan) ** 0.5])
