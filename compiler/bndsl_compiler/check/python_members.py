"""Reads the keys and values from Python that stand for several members of a plate, such as "Pump" or "Pump[1..3]"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from bndsl_compiler.check.expansion import member_axes
from bndsl_compiler.check.states import unknown_label
from bndsl_compiler.ir.network import Member, Network, Variable
from bndsl_compiler.ir.parameters import Axis
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, counted, error

_KEY = re.compile(r"`?(?P<name>.+?)`?(?:\[(?P<indexes>[^][]*)\])?(?P<component>\.[^.\]]+)?", re.DOTALL)


def member_keys(network: Network, key: Any) -> list[Any]:
    """Return a key for each member that the key names. Any other key stays as it is."""
    found = _read(network, key)
    return found[0] if found else [key]


def by_member(network: Network, values: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each member's key and value. A list or a dict gives each its own, where None or NaN leaves one out."""
    for key, value in values.items():
        if not (found := _read(network, key)):
            yield key, value
            continue
        keys, axes, variable = found
        is_vector = bool(variable.components) and keys[0].endswith("]")
        for one, own in zip(keys, _values(key, value, axes, variable, is_vector), strict=True):
            if own is value or not (own is None or (isinstance(own, float) and np.isnan(own))):
                yield one, own


def _read(network: Network, key: Any) -> tuple[list[str], list[Axis], Variable] | None:
    """Return the members' keys, the plates along which there are several, and their variable."""
    if not network.template or not isinstance(key, str) or key in network.variables:
        return None
    found = _KEY.fullmatch(key)
    variable = network.written.variables.get(found["name"]) if found else None
    if not (found and variable and variable.plates and not variable.auxiliary):
        return None
    texts, count = [text.strip() for text in (found["indexes"] or "").split(",") if text], len(variable.plates)
    if 0 < len(texts) < count:
        raise error(
            f"`{variable.name}` has {counted(count, 'plate')}, and `{key}` gives fewer", hint="Give one for each."
        )
    indexes = [_index(text, plate) for text, plate in zip(texts, variable.plates, strict=False)]
    try:
        axes = member_axes(variable.name, indexes, network.written)
    except Error as problem:  # there is no line to point at
        raise error(problem.diagnostics[0].message, hint=problem.diagnostics[0].hint) from None
    suffix = "".join(f"[{text}]" for text in texts[count:]) + (found["component"] or "")
    keys = [Member(variable.name, labels).name + suffix for labels in product(*(axis.labels for axis in axes))]
    several = [axis for at, axis in enumerate(axes) if not indexes or not isinstance(indexes[at], syntax.String)]
    return keys, several, variable


def _index(text: str, plate: str) -> syntax.Expression:
    first, dots, last = text.partition("..")
    if dots:
        return syntax.Range(syntax.String(first), syntax.String(last))
    return syntax.Name(text) if text == plate else syntax.String(text)


def _depth(value: Any) -> int:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.ndim
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list | tuple | np.ndarray) else 0


def _values(key: str, value: Any, axes: Sequence[Axis], variable: Variable, is_vector: bool) -> list[Any]:
    if not axes:
        return [value]
    labels = axes[0].labels
    items = [value] * len(labels)
    if hasattr(value, "iloc"):  # a pandas Series: its labels name the members, unless they only count
        value = list(value) if type(value.index).__name__ == "RangeIndex" else dict(value)
    if isinstance(value, Mapping):
        named = {str(label): item for label, item in value.items()}
        if named.keys() <= set(labels):
            items = [named.get(label) for label in labels]
        elif not named.keys() <= set(variable.states or variable.components or ()):
            raise unknown_label(min(named.keys() - set(labels)), axes[0], None, "member")
    elif _depth(value) > is_vector and len(items := list(value)) != len(labels):
        message = f"`{key}` has {counted(len(labels), 'member')}, but its value has {len(items):,}"
        raise error(message, hint="Pass a value for each, with None for one that is unknown.")
    return [own for item in items for own in _values(key, item, axes[1:], variable, is_vector)]
