"""Turn point masses above 0, or between 0 and 1, into a mixture of Gamma or Beta distributions.

The mixture has their mean and variance, and their expectations of bumps on the log or logit scale, which a
quadrature rule integrates well. A conjugate posterior needs one component, and is then exact.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from bndsl_compiler.exact.quadrature.smoothing import by_states, nonnegative_fit
from bndsl_compiler.ir.distributions import Support
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.results import LevelPosterior
from bndsl_compiler.ir.transforms.levels import matched_shapes

_WIDTHS = (0.9, 0.7, 0.5, 0.35, 0.22)  # of a component, in standard deviations on the log or logit scale
_STEP, _REACH = 0.1, 15.0  # of the grid, likewise
_LARGEST_SD = 1.5  # that counts as one, since a long tail on one side may hide an edge on the other
_MOMENT_WEIGHT = 100.0
_UNSEEN = 2e-4  # the error of a mixture's probabilities that is too fine for the bumps
_MARGIN = 3.0  # about how much more a tail probability is off than the bumps


class Precision(NamedTuple):
    bump: float  # its width, which must be well over the spacing of the nodes
    tolerance: float  # of the misfit
    least_error: float = 0.0


FINE, ROUGH = Precision(0.4, 1e-5), Precision(0.4, 5e-4)
COARSE = Precision(1.0, 3e-3, 0.01)  # for a product rule, which has about ten nodes along each axis


class Kernels(NamedTuple):
    """The components are known by their means and variances."""

    weights: Floats
    means: Floats
    variances: Floats
    error: float  # of a probability


def within_support(posterior: LevelPosterior, support: Support, precision: Precision) -> LevelPosterior:
    """Smooth one row's posterior of one number. `given_levels` gives the components their family."""
    errors = [precision.least_error]

    def fit(weights: Floats, nodes: Floats) -> tuple[Floats, Floats, Floats]:
        found = _fitted(weights, nodes[:, 0], support, precision)
        errors.append(found.error)
        return found.weights, found.means[:, None], found.variances[:, None, None]

    return replace(by_states(posterior, fit), error=(posterior.error or 0.0) + float(max(errors)))


def quantiles(weights: Floats, nodes: Floats, support: Support, levels: Floats) -> Floats:
    """Return those of the distribution that the nodes stand for. They lie within its support."""
    nodes, weights = nodes[weights > 0], weights[weights > 0] / weights.sum()
    if support in (Support.COUNT, Support.REAL) or np.ptp(nodes) == 0:
        nodes, same = np.unique(nodes, return_inverse=True)
        totals = (masses := np.bincount(same, weights)).cumsum()
        whole = support is Support.COUNT
        return nodes[totals.searchsorted(levels)] if whole else np.interp(levels, totals - masses / 2, nodes)
    weights, means, variances, _ = _fitted(weights, nodes, support, ROUGH)
    (a, b), unit = matched_shapes(support, means[:, None], variances[:, None]), support is Support.UNIT
    each = special.betaincinv(a, b, levels) if unit else special.gammaincinv(a, levels) / b
    low, high = np.maximum(each.min(axis=0), 1e-300), each.max(axis=0)
    for _ in range(25 * (len(weights) > 1)):
        middle = np.sqrt(low) * np.sqrt(high)
        reached = weights @ (special.betainc(a, b, middle) if unit else special.gammainc(a, b * middle)) >= levels
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return np.asarray(high)


@np.errstate(all="ignore")
def _fitted(weights: Floats, nodes: Floats, support: Support, precision: Precision) -> Kernels:
    """Try the one distribution that has their moments, and then add ever narrower components."""
    unit = support is Support.UNIT
    link, nodes = special.logit if unit else np.log, nodes.clip(1e-300, 1 - 1e-16 if unit else np.inf)
    mean, linked = weights @ nodes, link(nodes)
    variance = weights @ (nodes - mean) ** 2
    scale = min(float(weights @ (linked - weights @ linked) ** 2) ** 0.5, _LARGEST_SD)
    if scale < 1e-12:
        return Kernels(np.ones(1), np.full(1, mean), np.zeros(1), 0.0)
    # The grid is even in `steps`, and widens away from the mean to reach a long tail.
    steps, places = np.arange(-_REACH, _REACH, _STEP), 3 * np.arcsinh((linked - link(mean)) / scale / 3)
    line, slopes = link(mean) + 3 * scale * np.sinh(steps / 3), scale * np.cosh(steps / 3)
    inside = np.flatnonzero((steps > places[weights > 1e-9].min()) & (steps < places[weights > 1e-9].max()))
    centres = np.arange(-10.0, 10.1, precision.bump / 2)[:, None]
    bumps = np.exp(-0.5 * ((steps - centres) / precision.bump) ** 2) * slopes * _STEP
    goal = np.append(
        np.exp(-0.5 * ((places - centres) / precision.bump) ** 2) @ weights, _MOMENT_WEIGHT * np.array([1, 0, 1])
    )

    def figures(means: Floats, variances: Floats) -> Floats:
        a, b = matched_shapes(support, means[:, None], variances[:, None])
        if unit:
            logs = a * special.log_expit(line) + b * special.log_expit(-line) - special.betaln(a, b)
        else:
            logs = a * (line + np.log(b)) - b * np.exp(line) - special.gammaln(a)
        offsets = (means - mean) / np.sqrt(variance)
        moments = np.array([np.ones(len(means)), offsets, offsets**2 + variances / variance])
        return np.vstack([bumps @ np.exp(logs).T, _MOMENT_WEIGHT * moments])

    means, variances, shares = np.full(1, mean), np.full(1, variance), np.ones(1)
    alone = misfit = float(np.linalg.norm((columns := figures(means, variances))[:, 0] - goal))
    for width in _WIDTHS:
        if misfit < precision.tolerance:
            break
        modes, spreads = line[inside[::2]], (width * slopes[inside[::2]]) ** 2
        more = special.expit(modes) if unit else np.exp(modes)
        product = more * (1 - more)
        theirs = product**2 * spreads / (1 + product * spreads) if unit else more**2 * spreads
        usable = np.isfinite(added := figures(more, theirs)).all(axis=0)
        means, variances = np.append(means, more[usable]), np.append(variances, theirs[usable])
        sizes = np.linalg.norm(columns := np.hstack([columns, added[:, usable]]), axis=0)
        if (found := nonnegative_fit(columns / sizes, goal))[1] < misfit:
            shares, misfit = found[0] / sizes, found[1]
    if alone < 5 * misfit:  # a small gain only fits the nodes' own error
        return Kernels(np.ones(1), means[:1], variances[:1], _MARGIN * alone)
    used = np.flatnonzero(shares > 0)
    return Kernels(shares[used] / shares.sum(), means[used], variances[used], _MARGIN * misfit + _UNSEEN)
