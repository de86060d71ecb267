"""What the work may use: threads, memory and the sampler's device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from typing import Any

from bndsl_compiler.exact.threads import limit_threads
from bndsl_compiler.ir.limits import limit_memory
from bndsl_grammar.diagnostics import error

DEVICES = ("cpu", "gpu")


@contextmanager
def limits(*, threads: int | None = None, memory: int | None = None) -> Iterator[None]:
    """Within the block, as `--threads` and `--memory`, which is in bytes here. None leaves a limit as it is."""
    with (
        limit_threads(None if threads is None else whole("threads", threads)),
        nullcontext() if memory is None else limit_memory(whole("memory", memory)),
    ):
        yield


def on_device(name: str) -> AbstractContextManager[Any]:
    """Within the block, and in this thread alone, JAX computes there."""
    import jax

    try:
        return jax.default_device(jax.devices(name)[0])
    except RuntimeError:
        hint = {
            "gpu": 'It takes a GPU, its driver, and a JAX built for it, such as `pip install "jax[cuda13]"`.',
            "cpu": "Is it left out of `JAX_PLATFORMS`?",
        }
        raise error(f"the sampler cannot run on a {name.upper()}: JAX finds none", hint=hint[name]) from None


def unless_cpu(name: str) -> AbstractContextManager[Any]:
    """`on_device` for a whole run: a missing GPU is told before any work, and the exact engine alone loads no JAX."""
    if name not in DEVICES:
        raise error(f"`device` must be cpu or gpu, not {name!r}")
    return nullcontext() if name == "cpu" else on_device(name)


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise error(f"`{name}` must be a whole number, {least} or more, not {value!r}")
    return int(value)
