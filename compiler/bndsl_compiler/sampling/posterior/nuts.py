"""NumPyro's NUTS on the posterior, in coordinates that its normal approximation whitens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from bndsl_compiler.ir.parameters import Flags, Floats
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.sampling.posterior.compiling import compiled
from bndsl_compiler.sampling.posterior.curvature import Laplace
from bndsl_compiler.sampling.posterior.density import Density

WARMUP = 150
_BATCH = 25  # draws in one compiled call, so that a run of any length compiles once
_TREE_DEPTH = 6


class Draws(NamedTuple):
    """Each starts with the axes (chains, draws)."""

    points: Floats
    log_density: Floats
    diverged: Flags


class Chains:
    """Vectorised chains, warmed up. They start from the normal approximation, and adapt only their step size."""

    def __init__(self, density: Density, approximation: Laplace, count: int, rng: np.random.Generator) -> None:
        self.density, self.count = density, count
        self.mode, self.matrix = approximation.mode, approximation.matrix()
        self._arguments = jax.device_put((self.mode, self.matrix, density.data))

        def potential(mode: Array, matrix: Array, data: list[object]) -> Callable[[Array], Array]:
            return lambda white: -density.log_density(mode + white @ matrix, data, 1.0)

        initial, step = hmc(potential_fn_gen=potential, algo="NUTS")

        def start(where: ParamInfo, seed: Array, arguments: tuple[Any, ...]) -> Any:
            options = {"step_size": 0.5, "adapt_mass_matrix": False, "max_tree_depth": _TREE_DEPTH}
            return initial(where, WARMUP, model_args=arguments, rng_key=jax.random.key(seed), **options)

        def advance(state: Any, arguments: tuple[Any, ...]) -> Any:
            def draw(state: Any, _: None) -> Any:
                state = step(state, model_args=arguments)
                return state, (state.z, -state.potential_energy, state.diverging)

            return jax.lax.scan(draw, state, length=_BATCH)

        self._advance = compiled(jax.vmap(advance, (0, None)), np.inf)
        where = self._located(0.5 * rng.normal(size=(count, len(self.matrix))))
        self.state = compiled(jax.vmap(start, (0, 0, None)), 0)(where, rng.integers(2**32, size=count), self._arguments)
        self.draw(WARMUP, "warming up NUTS")

    def draw(self, count: int, activity: str = "sampling the posterior") -> Draws:
        """The next draws of each chain."""
        batches = []
        for done in range(0, count, _BATCH):
            report_progress(activity, done / count)
            self.state, batch = self._advance(self.state, self._arguments)
            batches.append(jax.device_get(batch))
        white, log_density, diverged = (
            np.concatenate(arrays, axis=1)[:, :count] for arrays in zip(*batches, strict=True)
        )
        return Draws(self.mode + white @ self.matrix, log_density, diverged)

    def draw_from(self, points: Floats) -> Draws:
        """A short run from each of `count` points. The chains then go on from where they were."""
        scale = np.linalg.norm(self.matrix, axis=0)
        used = scale > 0
        white = np.linalg.lstsq(
            (self.matrix[:, used] / scale[used]).T, ((points - self.mode)[:, used] / scale[used]).T, 0
        )
        before, where = self.state, self._located(white[0].T)
        self.state = before._replace(**jax.device_put(where._asdict()))
        draws = self.draw(_BATCH, "confirming a difference")
        self.state = before._replace(rng_key=self.state.rng_key)
        return draws

    def _located(self, white: Floats) -> ParamInfo:
        """With energies from the density's own compiled code, so that starting compiles no second copy of it."""
        found = [self.density.derivatives(point, posterior=True) for point in self.mode + white @ self.matrix]
        gradients = np.array([one.gradient for one in found])
        return ParamInfo(white, -np.array([one.value for one in found]), -gradients @ self.matrix.T)
