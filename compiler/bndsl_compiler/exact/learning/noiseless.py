"""Coefficients of a node that has no noise, as in `y[t] ~ N(e[t] + w·e[t-1], 0)`.

An M step cannot move them, since the E step made their equation hold exactly. So they climb the objective itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bndsl_compiler.exact.learning.design import Design, Unknowns
from bndsl_compiler.exact.learning.statistics import learned_layouts
from bndsl_compiler.exact.learning.variances import covariances
from bndsl_compiler.exact.roots import covariance_root
from bndsl_compiler.ir.network import Gaussian, Network
from bndsl_compiler.ir.parameters import Flags, Parameters


def noiseless_unknowns(network: Network, parameters: Parameters, unknowns: Unknowns) -> Flags:
    found = np.zeros(unknowns.count + 1, dtype=bool)
    for layout in learned_layouts(network).values():
        if isinstance(distribution := layout.case.distribution, Gaussian):
            noise = distribution.noise
            variance = network.parameters[noise.parameter]
            fixed = noise.scale * covariances(variance, np.where(variance.free, np.nan, parameters[noise.parameter]))
            silent = (fixed.diagonal(axis1=1, axis2=2) == 0) | (noise.scale == 0)
            if not variance.free.any():
                rank = covariance_root(fixed).any(axis=1).sum(axis=1)
                silent |= (rank < (~silent).sum(axis=1))[:, None]
            if silent.any():
                design = Design(layout, np.arange(layout.cell_count), unknowns.ids)
                found[design.slots[np.broadcast_to(silent[design.places(noise.indexes)], design.slots.shape[:2])]] = (
                    True
                )
    return found[:-1]


def parabola(gain: Callable[[float], float], width: float) -> tuple[float, float, float]:
    """The slope at 0, the shift to the top, and the width at which to probe: a small share of a standard error.

    All are 0 where no shift is possible, or none matters.
    """
    for _ in range(40 if width else 0):
        below, above = gain(-width), gain(width)
        drop = abs(below + above)
        if 1e-5 < drop < 1e-3:
            return (above - below) / (2 * width), width * (above - below) / (2 * drop), width
        width *= min(max(math.sqrt(1e-4 / drop), 0.05), 20) if drop else 20
    return 0.0, 0.0, 0.0
