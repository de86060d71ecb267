"""Gaussian nodes on some rows, as a triangular system of linear equations.

Axes: `c` runs over combinations of hidden discrete states, and `p` over *patterns*: groups of rows that share their
missing values, weights and noise, and so their posterior covariance. An axis along which nothing varies has length 1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.node_scope import NodeScope, States, case_numbers, linear_gaussian
from bndsl_compiler.exact.precision import Keys, keys_of, residual_keys
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters


class Member(NamedTuple):
    """A node of a system, and where it finds its continuous parents."""

    family: NodeScope
    inner: list[int]  # which of `family.continuous` are variables of the system
    parents: list[int]  # the system's numbers for those
    outer: list[tuple[int, Ref]]  # the rest, which are read from the rows


class Equation(NamedTuple):
    """The next few variables = offset + weights · parents + noise_sqrt · standard normal noise."""

    parents: list[int]
    offset: Floats  # (c, size, rows)
    weights: Floats  # (c, p, size, parents)
    noise_sqrt: Floats  # (c, p, size, size), with a column of zeros for any rank that it lacks
    singular: bool  # whether there is such a column
    terms: Floats | None = None  # if singular: the size of any terms that may have cancelled in the offset
    unfolded: tuple[Floats, Floats] | None = None  # the offset without the always observed parents, and their weights

    @property
    def size(self) -> int:
        return self.noise_sqrt.shape[-1]


class Dense(NamedTuple):
    """The equations of a system side by side, as the kernels take them."""

    weights: Floats  # (c, p, k, k)
    noise_sqrt: Floats  # (c, p, k, k)
    singular: Flags  # (c, p, k)
    offsets: Floats  # (c, k, rows)
    terms: Floats  # (c, k, rows), or empty


@dataclass(frozen=True, eq=False)
class System:
    """Its k variables are an `incoming` state, and then those of the equations."""

    equations: list[Equation]
    values: Floats  # (k - incoming, rows), with NaN for a missing value
    observed: Flags  # (k - incoming, p)
    patterns: Ints  # (rows,)
    combinations: int
    incoming: int = 0

    @property
    def singular(self) -> bool:
        return any(equation.singular for equation in self.equations)

    @property
    def observes_singular(self) -> bool:
        """Whether an observation lacks noise of its own, so that it may be a point mass."""
        flags = np.repeat([e.singular for e in self.equations], [e.size for e in self.equations])
        return bool(self.observed[flags].any())

    def by_row(self, array: np.ndarray) -> np.ndarray:
        """Turn a last axis of patterns into one of rows."""
        return array if array.shape[-1] == 1 else array.take(self.patterns, axis=-1)

    def apply(self, matrices: Floats, vectors: Floats) -> Floats:
        """Multiply each row's matrix, from (c, p, a, b), by its vector, from (c, b, rows)."""
        return matvec(self.by_row(matrices.transpose(0, 2, 3, 1)), vectors)

    def dense(self) -> Dense:
        equations, size = self.equations, self.incoming + sum(e.size for e in self.equations)
        weights = np.zeros((*map(max, zip(*{e.weights.shape[:2] for e in equations}, strict=True)), size, size))
        noise_sqrt = np.zeros((*map(max, zip(*{e.noise_sqrt.shape[:2] for e in equations}, strict=True)), size, size))
        singular, stop = np.zeros(noise_sqrt.shape[:3], dtype=bool), self.incoming
        offsets = np.zeros((max(len(e.offset) for e in equations), size, max(e.offset.shape[-1] for e in equations)))
        terms = np.zeros((len(offsets) * any(e.terms is not None for e in equations), *offsets.shape[1:]))
        for equation in equations:
            own = slice(stop, stop := stop + equation.size)
            weights[:, :, own, equation.parents] = equation.weights
            noise_sqrt[:, :, own, own], offsets[:, own] = equation.noise_sqrt, equation.offset
            if equation.singular:
                singular[:, :, own] = ~equation.noise_sqrt.any(axis=-2).all(axis=-1, keepdims=True)
            if equation.terms is not None:
                terms[:, own] = equation.terms
        return Dense(weights, noise_sqrt, singular, offsets, terms)

    def keys(self) -> Keys:
        """Return a hash of the numbers that each log density is computed from, (c, rows)."""
        keys, values = np.zeros((1, 1), dtype=np.uint64), np.nan_to_num(self.values)
        for equation in self.equations:
            own = self.by_row(keys_of(equation.weights, (2, 3)) + keys_of(equation.noise_sqrt, (2, 3)))
            if len(self.equations) == 1 and not self.incoming:
                own = own + residual_keys(values, equation.offset, self.by_row(self.observed))
            else:
                own = own + keys_of(equation.offset, (1,)) + keys_of(values, (0,))
            if equation.unfolded:
                own = own + keys_of(equation.unfolded[0], (1,)) + keys_of(equation.unfolded[1], (2, 3))
            keys = 3 * keys + own
        return keys


