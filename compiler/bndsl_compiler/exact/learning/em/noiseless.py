"""Gradient steps for the coefficients of a node that has no noise, as in `y[t] ~ N(e[t] + w·e[t-1], 0)`.

An M step cannot move them, since the E step makes their equation hold exactly. Their gradient is the limit of the
gradients as the noise vanishes, so one E step with very little noise gives it for all of them. That only chooses a
direction: each move is accepted or rejected by the objective of the model as written.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.learning.em.gradient import coefficient_gradients
from bndsl_compiler.exact.learning.m_step.design import Design
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Problem
from bndsl_compiler.exact.learning.m_step.variances import covariances, widened
from bndsl_compiler.exact.learning.source import EStep
from bndsl_compiler.exact.learning.statistics.sufficient import learned_layouts
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.parameters import Flags, Floats, Parameter, Parameters
from bndsl_grammar.diagnostics import error

_SMALL_NOISE = 1e-7  # relative to a group's variance: more biases the gradient, and less loses it to rounding
_DROP = 1e-4  # the fall in the objective over which its second derivative is measured


@dataclass(eq=False)
class Group:
    """The coefficients that share a zero variance. Steps are scaled as if it were `noise_ratio` times `node`'s."""

    node: str
    unknowns: Flags
    noise_ratio: float = 1.0


def noiseless_components(variance: Parameter, value: Floats) -> Flags:
    """Flag the components whose variance is fixed at 0 or whose fixed covariance is singular, shape (cells, size)."""
    fixed = covariances(variance, np.where(variance.free, np.nan, value))
    noiseless = fixed.diagonal(axis1=1, axis2=2) == 0
    if not variance.any_free:
        rank = covariance_sqrt(fixed).any(axis=1).sum(axis=1)
        noiseless |= (rank < (~noiseless).sum(axis=1))[:, None]
    return noiseless


class Noiseless:
    """Finds and optimises the coefficients of noiseless nodes. Every vector runs over all the unknowns."""

    def __init__(self, maximiser: Maximiser, parameters: Parameters) -> None:
        self._maximiser, network, unknowns = maximiser, maximiser.network, maximiser.unknowns
        self.groups: dict[str, Group] = {}  # keyed by the name of the variance
        for (node, _), layout in learned_layouts(network).items():
            if (distribution := layout.case.distribution).role is LINEAR_GAUSSIAN:
                noise, name = distribution.noise, distribution.noise.parameter
                noiseless = noiseless_components(network.parameters[name], parameters[name]) | (noise.scale == 0)
                if not noiseless.any():
                    continue
                design = Design(layout, np.arange(layout.cell_count), unknowns.ids)
                unknown_ids = design.unknown_ids[
                    np.broadcast_to(noiseless[design.places(noise.indexes)], design.unknown_ids.shape[:2])
                ]
                if len(unknown_ids := unknown_ids[unknown_ids >= 0]):
                    if not noise.scale:
                        message = f"the mean of `{node}` cannot be learned where `{name}` is multiplied by 0"
                        raise error(message, layout.case.span, "Write the variance as a plain `0`.")
                    self.groups.setdefault(name, Group(node, np.zeros(unknowns.count, bool))).unknowns[unknown_ids] = (
                        True
                    )

    @property
    def unknowns(self) -> Flags:
        chosen = np.zeros(self._maximiser.unknowns.count, dtype=bool)
        for group in self.groups.values():
            chosen |= group.unknowns
        return chosen

    def gradients(self, e_step: EStep, problem: Problem, parameters: Parameters) -> Floats:
        """Return the result of `coefficient_gradients`, with the noiseless coefficients filled in."""
        maximiser = self._maximiser
        found = coefficient_gradients(maximiser, problem, self._with_noise(problem, parameters, 1))
        if self.groups:
            perturbed = self._with_noise(problem, parameters, _SMALL_NOISE)
            found[0] = np.where(
                self.unknowns,
                coefficient_gradients(maximiser, maximiser.problem(e_step(perturbed)), perturbed)[0],
                coefficient_gradients(maximiser, problem, parameters)[0],
            )
        return found

    def step(self, problem: Problem, parameters: Parameters, gradients: Floats) -> Floats:
        """Return the Gauss-Newton step, using the information that complete and noisy rows would have."""
        maximiser, step = self._maximiser, np.zeros(len(gradients[0]))
        if not len(chosen := np.flatnonzero(self.unknowns & (gradients[1] > 0))):
            return step
        noisy, units = self._with_noise(problem, parameters, 1), gradients[1, chosen] ** -0.5
        current, information = coefficient_gradients(maximiser, problem, noisy)[0], []
        for unknown, unit in zip(chosen, units, strict=True):
            moved = maximiser.unknowns.moved(noisy, unit * (np.arange(len(step)) == unknown))
            information.append((current - coefficient_gradients(maximiser, problem, moved)[0])[chosen] * units)
        step[chosen] = units * np.linalg.lstsq(np.array(information), units * gradients[0, chosen], 1e-13)[0]
        return step

    def line_search(self, name: str, predicted: float, gain: Callable[[float], float]) -> float:
        """Return a step length by a quadratic line search, and correct the group's `noise_ratio` to match.

        `predicted` is the directional derivative along the step, and `gain` maps a length to the objective's rise.
        """
        if not predicted > 0:
            return 0.0
        width = math.sqrt(_DROP / predicted)
        for _ in range(20):
            below, above = gain(-width), gain(width)
            drop = abs(below + above)
            if _DROP / 10 < drop < 100 * _DROP:
                self.groups[name].noise_ratio *= predicted * width**2 / drop
                vertex = width * (above - below) / (2 * drop)
                lengths = (vertex / 2**halvings for halvings in range(12 if vertex * predicted > 1e-8 else 0))
                return next((length for length in lengths if gain(length) > 0), 0.0)
            width *= min(max(math.sqrt(_DROP / drop), 0.03), 30) if drop else 30
        del self.groups[name]  # fully observed rows allow no move, or the objective is flat
        return 0.0

    def _with_noise(self, problem: Problem, parameters: Parameters, noise_ratio: float) -> Parameters:
        values = dict(parameters)
        for name, group in self.groups.items():
            variance = self._maximiser.network.parameters[name]
            added = noise_ratio * group.noise_ratio * problem.spread(group.node, parameters)
            noiseless = noiseless_components(variance, values[name])
            values[name] = widened(
                variance, values[name], noiseless * (added if noiseless.shape[1] > 1 else added.mean())
            )
        return values
