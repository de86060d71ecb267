"""A numeric variable as a function of standard normal noise, of shape (components, rows), given its parents.

A Gaussian is linear in its noise, so that a variance may be 0. Another family is its quantile at the noise's level.
"""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC
from bndsl_compiler.exact.node_scope import (
    NodeScope,
    case_eta,
    case_family,
    case_numbers,
    linear_gaussian,
    sample_numeric,
)
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.parameters import Floats, Parameters

_FAR = 7.0  # a larger noise has a level too near 1 for a float
_HALVINGS = 48


def gaussian_at(scope: NodeScope, parameters: Parameters, reader: Reader, noise: Floats, shown: Floats) -> Floats:
    """Where some components are `shown`, the noise is first conditioned on them."""
    mean, weights, sqrt = linear_gaussian(scope, parameters, scope.states_in(reader), reader)
    for place, ref in enumerate(scope.continuous):
        mean = mean + weights[..., place] * reader.cells(ref)[:, None]
    found = (mean + (noise.T @ sqrt[0].T if len(sqrt) == 1 else np.einsum("nij,jn->ni", sqrt, noise))).T
    seen = ~np.isnan(shown)
    if len(partly := np.flatnonzero(seen.any(axis=0) & ~seen.all(axis=0))):
        sqrt, gaps = sqrt[partly % len(sqrt)], np.nan_to_num(shown - found)[:, partly].T[..., None]
        stds = np.linalg.norm(sqrt, axis=2, keepdims=True)
        scales = seen[:, partly].T[..., None] / np.where(stds > 0, stds, 1.0)
        found[:, partly] += (sqrt @ np.linalg.pinv(scales * sqrt, 1e-12) @ (scales * gaps))[..., 0].T
    return found


def quantile_at(scope: NodeScope, parameters: Parameters, reader: Reader, noise: Floats) -> Floats:
    """Far in the upper tail, the survival function is inverted by bisection."""
    from scipy.special import log_ndtr, ndtr

    levels = ndtr(noise[0].clip(-30, _FAR))
    states = scope.states_in(reader)
    found, numbers = np.array(sample_numeric(scope, parameters, states, reader, levels)), case_numbers(scope, states)
    for number, case in enumerate(scope.cases):
        if len(at := np.flatnonzero((noise[0] > _FAR) & (numbers == number))):
            far, family = Reader(reader.rows, at), NUMERIC[case_family(case)]
            eta, wanted = case_eta(scope, case, parameters, scope.states_in(far), far, True), log_ndtr(-noise[0, at])
            low, width = np.arcsinh(found[at]), 256.0
            for _ in range(_HALVINGS):
                width /= 2
                low = low + width * (family.log_sf(eta, np.sinh(low + width)) > wanted)
            found[at] = np.round(np.sinh(low)) if family.whole else np.sinh(low)
    return found[None]
