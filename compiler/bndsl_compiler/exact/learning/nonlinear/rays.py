"""Finds where a search has only seemed to converge, since the objective rises for ever along a ray."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from bndsl_compiler.exact.learning.nonlinear.ascent import Ascent
from bndsl_compiler.exact.learning.nonlinear.structure import all_cases, inner_parameters
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.network import case_parameters
from bndsl_compiler.ir.parameters import Kind, Parameters

_CLEAR_FALL, _NO_FALL = 1e-3, 1e-6  # of the objective
_LENGTHS = 4.0 ** np.arange(8)  # in units
_MOVED = 1e-3  # the least relative change of an entry that runs off


def unbounded(run: Ascent) -> list[str]:
    """Return the parameters that fit no worse far out along some ray, though they fit worse the other way."""
    declared = run.surface.network.parameters

    def fall(values: Parameters) -> float:
        return run.objective - run.surface.value(values)

    for names in _scaled_together(run):
        if fall(_scaled(run, names, 10)) < _NO_FALL and fall(_scaled(run, names, 1e-12)) > _CLEAR_FALL:
            return list(names)
    for ray in run.flat_rays:
        if far := _open_end(ray, fall):
            free = (name for name, parameter in declared.items() if parameter.any_free)
            return [name for name in free if not np.allclose(far[name], run.values[name], rtol=_MOVED, atol=0)]
    return []


def _scaled_together(run: Ascent) -> Iterator[tuple[str, ...]]:
    """Yield each parameter of an expression or a mean alone, and then those of each line together."""
    network = run.surface.network
    scalable = {name: p for name, p in network.parameters.items() if p.any_free and not p.kind.is_probability}
    inner = inner_parameters(network)
    groups: list[tuple[str, ...]] = [(n,) for n, p in scalable.items() if n in inner or p.kind is Kind.COEFFICIENT]
    for case in all_cases(network):
        read = with_sources(network.parameters, case_parameters(case))
        groups.append(tuple(name for name, p in scalable.items() if name in read and not p.kind.is_variance))
    return filter(None, dict.fromkeys(groups))


def _scaled(run: Ascent, names: tuple[str, ...], factor: float) -> Parameters:
    declared = run.surface.network.parameters
    scaled = {name: np.where(declared[name].free, factor, 1.0) * run.values[name] for name in names}
    return with_derived(declared, {**run.values, **scaled})


def _open_end(ray: Callable[[float], Parameters], fall: Callable[[Parameters], float]) -> Parameters | None:
    """Go out until one side falls. Return the values far out on the other side, if that does not fall."""
    for length in _LENGTHS:
        ahead, behind = fall(ray(length)), fall(ray(-length))
        if max(ahead, behind) > _CLEAR_FALL:
            far = ray(math.copysign(4 * length, behind - ahead))
            return far if fall(far) < _NO_FALL else None
    return None
