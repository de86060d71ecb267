"""The terms of a log likelihood, in the form that static and dynamic networks share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Arrays = Mapping[str, Any]  # NumPy or JAX arrays, by name

IMPOSSIBLE = -1e30  # stands for log 0, whose derivatives would be NaN
LEAST_POSSIBLE = IMPOSSIBLE * 1e-10  # a log below this holds some share of IMPOSSIBLE
POINT_MASS = 1e6  # stands for the infinite log density at a point mass
GRID_SHIFT = "#shift"  # among the values, for a term that integrates: how far to move each copy of its grid
LAPLACE, TRAPEZOIDAL = "Laplace's method", "the trapezoidal rule"  # for the effects of groups under a link
CHUNK_CELLS = 2**21  # the most array elements to evaluate at a time


@dataclass(frozen=True, slots=True, eq=False)
class Summand:
    """One term of the log likelihood."""

    # A function of the parameters, the penalties and one chunk, and a dataclass so that it can be a key of compiled
    # code. Each row is penalised for each variance it uses; penalties are given for every regularized variance, in the
    # shape of its indexes.
    evaluate: Callable[..., Any]
    chunks: Iterable[Any]  # arrays in any containers, all of the same shapes. Their results add up
    parameters: frozenset[str]  # the parameters that it depends on
    chunk_work: float  # roughly the number of array elements that evaluating one chunk processes
    has_latent: bool  # whether it sums or integrates over values that are not observed
    count: int = 1  # of the chunks
    integrates: bool = False  # whether it uses quadrature
