"""A greedy order for variable elimination, which takes the variable with the smallest clique table each time."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping


def elimination_order(
    scopes: Iterable[Collection[str]], sizes: Mapping[str, int], last: Collection[str] = ()
) -> dict[str, int]:
    """Return the size of each variable's clique table, in the order of elimination. A tie goes to the first seen.

    The variables in `last` come after all the others.
    """
    cliques: dict[str, set[str]] = defaultdict(set)
    for scope in scopes:
        for name in scope:
            cliques[name].update(scope)
    positions = {name: position for position, name in enumerate(cliques)}
    costs = {name: math.prod(map(sizes.__getitem__, clique)) for name, clique in cliques.items()}
    heap, order = sorted((name in last, cost, positions[name], name) for name, cost in costs.items()), {}
    while heap:
        _, cost, _, name = heapq.heappop(heap)
        if costs.get(name) != cost:  # an entry from before the clique changed
            continue
        order[name] = costs.pop(name)
        for neighbour in (clique := cliques.pop(name) - {name}):
            added = clique - cliques[neighbour]
            cliques[neighbour] |= added
            cliques[neighbour].remove(name)
            costs[neighbour] = costs[neighbour] // sizes[name] * math.prod(map(sizes.__getitem__, added))
            heapq.heappush(heap, (neighbour in last, costs[neighbour], positions[neighbour], neighbour))
    return order
