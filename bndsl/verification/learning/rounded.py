"""Compares rounded values with the maximum that NumPyro climbs to from them, one entry at a time.

The gain in the objective cannot judge them, since the coarse rounding of one entry would hide an error in another.
"""

from __future__ import annotations

import numpy as np

from bndsl.verification.agreement import difference
from bndsl.verification.answer import rounding
from bndsl.verification.learning.delta_method import standard_errors
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl_compiler.ir.parameters import Parameters, entry_label
from bndsl_compiler.sampling.posterior.ascent import line_search, newton_step

_MOST_STEPS = 60
_LEAST_GAIN = 1e-10


def at_nearby_maximum(analysis: FitAnalysis) -> FitAnalysis:
    """Return the analysis at the nearby maximum, or at the fit if the Hessian costs too much."""
    for _ in range(_MOST_STEPS):
        density, curvature = analysis.density, analysis.curvature
        newton = newton_step(curvature.identified, curvature.gradient)
        doubtful = np.vstack([subspace.embedded(density.size)[:2] for subspace in curvature.doubtful])
        wanted = max(float(newton @ curvature.gradient) / 4, _LEAST_GAIN)
        ascent = line_search(density, curvature, np.vstack([newton, doubtful, -doubtful]), wanted)
        if ascent.gain <= _LEAST_GAIN or curvature.unexamined.any():
            break
        analysis = analysis.moved(ascent.point)
    return analysis


def beyond_rounding(written: Parameters, maximum: FitAnalysis, tolerance: float) -> str:
    """Describe an identified entry that is off by more than its own rounding and `tolerance` standard errors."""
    errors = standard_errors(maximum, maximum.curvature.identified)
    for name in maximum.density.transforms:
        given, found = written[name], maximum.fit.parameters[name]
        allowed = rounding(given) + tolerance * errors[name] + 1e-9 * np.abs(found)
        excess = np.where(maximum.unidentified.get(name, False), 0, np.abs(given - found) - allowed)
        if (excess > 0).any():
            index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            return (
                f"`{entry_label(maximum.network.parameters[name], index)}` is {difference(found[index], given[index])}"
            )
    return ""
