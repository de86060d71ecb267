"""Compiling that takes no longer than the work deserves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from bndsl_compiler.sampling.loading import compiler_options

_WORTH_OPTIMISING = 2e7


def compiled(function: Callable[..., Any], work: float) -> Callable[..., Any]:
    """`work` is about how many numbers all its calls will handle."""
    return jax.jit(function, compiler_options=compiler_options(int(work > _WORTH_OPTIMISING)))
