"""One predict and update step of a square-root Kalman filter, along one branch of the discrete states.

The incoming continuous state is `mean + cov_sqrt @ e`, where `e` is standard normal. Everything in the step is affine
in `e` and the step's own noise, so conditioning is a projection, and the next step's `e` spans a few of the remaining
directions. No matrix is inverted.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.sampling.gaussians import NoisePosterior, condition
from bndsl_compiler.sampling.series.conditionals import Affine, StepConditional
from bndsl_compiler.sampling.series.subnetworks import Subnetwork, TimedVariable
from bndsl_compiler.sampling.summands import IMPOSSIBLE

_ROUNDING = 1e-12  # a standard deviation below this fraction of its predicted value counts as 0


class BackwardKernel(NamedTuple):
    """The backward kernel of the Rauch-Tung-Striebel (RTS) smoother.

    Given the rows so far, the targets followed by this step's `e` are Gaussian, with mean `mean + gain @ next_e` and
    covariance `residual_cov`.
    """

    mean: Array
    gain: Array
    residual_cov: Array

    def marginal(self, mean: Array, cov: Array) -> tuple[Array, Array]:
        """Return the mean and covariance, given those of the next step's `e`. Leading axes broadcast."""
        propagated = product(product(self.gain, cov), self.gain.mT)
        return self.mean + (self.gain * mean[..., None, :]).sum(-1), self.residual_cov + propagated


class Branch(NamedTuple):
    log_weight: Array
    densities: Array  # the number of observations with a density; one that matches a point mass outweighs any density
    mean: Array  # of the outgoing continuous state
    cov_sqrt: Array
    summaries: dict[str, Any]
    backward: BackwardKernel | None  # only where a Gaussian is wanted


def kalman_step(
    subnet: Subnetwork, step: StepConditional, cells: Array, is_observed: Array, mean: Array, cov_sqrt: Array
) -> Branch:
    """Propagate the incoming Gaussian through one step, and condition it on the step's observations.

    Parts that would work on empty arrays are skipped, since tracing them takes longer than a short series does.
    """
    count = len(mean)

    def in_noise(affine: Affine) -> Affine:
        if not count:
            return affine
        incoming, own = affine.jacobian[:, :count], affine.jacobian[:, count:]
        return Affine(affine.offsets + (incoming * mean).sum(-1), jnp.hstack([product(incoming, cov_sqrt), own]))

    observed = in_noise(step.observed)
    owners = np.repeat(subnet.numeric, subnet.sizes(map(TimedVariable, subnet.numeric)))
    own_noise = np.eye(count + len(owners))[count + np.flatnonzero(np.isin(owners, subnet.observed))]
    terms = abs(step.observed.offsets) + abs(step.observed.jacobian[:, :count] * mean).sum(-1) if count else None
    posterior = condition(*observed, (observed.jacobian * own_noise).sum(-1), cells, is_observed, terms=terms)
    log_weight = jnp.where(posterior.misses > 0, IMPOSSIBLE, step.log_prob + posterior.log_density)
    branch = Branch(log_weight, posterior.densities + step.densities, mean, cov_sqrt, step.summaries, None)
    zeros: Any = np.zeros(count)
    basis: Any = np.zeros((0, len(owners)))
    if count:
        outgoing = in_noise(step.outgoing)
        left = _projected(outgoing.jacobian, posterior.basis)
        variances = [jax.lax.stop_gradient(jacobian**2).sum(-1) for jacobian in (left, outgoing.jacobian)]
        uncertain = variances[0] > _ROUNDING**2 * variances[1]
        basis = condition(zeros, left, zeros, zeros, uncertain).basis
        filtered = _refined_mean(outgoing, observed, cells, posterior)
        branch = branch._replace(mean=filtered, cov_sqrt=uncertain[:, None] * product(left, basis.T))
    if not len(step.wanted.offsets):
        return branch
    wanted = in_noise(step.wanted)
    jacobian = jnp.vstack([wanted.jacobian, np.eye(count, count + len(owners))])
    within = _projected(jacobian, posterior.basis)
    residual, centre = (
        _projected(within, basis),
        jnp.hstack([wanted.offsets, zeros]) + (jacobian * posterior.mean).sum(-1),
    )
    return branch._replace(backward=BackwardKernel(centre, product(within, basis.T), product(residual, residual.T)))


def product(left: Array, right: Array) -> Array:
    """Return `left @ right` in a form that XLA fuses, which is far faster for many small matrices."""
    return (left[..., :, :, None] * right[..., None, :, :]).sum(-2)


def _refined_mean(outgoing: Affine, observed: Affine, cells: Array, posterior: NoisePosterior) -> Array:
    """Return the filtered mean after one step of iterative refinement, so that rounding cannot miss a point mass."""
    mean, fitted = (own.offsets + (own.jacobian * posterior.mean).sum(-1) for own in (outgoing, observed))
    stds = (observed.jacobian * posterior.basis).sum(-1)
    gains = product(outgoing.jacobian, posterior.basis.T) / jnp.where(stds == 0, 1, stds)
    return mean + jax.lax.stop_gradient((gains * jnp.where(stds == 0, 0, cells - fitted)).sum(-1))


def _projected(jacobian: Array, basis: Array) -> Array:
    return jacobian - product(product(jacobian, basis.T), basis) if len(basis) else jacobian
