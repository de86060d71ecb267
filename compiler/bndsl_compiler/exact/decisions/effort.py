"""The search's budget. It counts work rather than time, so that one model always gives one answer."""

from __future__ import annotations

from dataclasses import dataclass

# Seconds on one ordinary core.
_DEFAULT_WORK = 60.0
_FOR_A_CALL = 4e-6
_FOR_A_CELL = 2.5e-9


@dataclass
class Effort:
    most_nodes: int | None  # None allows about a minute's work
    nodes: int = 0
    work: float = 0.0

    def spend(self, calls: int, cells: int, nodes: int = 0) -> None:
        self.work += calls * _FOR_A_CALL + cells * _FOR_A_CELL
        self.nodes += nodes

    @property
    def used(self) -> float:
        """The fraction of the budget that is gone."""
        return self.work / _DEFAULT_WORK if self.most_nodes is None else self.nodes / max(self.most_nodes, 1)

    @property
    def may_analyse(self) -> bool:
        """Whether there is time to look further for structure in the graph."""
        return self.work < _DEFAULT_WORK / 12

    @property
    def may_improve(self) -> bool:
        """Whether more local updates are in order. They visit no nodes, so they have a share of the work."""
        return self.work < _DEFAULT_WORK / 3

    def affordable(self, nodes: int) -> int:
        return nodes if self.most_nodes is None else min(nodes, self.most_nodes - self.nodes)
