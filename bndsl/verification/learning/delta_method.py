"""Standard errors of the free and the derived parameters, from the Hessian that NumPyro has measured at a fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.sampling.posterior.curvature import Subspace, hessian_products

_DIFFERENCE = 1e-3  # in standard errors
_FAINT = 5e-4  # the least information, in rows, of a probability, rate or variance that is not on its boundary
_NEGLIGIBLE = 1e-3  # a relative change in the information


def standard_errors(analysis: FitAnalysis, whitened: Sequence[Subspace]) -> dict[str, Floats]:
    """Apply the delta method to each block's directions, which are uncorrelated and one standard error long."""
    density, declared = analysis.density, analysis.network.parameters
    steps = np.zeros((max(subspace.directions.shape[1] for subspace in whitened), density.size))
    for subspace in whitened:  # a free parameter is in one block, so all the blocks can move at once
        steps[: subspace.directions.shape[1], subspace.indices] = _DIFFERENCE * subspace.directions.T
    ahead, behind = density.values(steps), density.values(-steps)
    squares = {name: ((ahead[name] - behind[name]) ** 2).sum(axis=0) for name in ahead}
    derived = [name for name, parameter in declared.items() if parameter.formula is not None and not parameter.literal]
    squares |= {name: np.zeros(declared[name].shape) for name in derived}
    sources = with_sources(declared, derived) & ahead.keys()
    for block in {density.block_of[name] for name in sources}:
        own = [name for name in sources if density.block_of[name] == block]
        for k in range(whitened[block].directions.shape[1]):
            there, back = (
                analysis.derived({**analysis.fit.parameters, **{name: side[name][k, ...] for name in own}})
                for side in (ahead, behind)
            )
            squares |= {name: squares[name] + (there[name] - back[name]) ** 2 for name in derived}
    return {name: np.sqrt(square) / (2 * _DIFFERENCE) for name, square in squares.items()}


def error_ranges(analysis: FitAnalysis) -> dict[str, tuple[Floats, Floats]]:
    """Return the least and the greatest that each standard error can be.

    Unless the gradient is exactly 0, the Hessian depends on whether a positive number or its logarithm is the
    coordinate. The two ends come from those two choices.
    """
    density, curvature = analysis.density, analysis.curvature
    slopes = curvature.gradient * density.is_log_scale
    # The search for a maximum leaves out coordinates with little information, but they have standard errors.
    faint = curvature.uninformed & density.is_log_scale & (curvature.information > np.maximum(_FAINT, 3 * abs(slopes)))
    whitened = _extended(analysis, faint) if faint.any() else curvature.identified
    changes = [own.directions.T @ (slopes[own.indices, None] * own.directions) for own in whitened]
    first = second = standard_errors(analysis, whitened)
    if any(np.abs(change).sum(axis=0).max(initial=0) > _NEGLIGIBLE for change in changes):
        plain = [_whitened(own, np.eye(len(change)) + change) for own, change in zip(whitened, changes, strict=True)]
        second = standard_errors(analysis, plain)
    return {name: (np.minimum(own, second[name]), np.maximum(own, second[name])) for name, own in first.items()}


def _extended(analysis: FitAnalysis, added: np.ndarray) -> list[Subspace]:
    """Return the identified directions together with these coordinates, whitened again."""
    density, curvature = analysis.density, analysis.curvature
    lengths = np.where(added, curvature.information, 1) ** -0.5
    axes = [Subspace(block, np.eye(len(block))[:, added[block]]) for block in density.blocks]
    products = hessian_products(density, np.zeros(density.size), axes, posterior=False)
    found = []
    for known, new, product in zip(curvature.identified, axes, products, strict=True):
        scales, count = lengths[new.indices][added[new.indices]], known.directions.shape[1]
        directions = np.hstack([known.directions, new.directions * scales])
        information = np.eye(directions.shape[1])
        information[:, count:] = directions.T @ product * scales
        information[count:] = information[:, count:].T
        found.append(_whitened(Subspace(known.indices, directions), information))
    return found


def _whitened(subspace: Subspace, information: Floats) -> Subspace:
    eigenvalues, vectors = np.linalg.eigh(information)
    return Subspace(subspace.indices, subspace.directions @ vectors / np.sqrt(np.maximum(eigenvalues, 1e-4)))
