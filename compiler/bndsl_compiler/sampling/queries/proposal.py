"""One forward run of the generated model: from uniform and normal numbers to a weighted draw.

The states are chosen first. The Gaussians are then integrated out, and drawn given the states and the evidence.
A gate's state is proposed from a rough draw of its parents, and weighted by its chance under the final one.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.sampling.gaussians import Conditioned, assign, condition, from_noise
from bndsl_compiler.sampling.queries.problem import FREE, Layout, Setting

# Ranks count densities, and this for each item of evidence that cannot be.
IMPOSSIBLE = 2**32

_FEW_STATES = 6  # up to which sums are written out, since XLA fuses those far better than reductions


class Tuning(NamedTuple):
    """A possible state is proposed in proportion to (its chance + floor) · tilt. Weights undo both."""

    floor: Array  # (sites,)
    tilt: Array  # (sites, most states)


class Draw(NamedTuple):
    uniforms: Array  # (sites,): those that give these states
    noise: Array  # (components,)
    states: Array
    values: Array
    rank: Array  # a lower one outweighs any difference in `log_joint`
    log_joint: Array  # of the states and the evidence
    log_proposal: Array


def propose(
    layout: Layout, setting: Setting, tuning: Tuning, uniforms: Array, noise: Array, start: Array
) -> tuple[Draw, Array]:
    """A draw, and the weights by which each site's states were proposed. States in `start` are kept."""
    start = jnp.where(setting.states == FREE, start, setting.states)
    states, chances = _choose_states(layout, setting, tuning, uniforms, noise, start)
    proposed, values, final_chances = _tilted(chances, *tuning), noise, chances
    log_density, rank = jnp.zeros(()), jnp.zeros((), int)
    if layout.continuous:
        posterior = _integrate(layout, setting, states)
        log_density, rank = posterior.log_density, posterior.densities + IMPOSSIBLE * posterior.misses
        moved = posterior.mean + posterior.project(noise)
        values, _, gate_chances = _run(layout, setting, states, moved, setting.held)
        final_chances = _stacked(layout, gate_chances) if layout.gated else chances
    uniforms, log_chance, log_proposal, misses = _weigh(
        setting._replace(parameters={}, inputs={}), states, uniforms, start, proposed, final_chances
    )
    rank += IMPOSSIBLE * misses
    return Draw(uniforms, noise, states, values, rank, log_density + log_chance, log_proposal), proposed


def _call(layout: Layout, setting: Setting, choose: Callable[[str, Any], Array]) -> None:
    with assign(choose):
        layout.model(setting.inputs, setting.parameters)


def _continuous_value(setting: Setting, place: slice, distribution: Any, noise: Array, held: Array) -> Array:
    value = from_noise(distribution, noise[place])
    return jnp.where(held[place], setting.values[place], value).reshape(distribution.event_shape)


def _choose_states(
    layout: Layout, setting: Setting, tuning: Tuning, uniforms: Array, noise: Array, start: Array
) -> tuple[Array, Array]:
    states, chances = [], []
    by_site = list(zip(*map(jnp.unstack, (*tuning, uniforms, start)), strict=True))

    def choose(name: str, distribution: Any) -> Array:
        if name in layout.sites:
            chances.append(distribution.probs)
            states.append(_pick(chances[-1], *by_site[layout.sites[name]]))
            return states[-1]
        if layout.gated:
            return _continuous_value(setting, layout.places[name], distribution, noise, setting.held)
        return jnp.zeros(distribution.event_shape)

    if layout.discrete:
        _call(layout, setting, choose)
    return jnp.stack(states) if states else start, _stacked(layout, chances)


@jax.jit
def _pick(chances: Array, floor: Array, tilt: Array, uniform: Array, start: Array) -> Array:
    """Invert the tilted distribution function."""
    weights = _tilted(chances, floor, tilt[: len(chances)])
    if len(chances) > _FEW_STATES:
        totals = jnp.cumsum(weights)
        state = (totals[:-1] <= uniform * totals[-1]).sum(dtype=start.dtype)
    else:
        *sums, total = accumulate(weights[state] for state in range(len(chances)))
        state = sum((below <= uniform * total).astype(start.dtype) for below in sums)
    return jnp.where(start == FREE, state, start)


@jax.jit
def _tilted(chances: Array, floor: Array, tilt: Array) -> Array:
    return jnp.where(chances > 0, (chances + floor[..., None]) * tilt, 0)


def _stacked(layout: Layout, chances: list[Array]) -> Array:
    padded = [jax.lax.pad(row, 0.0, [(0, layout.most_states - len(row), 0)]) for row in chances]
    return jnp.stack(padded) if padded else jnp.zeros((0, layout.most_states))


def _run(
    layout: Layout, setting: Setting, states: Array, noise: Array, held: Array
) -> tuple[Array, Array, list[Array]]:
    """With the states fixed: every component's value and own standard deviation, and each site's chances."""
    values, deviations, chances = [], [], []
    by_site = jnp.unstack(states)

    def choose(name: str, distribution: Any) -> Array:
        if name in layout.sites:
            chances.append(distribution.probs)
            return by_site[layout.sites[name]]
        values.append(_continuous_value(setting, layout.places[name], distribution, noise, held))
        deviations.append(jnp.diagonal(distribution.scale_tril) if distribution.event_shape else distribution.scale)
        return values[-1]

    _call(layout, setting, choose)
    return jnp.hstack(values), jnp.hstack(deviations), chances


def _integrate(layout: Layout, setting: Setting, states: Array) -> Conditioned:
    slots, zeros = setting.slots, jnp.zeros(layout.components)

    def given_components(noise: Array) -> tuple[Array, tuple[Array, Array]]:
        values, deviations, _ = _run(layout, setting, states, noise, setting.cut)
        return values[slots], (values[slots], deviations[slots])

    def conditioned() -> Conditioned:
        slopes, (means, deviations) = jax.jacrev(given_components, has_aux=True)(zeros)
        return condition(means, slopes, deviations, setting.values[slots], slots != FREE)

    return conditioned() if len(slots) else Conditioned.on_nothing(0, layout.components)


@jax.jit
def _weigh(
    setting: Setting, states: Array, uniforms: Array, start: Array, proposed: Array, chances: Array
) -> tuple[Array, ...]:
    """Also moves the uniform of each state that was kept into that state's interval."""
    total = _sum_where(lambda state: True, proposed)
    total = jnp.where(total > 0, total, 1)
    below = _sum_where(lambda state: state < states, proposed) / total
    width = _sum_where(lambda state: state == states, proposed) / total
    chance = jnp.where(setting.counted, _sum_where(lambda state: state == states, chances * setting.likelihoods), 1)
    return (
        jnp.where(start == FREE, uniforms, below + uniforms * width),
        jnp.log(jnp.where(chance > 0, chance, 1)).sum(),
        jnp.log(jnp.where((setting.states == FREE) & (width > 0), width, 1)).sum(),
        (~(chance > 0)).sum(),
    )


def _sum_where(holds: Callable[[Any], Any], table: Array) -> Any:
    """For each site, the sum over those of its states for which something holds."""
    if table.shape[1] > _FEW_STATES:
        return jnp.where(holds(np.arange(table.shape[1])[:, None]), table.T, 0).sum(0)
    return sum(jnp.where(holds(state), table[:, state], 0) for state in range(table.shape[1]))


def first_tuning(setting: Setting, floor: float) -> Tuning:
    """Gates have a floor of their own, since evidence may move their parents far from the rough draw."""
    return Tuning(np.where(setting.gates, max(floor, 0.03), floor), setting.likelihoods)  # type: ignore[arg-type]
