"""Compiling that takes no longer than the work deserves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

_WORTH_OPTIMISING = 2e7


def compiled(function: Callable[..., Any], work: float) -> Callable[..., Any]:
    """`work` is about how many numbers all its calls will handle."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    if work < _WORTH_OPTIMISING:
        options["xla_backend_optimization_level"] = 0
    return jax.jit(function, compiler_options=options)
