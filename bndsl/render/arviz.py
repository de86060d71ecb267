"""Converts the sampler's chains to ArviZ's inference data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from bndsl.core.names import unused
from bndsl_compiler.ir.parameters import Axis
from bndsl_grammar.diagnostics import error

# For each variable: its name, its draws, of shape (chains, draws, *axes), and those axes. Data lacks the first two.
LabelledDraws = Iterable[tuple[str, Any, Sequence[Axis]]]


def to_arviz(sample: Callable[[], Mapping[str, LabelledDraws]]) -> Any:
    """Return ArviZ's inference data for some groups. `sample` is called only once ArviZ is known to be installed."""
    arviz, groups = _arviz(), dict(sample())
    # ArviZ gives a name the same axes in every group, but the log likelihood has only the units that LOO leaves out.
    pointwise = groups.pop(name := "log_likelihood", None)
    data = _converted(arviz, groups)
    if pointwise and arviz.__version__.startswith("0."):
        data.extend(_converted(arviz, {name: pointwise}))
    elif pointwise:
        data[name] = _converted(arviz, {name: pointwise})[name]
    return data


def _converted(arviz: ModuleType, labelled: Mapping[str, LabelledDraws]) -> Any:
    groups, dims = dict[str, dict[str, Any]](), {}
    coords: dict[str, list[str]] = {}
    for group, variables in labelled.items():
        for name, values, axes in variables:
            dimensions = _dimensions(axes)
            groups.setdefault(group, {})[name], dims[name] = values, list(dimensions)
            coords |= dimensions
    # ArviZ drops a variable that has the name of a dimension.
    taken = {"chain", "draw", *coords, *dims}
    for name in sorted(dims.keys() & {"chain", "draw", *coords}):
        dims[other := unused(name, taken)] = dims.pop(name)
        groups = {key: {other if n == name else n: x for n, x in own.items()} for key, own in groups.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Cc]hain")  # ArviZ takes many short chains for swapped axes
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, dims=dims, coords=coords)
        return arviz.from_dict(groups, dims=dims, coords=coords)


def _arviz() -> ModuleType:
    try:
        import arviz
    except ModuleNotFoundError:
        raise error("`to_arviz` needs ArviZ", hint="Install it: `pip install arviz`.") from None
    return arviz


def _dimensions(axes: Sequence[Axis]) -> dict[str, list[str]]:
    """Name each axis: `Q_dim` for the states or components of `Q`, and `Q_dim_2` for a repeat of that axis."""
    found: dict[str, list[str]] = {}
    for position, axis in enumerate(axes):
        repeats = sum(earlier.variable == axis.variable for earlier in axes[:position])
        found[f"{axis.variable}_dim" + f"_{repeats + 1}" * bool(repeats)] = list(axis.labels)
    return found
