"""A Metropolis kernel whose state is a uniform number for each discrete site and a normal one for each component.

A move redraws some of those numbers and runs the model forward, so a deterministic node cannot stick.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.mcmc import MCMCKernel

from bndsl_compiler.sampling.queries.problem import FREE, GATE_FLOOR, Layout, Setting
from bndsl_compiler.sampling.queries.proposal import Draw, Tuning, propose

MOVES = 4  # for each kept draw; fewer where fewer sites are free

_FLOORS = 0.05  # of all free states together: enough to find a rare one, and cheap where none matters
_GATE_STEPS = 100  # a steep gate needs moves as small as this many more sites would
_LEARNING_RATE = 0.3
_UNSEEN_COUNT = 2.0


class ChainState(NamedTuple):
    draw: Draw  # with a first axis of chains
    tuning: Tuning
    adapting: Any  # how many more draws tune the proposal
    rng_key: Any


class QueryKernel(MCMCKernel):
    """Advances all chains together. The model's one argument is a `Setting`."""

    sample_field = "draw"
    is_ensemble_kernel = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def init(self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> ChainState:
        """`init_params` has each chain's first states, of shape (chains, sites); `FREE` ones come from the prior."""
        (setting,) = model_args
        chains, sites = init_params.shape
        components, weights = np.zeros((chains, self.layout.components)), np.zeros(chains)
        worst = np.full(chains, np.iinfo(np.int64).max)  # so that the first move is accepted
        arrays = [np.zeros((chains, sites)), components, init_params, components, worst, weights, weights]
        free = sum(size for (_, size), state in zip(self.layout.discrete, setting.states, strict=True) if state == FREE)
        key = rng_key if rng_key.shape[:1] != (chains,) else rng_key[0]
        tuning = Tuning(np.where(setting.gates, GATE_FLOOR, _FLOORS / max(free, 1)), setting.likelihoods)
        return ChainState(Draw._make(arrays), tuning, np.int64(num_warmup // 2), key)

    def sample(self, state: ChainState, model_args: Any, model_kwargs: Any) -> ChainState:
        (setting,) = model_args
        moves = MOVES if self.layout.gated else jnp.minimum(MOVES, (setting.states == FREE).sum())
        state = jax.lax.fori_loop(0, 1 + moves, partial(self._move, setting), state)
        return state._replace(adapting=state.adapting - 1)

    def _move(self, setting: Setting, number: Array, state: ChainState) -> ChainState:
        """Move 0 keeps the states, and redraws the Gaussians and the uniforms given them. The others propose states."""
        current, keeps_states = state.draw, number == 0
        chains, sites = current.states.shape
        key, subkey = jax.random.split(state.rng_key)
        fresh = _uniforms(subkey, (chains, 2 + sites + self.layout.components))
        luck, size, for_sites, for_components = jnp.split(fresh, [1, 2, 2 + sites], axis=1)

        # Half of the moves redraw everything; the others a share that is even on a log scale, down to one site.
        free = (setting.states == FREE).sum() + (_GATE_STEPS if self.layout.gated else 1)
        share = jnp.where(keeps_states, 1, jnp.minimum(1, free ** (1 - 2 * size)))
        uniforms = jnp.where(for_sites < share, for_sites / share, current.uniforms)
        normals = np.sqrt(2) * jax.lax.erf_inv(2 * for_components - 1)
        noise = jnp.sqrt(1 - share) * current.noise + jnp.sqrt(share) * normals
        start = jnp.where(keeps_states, current.states, FREE)
        draw, weights = jax.vmap(partial(propose, self.layout, setting, state.tuning))(uniforms, noise, start)

        gain = draw.log_joint - current.log_joint
        gain -= jnp.where(keeps_states, 0, draw.log_proposal - current.log_proposal)
        accepted = (draw.rank < current.rank) | ((draw.rank == current.rank) & (jnp.log(luck[:, 0]) <= gain))
        kept = jax.tree.map(lambda new, old: jnp.where(accepted, new.T, old.T).T, draw, current)
        learns = keeps_states & (state.adapting > 0)
        tilt = jax.lax.cond(learns, _learn_tilt, lambda tilt, *_: tilt, state.tuning.tilt, draw.states, weights)
        return ChainState(kept, state.tuning._replace(tilt=tilt), state.adapting, key)


def _uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """Within (0, 1), from XLA's own generator, which on a CPU takes half the time of the default one."""
    key = jax.random.wrap_key_data(jnp.tile(jax.random.key_data(key), 2)[:4], impl="rbg")
    return jax.random.uniform(key, shape, minval=2.0**-53)


def _learn_tilt(tilt: Array, states: Array, weights: Array) -> Array:
    """Towards proposing each state, given the chains' parents, as often as the chains hold it."""
    held = (states[..., None] == np.arange(tilt.shape[-1])).sum(0)
    totals = weights.sum(-1, keepdims=True)
    proposed = (weights / jnp.where(totals > 0, totals, 1)).sum(0)
    return tilt * ((held + _UNSEEN_COUNT) / (proposed + _UNSEEN_COUNT)) ** _LEARNING_RATE
