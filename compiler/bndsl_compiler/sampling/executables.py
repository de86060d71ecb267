"""Compiles JAX functions once for each structure and shape, and keeps the executables between runs.

JAX's own cache is keyed by the lowered program, so it still traces each function, which takes longer than running it.
This one is keyed by what the function is traced from. No setting here changes JAX's global state.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib
import numpy as np
import numpyro
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from bndsl_compiler.sampling.devices import chosen_device
from bndsl_grammar.cache import private_cache_folder
from bndsl_grammar.spans import Span

_WORTH_OPTIMISING = 2e7  # array elements
_LONG = 4096
_MOST_LOADED = 64
_MOST_BYTES_KEPT = 256 << 20

_loaded: dict[str, Any] = {}


def compiled(function: Callable[..., Any], *static: Any, work: float = 0) -> Callable[..., Any]:
    """Return `function(*static, *arrays)` as a function of the arrays. It runs in float64, and returns NumPy arrays.

    `function` is defined at module level. `static` holds the structure that it is traced from, such as a `Network`
    and sizes: text, numbers, arrays, module-level functions, and containers and dataclasses of those. Whatever
    depends on data or on parameter values belongs among the arrays, which may be nested in containers, since a change
    to `static` or to a shape compiles again. `work` estimates the array elements that all calls will process, and
    decides whether optimising pays.
    """
    optimise = work > _WORTH_OPTIMISING
    structure = _checksum((function, static, optimise))
    by_shapes: dict[Any, Any] = {}

    def call(*arrays: Any) -> Any:
        leaves, tree = jax.tree.flatten(arrays)
        leaves = [np.asarray(leaf) for leaf in leaves]
        shapes = tuple((leaf.shape, leaf.dtype.str) for leaf in leaves)
        arrays = jax.tree.unflatten(tree, leaves)
        with double_precision():
            if (tree, shapes) not in by_shapes:
                device = chosen_device()
                key = _checksum((structure, str(tree), shapes, device.platform, device.device_kind))
                by_shapes[tree, shapes] = _executable(key, partial(function, *static), arrays, optimise)
            return jax.tree.map(np.asarray, by_shapes[tree, shapes](*arrays))

    return call


def padded_size(count: int, least: int = 8) -> int:
    """Round a length up to a power of two, so that data of a similar size reuses the compiled code."""
    return max(least, 1 << (count - 1).bit_length())


def tight_size(count: int) -> int:
    """Like `padded_size`, but add at most an eighth to a long length, whose padding would cost more than compiling."""
    step = padded_size(count) // (16 if count > _LONG else 1)
    return step * max(1, -(-count // step))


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


def _executable(key: str, function: Callable[..., Any], arrays: tuple[Any, ...], optimise: bool) -> Any:
    if (found := _loaded.pop(key, None)) is None:
        folder = private_cache_folder("jax")
        path = folder and folder / _checksum((key, _environment()))
        if not (path and (found := _read(path))):
            found = jax.jit(function).lower(*arrays).compile(compiler_options(int(optimise)))
            if path:
                _write(path, found)
    _loaded[key] = found
    for oldest in list(_loaded)[:-_MOST_LOADED]:
        _loaded.pop(oldest, None)
    return found


def _read(path: Path) -> Any:
    """Load an executable, or return None if it is absent or damaged."""
    try:
        stored = path.read_bytes()
        path.touch()
    except OSError:
        return None
    digest, content = stored[:32], stored[32:]
    if digest != hashlib.sha256(content).digest():
        return None
    if b"lapack_" in content:
        _load_lapack()
    device = chosen_device()
    code, inputs, outputs = pickle.loads(content)
    return deserialize_and_load(code, inputs, outputs, backend=device.client, execution_devices=[device])


def _write(path: Path, executable: Any) -> None:
    """Store an executable, and delete those that were used least recently. A full disk costs only time."""
    content = pickle.dumps(serialize(executable))
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        Path(file.name).replace(path)
        kept = 0
        for entry in sorted(path.parent.iterdir(), key=lambda entry: -entry.stat().st_mtime):
            if (kept := kept + entry.stat().st_size) > _MOST_BYTES_KEPT:
                entry.unlink()


@cache
def _load_lapack() -> None:
    """JAX binds LAPACK when it first lowers a call to it. A stored executable that runs before that would crash."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))


@cache
def _environment() -> str:
    """Return a checksum of all else that an executable depends on: this package, the libraries and the processor."""
    package = Path(__file__).parents[1]
    sources = [path.read_bytes() for part in ("ir", "sampling") for path in sorted((package / part).rglob("*.py"))]
    versions = (jax.__version__, jaxlib.__version__, numpyro.__version__, platform.python_version())
    processor = (platform.machine(), np.show_config(mode="dicts").get("SIMD Extensions"), os.environ.get("XLA_FLAGS"))
    return _checksum((sources, versions, processor))


def _checksum(value: Any) -> str:
    return hashlib.sha256(repr(_canonical(value)).encode(errors="backslashreplace")).hexdigest()


def _canonical(value: Any) -> Any:
    """Convert to nested tuples whose `repr` is the same in every process. Fields that equality ignores are left out."""
    match value:
        case Enum() | None | str() | int() | float() | range() | slice() | np.generic():
            return value
        case Span():  # so that an edit elsewhere in the file keeps the code
            return None
        case bytes():
            return hashlib.sha256(value).digest()
        case np.ndarray() if value.dtype.kind != "O":
            return value.shape, value.dtype.str, _canonical(value.tobytes())
        case tuple() | list():
            return type(value).__name__, *map(_canonical, value)
        case Mapping():
            return "mapping", *map(_canonical, value.items())
        case Set():
            return "set", *sorted(repr(_canonical(item)) for item in value)
        case FunctionType() | type() if "<" not in value.__qualname__:
            return value.__module__, value.__qualname__
    if is_dataclass(value):
        return type(value).__name__, *(_canonical(getattr(value, f.name)) for f in fields(value) if f.compare)
    raise TypeError(f"{value!r} cannot be part of a cache key")
