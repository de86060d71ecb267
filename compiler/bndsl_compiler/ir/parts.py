"""Converts between the parameters of a plate's members, which the engines read, and the whole that users see."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters, Part


def as_written(network: Network, values: Parameters) -> tuple[Network, Parameters]:
    """Return the network before its plates were expanded, with these values in the shapes of its own parameters."""
    if not network.template:
        return network, values
    declared, found = network.written.parameters, {**joined(network, values), **network.template.literals}
    return network.written, with_derived(declared, {name: found[name] for name in declared})


def whole_names(network: Network, names: Iterable[str]) -> list[str]:
    declared = network.parameters
    parts = ((name, declared[name].part if name in declared else None) for name in names)
    return list(dict.fromkeys(part.whole.name if part else name for name, part in parts))


def joined(network: Network, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Join the arrays of members, or the arrays under each key of theirs. A member that is absent gives NaN."""
    found: dict[str, Any] = {}
    for name, value in by_name.items():
        part = network.parameters[name].part if name in network.parameters else None
        if not part:
            found[name] = value
        elif isinstance(value, Mapping):
            own = found.setdefault(part.whole.name, {})
            own |= {key: _placed(own.get(key), part, item) for key, item in value.items()}
        else:
            found[part.whole.name] = _placed(found.get(part.whole.name), part, value)
    return found


def split(network: Network, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `joined`. A member that has no number is left out, and a value of the wrong shape stays whole."""
    found, arrays = dict(by_name), {}
    for name, parameter in network.parameters.items():
        if (part := parameter.part) and (whole := part.whole.name) in by_name:
            if whole not in arrays:
                arrays[whole] = _arrays(by_name[whole], part.whole.shape)
            if (value := arrays[whole]) is None:
                continue
            found.pop(whole, None)
            own = {key: array[(*part.cut, ...)] for key, array in value.items()}
            if not all(np.isnan(array).all() for array in own.values()):
                found[name] = own.get(None, own)
    return found


def _placed(whole: Any, part: Part, value: Any) -> Any:
    whole = np.full(part.whole.shape, np.nan) if whole is None else whole
    if not part.whole.tied:
        whole[part.cut] = np.asarray(value, float)
    else:  # one part serves every member
        whole[...] = np.expand_dims(np.asarray(value, float), [at for at, m in enumerate(part.index) if m is not None])
    return whole


def _arrays(value: Any, shape: tuple[int, ...]) -> dict[Any, Any] | None:
    items = value if isinstance(value, Mapping) else {None: value}
    try:
        arrays = {key: np.asarray(item, float) for key, item in items.items() if item is not None}
    except (TypeError, ValueError, OverflowError):
        return None
    fits = all(array.squeeze().shape == tuple(size for size in shape if size != 1) for array in arrays.values())
    return {key: array.reshape(shape) for key, array in arrays.items()} if fits else None


def converted(entry: Any, convert: Any, network: Network, key: str = "") -> Any:
    """Apply `joined` or `split` to each map from the names of parameters within a step's JSON entry."""
    if not network.template:
        return entry
    if isinstance(entry, list) and key == "fits":
        return [converted(item, convert, network) for item in entry]
    if not isinstance(entry, Mapping):
        return entry
    if key == "posterior":
        return {name: converted(item, convert, network, "parameters") for name, item in entry.items()}
    if key in ("parameters", "derived", "standard_errors", "intervals", "truth"):
        return convert(network, entry)
    return entry if key else {name: converted(item, convert, network, name) for name, item in entry.items()}