def equation_of(
    member: Member, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool
) -> Equation:
    """The `states` of the discrete parents broadcast against (c, rows). The matrices have an axis of rows for p."""
    offset, weights, noise_sqrt = linear_gaussian(member.family, parameters, states, reader, needed)
    if offset.ndim == 2:
        offset, weights, noise_sqrt = offset[None], weights[None], noise_sqrt[None]
    offset, singular = offset.swapaxes(1, 2), not noise_sqrt.any(axis=-2).all()
    parents, inner = list(dict.fromkeys(member.parents)), weights[..., member.inner]
    if len(parents) < len(member.parents):  # such as `X[t-1]` and `X[1]` at step 2, whose weights add up
        inner = inner @ np.equal.outer(member.parents, parents)
    equation = Equation(parents, offset, inner, noise_sqrt, singular)
    if not member.outer:
        return equation
    known = np.array([reader.cells(ref) for _, ref in member.outer])
    weights = weights[..., [place for place, _ in member.outer]]
    rows_last = weights.transpose(0, 2, 3, 1)
    terms = np.abs(offset) + matvec(np.abs(rows_last), np.abs(known)) if singular else None
    return equation._replace(offset=offset + matvec(rows_last, known), terms=terms, unfolded=(offset, weights))


def system_of(
    equations: list[Equation], values: Floats, keys: Sequence[Ints], combinations: int, incoming: int = 0
) -> System:
    """Group the rows into patterns by their missing values and the `keys`, which are observed discrete parents."""
    missing, count = np.isnan(values), values.shape[-1]
    varies = missing[missing.any(axis=1) & ~missing.all(axis=1)] if missing.any() else ()
    first, patterns = group_rows([*keys, *varies], count)
    varying = [matrix for e in equations for matrix in (e.weights, e.noise_sqrt) if matrix.shape[1] > 1]
    if len(first) == count or not all((matrix[:, first[patterns]] == matrix).all() for matrix in varying):
        first = patterns = np.arange(count)  # as where arithmetic on inputs gives each row its own matrices
    elif varying:
        equations = [e._replace(weights=_at(e.weights, first), noise_sqrt=_at(e.noise_sqrt, first)) for e in equations]
    return System(equations, values, ~missing[:, first], patterns, combinations, incoming)


def noise_penalty(family: NodeScope, penalties: Mapping[str, Floats], states: States) -> Floats:
    """Return what `regularize` takes from the log density of a node."""
    total = np.zeros(1)
    for number, case in enumerate(family.cases):
        if case.distribution.role is LINEAR_GAUSSIAN and (noise := case.distribution.noise).parameter in penalties:
            penalty = penalties[noise.parameter][tuple(states[ref] for ref in noise.indexes)]
            total = total + penalty * (case_numbers(family, states) == number)
    return total


def group_rows(keys: Sequence[np.ndarray], count: int) -> tuple[Ints, Ints]:
    """Return the first row of each group that shares all its keys, and each row's group. No key is negative."""
    labels, span = np.zeros(count, dtype=np.int64), 1
    for key in keys if count > 1 else ():
        if (top := int(key.max())) and top != key.min():
            if span * (top + 1) >= 2**62:
                labels, span = np.unique(labels, return_inverse=True)[1], count
            labels *= top + 1
            labels += key
            span *= top + 1
    if span == 1:
        return labels[:1], labels
    if span > 4 * count:
        return np.unique(labels.astype(np.min_scalar_type(span)), return_index=True, return_inverse=True)[1:]
    first = np.full(span, count)
    first[labels[::-1]] = np.arange(count - 1, -1, -1)  # of repeated places, the last is kept
    used = first < count
    return (first, labels) if used.all() else (first[used], (used.cumsum() - 1).take(labels))


def _at(matrix: Floats, rows: Ints) -> Floats:
    return matrix if matrix.shape[1] == 1 else matrix[:, rows]
