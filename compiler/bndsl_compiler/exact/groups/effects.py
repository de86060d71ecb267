"""Latent Gaussian group variables, the *effects*, as a linear function of independent standard normal noise.

A variance of 0 is then an ordinary value (Bates, Mächler, Bolker and Walker, 2015).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import matmul
from bndsl_compiler.exact.groups.sparse import SparsePattern
from bndsl_compiler.exact.node_scope import linear_gaussian, node_scope_of
from bndsl_compiler.exact.node_scope.linear import LinearGaussian
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.groups import Grouping
from bndsl_compiler.ir.network import Argument, Network, Ref
from bndsl_compiler.ir.parameters import Floats, Ints, Kind, Parameters
from bndsl_compiler.ir.rows import Rows


class Effects:
    """The components of the variables in `names`, stacked, at each row's levels. Parents come first.

    Their other parents must be in the rows. A last axis of rows has length 1 where nothing varies.
    """

    def __init__(self, network: Network, rows: Rows, names: Sequence[str]) -> None:
        self.rows, self.scopes = rows, {name: node_scope_of(network, name) for name in names}
        groupings = {groups: Grouping.of(rows, groups) for groups in {network.variables[n].groups for n in names}}
        self.groupings = {name: groupings[network.variables[name].groups] for name in names}
        self.places: dict[str, slice] = {}
        cliques, self.size = list[Ints](), 0  # `size` counts the noises of all the levels
        for name, grouping in self.groupings.items():
            self.places[name] = slice(len(cliques), len(cliques) + network.variables[name].size)
            for _ in range(network.variables[name].size):
                cliques.append(self.size + grouping.codes)
                self.size += grouping.size
        self.cliques = np.array(cliques, dtype=np.intp).reshape(len(cliques), rows.count)  # each row's noises

    @cached_property
    def pattern(self) -> SparsePattern:
        return SparsePattern(self.cliques, self.size)

    def place(self, ref: Ref) -> int:
        return self.places[ref.name].start + (ref.component or 0)

    def conditional(self, name: str, values: Parameters) -> LinearGaussian:
        """Return one variable's distribution given its parents, with a batch of its levels."""
        scope, reader = self.scopes[name], Reader(self.rows, self.groupings[name].first)
        return linear_gaussian(scope, values, scope.states_in(reader), reader)

    def covariance(self, name: str, values: Parameters) -> Floats:
        """Return the covariance of `conditional`. One that is simply a parameter needs no square root."""
        scope, noise = self.scopes[name], self.scopes[name].cases[0].distribution.noise
        parameter = scope.network.parameters[noise.parameter]
        plain = len(scope.cases) == 1 and noise == Argument(noise.parameter) and parameter.kind is Kind.VARIANCE
        if plain and parameter.free.size == scope.variable.size**2:
            return values[noise.parameter].reshape(1, scope.variable.size, -1)
        return (sqrt := self.conditional(name, values).cov_sqrt) @ sqrt.mT

    def by_row(self, name: str, by_level: Floats) -> Floats:
        """Turn a first axis of a variable's levels into a last axis of rows."""
        moved = by_level.transpose(*range(1, by_level.ndim), 0)
        return moved if len(by_level) == 1 else moved[..., self.groupings[name].codes]

    def means(self, values: Parameters) -> tuple[Floats, Floats]:
        """Return the means (d, rows), and the weights (d, d, rows) of each variable's departure from its own line."""
        size = len(self.cliques)
        lines = [np.zeros((1 + size, 1))] * size  # each component's mean, and then its weights
        for name, place in self.places.items():
            offset, weights, _ = (self.by_row(name, part) for part in self.conditional(name, values))
            for i, own in enumerate(range(place.start, place.stop)):
                line = np.zeros((1 + size, offset.shape[-1]))
                line[0], line[1 + own] = offset[i], 1.0
                for ref, weight in zip(self.scopes[name].continuous, weights[i], strict=True):
                    if ref.name in self.places:
                        line = line + weight * lines[self.place(ref)]
                    else:
                        line = line + np.eye(1 + size, 1) * (weight * Reader(self.rows).cells(ref))
                lines[own] = line
        stacked = np.array(np.broadcast_arrays(*lines)) if size else np.zeros((0, 1, 1))
        return stacked[:, 0], stacked[:, 1:]

    def affine(self, values: Parameters) -> tuple[Floats, Floats]:
        """Return the means (d, rows) and the loadings (d, d, rows) on the noises at `cliques`."""
        means, weights = self.means(values)
        sqrts = {name: self.by_row(name, self.conditional(name, values).cov_sqrt) for name in self.places}
        sqrt = np.zeros((*weights.shape[:2], max((own.shape[-1] for own in sqrts.values()), default=1)))
        for name, place in self.places.items():
            sqrt[place, place] = sqrts[name]
        return means, matmul(weights, sqrt)
