"""Tables over numbered variables. A scope is always in rising order, so aligning two tables is only a reshape."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Floats

Scope = tuple[int, ...]


class Factor(NamedTuple):
    scope: Scope
    values: Floats  # an axis for each variable of the scope, and perhaps more after them

    def spread(self, scope: Scope) -> Floats:
        """The values, ready to broadcast over a wider scope."""
        sizes = dict(zip(self.scope, self.values.shape, strict=False))
        return self.values.reshape((*(sizes.get(v, 1) for v in scope), *self.values.shape[len(self.scope) :]))

    def narrowed(self, tolerance: float = 0.0) -> Factor:
        """Without the variables on which it does not depend."""
        scope, values = list(self.scope), self.values
        for axis in reversed(range(len(scope))):
            first = values.take([0], axis)
            if (np.abs(values - first) <= tolerance * np.abs(first)).all():
                values = first.squeeze(axis)
                del scope[axis]
        return Factor(tuple(scope), values)


def sorted_factor(variables: Sequence[int], values: Floats) -> Factor:
    order = sorted(range(len(variables)), key=variables.__getitem__)
    return Factor(tuple(sorted(variables)), values.transpose((*order, *range(len(order), values.ndim))))


def union(scopes: Iterable[Iterable[int]]) -> Scope:
    return tuple(sorted(set().union(*scopes)))


def cells(scope: Iterable[int], sizes: Sequence[int]) -> int:
    return math.prod(sizes[v] for v in scope)
