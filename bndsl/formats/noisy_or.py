"""Reads a `NoisyOr` back from the chain of links that the checker made of it, for a format that has such a node."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from bndsl.formats.file_network import FileNetwork, GaussianCPD, NodeDefinition, NoisyOr
from bndsl_compiler.ir.network import Argument, Condition, Distribution, Network, Ref, Variable
from bndsl_compiler.ir.parameters import Parameters

_MOST_ROWS = 1024  # up to this it is written as a table, which more tools can read


class _OtherForm(Exception):
    """The node is not a noisy-or of plain conditions and plain probabilities."""


def long_noisy_or(network: Network, parameters: Parameters, variable: Variable) -> tuple[NodeDefinition, int] | None:
    """Return a noisy-or's definition and the number of the caused state, or None if it must be written as a table."""
    if variable.dynamic or (first := network.nodes[variable.name][0].distribution).family != "Bernoulli":
        return None
    try:
        causes = list(_causes(network, parameters, variable.name, first.success))[::-1]
    except _OtherForm:
        return None
    probs: dict[Ref, list[float]] = {}
    leak = 0.0
    for condition, prob in causes:
        if condition is None:
            leak = _either(leak, prob)
        else:
            row = probs.setdefault(condition.ref, [0.0] * network.variables[condition.ref.name].size)
            for state in condition.states:
                row[state] = _either(row[state], prob)
    each_has_an_idle_state = all(0 in row for row in probs.values())  # as GeNIe requires
    if not each_has_an_idle_state or math.prod(map(len, probs.values())) <= _MOST_ROWS:
        return None
    return NodeDefinition(tuple(probs), NoisyOr(list(probs.values()), leak)), first.success


def reverse_states(diagram: FileNetwork, names: Collection[str]) -> None:
    """Put the caused state of these nodes first, as `NoisyOr` has it, and turn their children's tables to match."""
    for node in diagram.nodes.values():
        if node.name in names:
            node.states = node.states[::-1]
        for definition in node.definitions:
            axes = tuple(axis for axis, ref in enumerate(definition.parents) if ref.name in names)
            match definition.body:
                case NoisyOr(probs):
                    for axis in axes:
                        probs[axis].reverse()
                case GaussianCPD(coefficients, variance) if axes:
                    definition.body = GaussianCPD(np.flip(coefficients, axes), np.flip(variance, axes))
                case np.ndarray() as table if axes:
                    definition.body = np.flip(table, axes)


def _causes(network: Network, parameters: Parameters, name: str, on: int) -> Iterator[tuple[Condition | None, float]]:
    """Yield each cause and its probability, from the last to the first. The leak has no condition."""
    link: str | None = name
    while link:
        lines: list[tuple[Condition | None, float]] = []
        for case in network.nodes[link]:
            match case.distribution:
                case Distribution("Bernoulli", (Argument(parameter, (), 1.0, None, ()),), state) if (
                    state == on and not case.guard[1:]
                ):
                    lines.append((case.guard[0] if case.guard else None, float(parameters[parameter])))
                case _:
                    raise _OtherForm
        link, on = None, 1
        condition, prob = lines[0]
        if condition and prob == 1 and network.variables[condition.ref.name].auxiliary:
            link, lines = condition.ref.name, lines[1:]
        match lines:
            case [(None, _)]:
                yield lines[0]
            case [(Condition(ref), _), (None, 0)] if not network.variables[ref.name].auxiliary:
                yield lines[0]
            case _:
                raise _OtherForm


def _either(one: float, other: float) -> float:
    return one + other - one * other
