"""Runs generated source, and scopes JAX's settings to our own calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpyro

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.sampling.source import numpyro_source


@lru_cache(maxsize=8)
def load_module(source: str) -> ModuleType:
    module = ModuleType("numpyro_model")
    exec(compile(source, "<NumPyro model>", "exec", dont_inherit=True), module.__dict__)
    return module


def model_function(network: Network, parameters: Parameters) -> Callable[..., Any]:
    """A plain NumPyro model, which computes in its caller's precision."""
    return load_module(numpyro_source(network, parameters)).model


@contextmanager
def double_precision() -> Iterator[None]:
    """Within the block JAX computes in 64 bits, and NumPyro adds no checks of its own to the graph."""
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        yield


def compiler_options(optimisation: int) -> dict[str, Any]:
    """XLA's settings for many small arrays: each of the two halves the time to compile or to run."""
    wanted = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    known = {name: value for name, value in wanted.items() if _accepted(name, value)}
    return known | {"xla_backend_optimization_level": optimisation}


@cache
def _accepted(option: str, value: Any) -> bool:
    """XLA's options come and go between releases, and it refuses one that it does not know."""
    try:
        jax.jit(lambda x: x).lower(0).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def enable_compilation_cache() -> None:
    """Keep compiled code between runs. This setting is global, so only the command line may choose it."""
    folder = _user_cache() / "bndsl" / "jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # a read-only home costs only time
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _user_cache() -> Path:
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(usual).expanduser())
