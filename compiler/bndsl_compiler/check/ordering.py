"""Sort the nodes topologically, whatever the order of the lines, and report any cycles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from bndsl_compiler.check.diagnostics import Diagnostics
from bndsl_compiler.ir.graph import topological_order
from bndsl_compiler.ir.network import Case, Variable, case_refs

Nodes = Mapping[str, tuple[Case, ...]]

_LONGEST_CYCLE_SHOWN = 12


def in_order(nodes: Nodes, variables: Mapping[str, Variable], diagnostics: Diagnostics) -> Nodes:
    """Return the nodes with parents first, and ties in order of name. Each cycle is reported once."""
    parents = {name: dict(_parents_within_a_step(cases, nodes)) for name, cases in nodes.items()}

    reported = set()

    def report(cycle: list[str]) -> None:
        # Among templates it need be no cycle of their members, and among members one report serves for them all.
        span = parents[cycle[-1]][cycle[-2]].span
        if any(variables[name].plates for name in cycle) or (variables[cycle[-1]].member and span in reported):
            return
        reported.add(span)
        names = [f"`{name}`" for name in cycle[1:] if not variables[name].auxiliary]
        names.insert(0, names[-1])
        if len(names) > _LONGEST_CYCLE_SHOWN:
            names[_LONGEST_CYCLE_SHOWN - 3 : -2] = [f"{len(names) - _LONGEST_CYCLE_SHOWN + 1:,} more"]
        hint = "A variable cannot depend on itself. Remove one of these arrows"
        hint += ", or take it from the step before, with `[t-1]`." if variables[cycle[1]].dynamic else "."
        diagnostics.add(f"the network has a cycle: {' → '.join(names)}", span, hint)

    return {name: nodes[name] for name in topological_order(parents, smallest_first=True, on_cycle=report)}


def _parents_within_a_step(cases: tuple[Case, ...], nodes: Nodes) -> Iterator[tuple[str, Case]]:
    """Yield each parent in the same time step, with a case that reads it."""
    own_steps = [case.steps for case in cases if case.steps]
    for case in cases:
        for ref in case_refs(case):
            if ref.step is None:
                same_step = ref.lag == 0
            else:
                same_step = ref.step in case.steps if case.steps else all(ref.step not in own for own in own_steps)
            if same_step and ref.name in nodes:
                yield ref.name, case
