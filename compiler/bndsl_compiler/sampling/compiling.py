"""Settings for JAX's compiler and precision. None of them changes global state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpyro

from bndsl_compiler.sampling.devices import chosen_device


@contextmanager
def double_precision() -> Iterator[None]:
    """Within the block, compute in 64 bits on the chosen device, with NumPyro's validation off."""
    with jax.enable_x64(True), jax.default_device(chosen_device()), numpyro.validation_enabled(False):
        yield


def compiler_options(optimisation: int) -> dict[str, Any]:
    """Return XLA's settings for many small arrays. Turning off either option halves the compile or run time."""
    wanted = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    known = {name: value for name, value in wanted.items() if _accepted(name, value)}
    return known | {"xla_backend_optimization_level": optimisation}


@cache
def _accepted(option: str, value: Any) -> bool:
    """Return whether this release of XLA knows the option, since it refuses one that it does not."""
    try:
        jax.jit(lambda x: x).lower(0).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
