"""The cost of exact inference, found from the plan alone. It grows exponentially with the treewidth."""

from __future__ import annotations

from dataclasses import dataclass

from bndsl_compiler.exact.static.errors import TooLarge
from bndsl_compiler.exact.static.junction_tree import BYTES_FOR_A_CELL, largest_clique
from bndsl_compiler.exact.static.observation_pattern import Column, ObservationPattern
from bndsl_compiler.exact.static.plan import plan_marginals
from bndsl_compiler.ir.limits import format_bytes
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.transforms.censoring import settled
from bndsl_grammar.diagnostics import listing


@dataclass(frozen=True)
class Cost:
    """The cost of all marginals, with only the inputs and open decisions observed. Evidence can change it."""

    cells: int
    largest: tuple[str, ...]  # the variables of the largest clique
    memory: int  # bytes; where the plan does not fit, only as far as planning got
    fits: bool = True
    components: int = 1  # the most Gaussians in one mixture
    sampled: tuple[str, ...] = ()  # nodes that are exact only where their continuous parents are observed

    @property
    def summary(self) -> str:
        memory = format_bytes(self.memory)
        if not self.fits:
            return f"Exact inference is too large: it needs over {memory} to hold {listing(self.largest)} together."
        parts = [f"Exact inference holds {self.cells:,} numbers ({memory})"]
        if len(self.largest) > 1:
            parts.append(f"its largest table is over {listing(self.largest)}")
        if self.components > 1:
            parts.append(f"its largest mixture has {self.components:,} Gaussians")
        if self.sampled:
            parts.append(f"it needs the continuous parents of {listing(self.sampled)} to be given")
        return f"{'; '.join(parts)}."


def cost(network: Network) -> Cost:
    network, _ = settled(network, ())
    given = [v for name, v in network.variables.items() if name not in network.nodes or name in network.open_decisions]
    names = frozenset(variable.name for variable in given)
    always: set[str | Column] = {*names, *((v.name, c) for v in given if not v.discrete for c in range(v.size))}
    targets = tuple(Target(name, name) for name in network.nodes if name not in names)
    try:
        plans = plan_marginals(network, ObservationPattern(names, frozenset(always)), targets)
    except TooLarge as refusal:
        return Cost(refusal.cells, refusal.variables, refusal.size, fits=False)
    largest = largest_clique([outline for plan in plans for outline in plan.tree.outlines])
    return Cost(
        cells=sum(plan.cells for plan in plans),
        largest=tuple(sorted(name for name in largest.scope if not network.variables[name].auxiliary)),
        memory=max(plan.cells for plan in plans) * BYTES_FOR_A_CELL,
        components=max((block.combinations for plan in plans for block in plan.groups), default=1),
        sampled=tuple({name: None for plan in plans for name, _ in plan.must_observe}),
    )
