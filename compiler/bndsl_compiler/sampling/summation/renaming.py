"""Numbers the variables and parameters of a network, so that nodes of the same form share their compiled code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from bndsl_compiler.ir.network import Argument, Entry, Network, Ref, Term
from bndsl_compiler.ir.parameters import Axis

# The fields that refer to something by name.
_NAMES = {Ref: "name", Term: "coefficient", Argument: "parameter", Entry: "parameter"}


def numbered(network: Network) -> tuple[Network, dict[str, str]]:
    """Return a static network with no utilities under names that give only positions, and the new name of each."""
    names = {name: f"x{number}" for number, name in enumerate([*network.variables, *network.parameters])}
    variables = {names[name]: replace(v, name=names[name], origin=None) for name, v in network.variables.items()}
    nodes = {names[name]: _renamed(cases, names) for name, cases in network.nodes.items()}
    parameters = {
        names[name]: replace(
            p,
            name=names[name],
            indexes=_unnamed(p.indexes),
            own_axes=_unnamed(p.own_axes),
            formula=_renamed(p.formula, names),
        )
        for name, p in network.parameters.items()
    }
    return Network(variables, nodes, parameters), names


def _renamed(part: Any, names: Mapping[str, str]) -> Any:
    if isinstance(part, tuple):
        return tuple(_renamed(item, names) for item in part)
    if not is_dataclass(part) or isinstance(part, type):
        return part
    changes = {f.name: _renamed(getattr(part, f.name), names) for f in fields(part) if f.compare}
    if (field := _NAMES.get(type(part))) and changes[field]:
        changes[field] = names[changes[field]]
    return replace(part, **changes)


def _unnamed(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(Axis("", axis.labels) for axis in axes)
