"""The names of the methods of integration, and how much work an integral may take."""

from __future__ import annotations

from typing import NamedTuple

QUADRATURE = "adaptive quadrature"
LAPLACE = "Laplace's method with importance sampling"
PLAIN_LAPLACE = "Laplace's method"

_MOST_NODES, _FEWEST_NODES = 4_000_000, 1000
_MOST_DIMENSIONS = 3


class Effort(NamedTuple):
    """A rule is refined until its error estimate is below the `tolerance`, or it would pass about so many `nodes`."""

    nodes: int = _MOST_NODES
    tolerance: float = 1e-7
    dimensions: int = _MOST_DIMENSIONS  # beyond which importance sampling takes over
    draws: int = 2**17  # of importance sampling, if there are so many `nodes`

    @classmethod
    def shared(cls, nodes: float, rows: int) -> Effort:
        """Return the effort for each row of a table that may take so many nodes in all."""
        return cls(int(min(max(nodes / max(rows, 1), _FEWEST_NODES), _MOST_NODES)), 5e-7)

    def with_target(self) -> Effort:
        """A target's own predictor does not count towards the limit, if a product rule can afford it."""
        return self._replace(dimensions=_MOST_DIMENSIONS + (self.nodes >= 19 ** (_MOST_DIMENSIONS + 1)))

    def inner(self) -> Effort:
        """Return the effort for each node of an outer integral."""
        return self._replace(nodes=max(self.nodes // 100, _FEWEST_NODES))


def cruder(one: str, other: str) -> str:
    """Return the name that an answer takes from two methods. An empty name is that of a closed form."""
    return max(one, other, key=lambda name: (bool(name), name != QUADRATURE, name))
