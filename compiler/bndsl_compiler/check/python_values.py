"""Read targets and evidence that come from Python. They pass the same checks as those of a step."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any, cast

import numpy as np

from bndsl_compiler.check.comparisons import Bounds, read_comparison
from bndsl_compiler.check.python_members import by_member, member_keys
from bndsl_compiler.check.questions import (
    EvidenceSpec,
    Place,
    TargetSpec,
    level_evidence,
    likelihood,
    locate,
    observation,
    plain_targets,
    range_evidence,
    range_target,
)
from bndsl_compiler.check.states import axes_of, state_number, unknown_label
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.parameters import Axis
from bndsl_compiler.ir.questions import Target
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error, listing

Values = Mapping[str, Any] | None

_BOUND = r"\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*"
_RANGE = re.compile(rf"(?:{_BOUND}([<>]=?))?(.*?)(?:([<>]=?){_BOUND})?", re.DOTALL)
_STEP = re.compile(r"(.*)\[([1-9][0-9]{0,14})(?:\.\.([1-9][0-9]{0,14}))?\](.*)")
_TRUTH_STATES = {True: ("true", "yes", "1"), False: ("false", "no", "0")}


def targets_from_names(network: Network, names: Iterable[str] | None, kind: str = "predict") -> tuple[Target, ...]:
    """Return the targets of "predict", "score" or a series step. With no names, a series step has its defaults."""
    return plain_targets(network, kind, target_specs_from_names(network, names))


def target_specs_from_names(network: Network, names: Iterable[str] | None) -> list[TargetSpec]:
    if names is None:
        return []
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return [spec for name in cast(Any, names if several else [names]) for spec in _target_specs(network, name)]


def evidence_from_values(network: Network, evidence: Values, do: Values = None) -> list[EvidenceSpec]:
    given = []
    for values, intervention in ((evidence, False), (do, True)):
        if values is not None:
            if not hasattr(values, "items"):
                raise error("evidence must map names to values", None, 'Pass a dict, such as `{"Rain": "yes"}`.')
            given += [_evidence_spec(network, key, value, intervention) for key, value in by_member(network, values)]
    return given


def state_from_value(variable: Variable, value: object) -> int:
    """Return the number of a state that is passed as text, as an integer or as a truth value."""
    states = variable.states or ()
    if (value is None or _is_nan(value)) and str(value) not in states:
        raise error(f"`{variable.name}` needs a state, not {value!r}", None, "To say that it is unknown, leave it out.")
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool):
        lowered = [state.lower() for state in states]
        value = next((states[lowered.index(word)] for word in _TRUTH_STATES[value] if word in lowered), value)
        if isinstance(value, bool) and states:
            hint = f"Name the state that is meant: {listing(states, 'or')}."
            raise error(f"`{value}` is not a state of `{variable.name}`", None, hint)
    elif isinstance(value, float) and value.is_integer() and str(value) not in states:
        value = int(value)
    return state_number(variable, unicodedata.normalize("NFC", str(value)), None)


def _target_specs(network: Network, key: str) -> list[TargetSpec]:
    if isinstance(key, str) and key not in network.variables and (found := _range(key)):
        return [range_target(_place(network, one), found[1]) for one in member_keys(network, found[0])]
    return [TargetSpec(_place(network, one)) for one in member_keys(network, key)]


def _range(text: str) -> tuple[str, Bounds] | None:
    """Split text such as "9 < X < 12" or "> 2" into its subject and its bounds."""
    found = _RANGE.fullmatch(text) if "<" in text or ">" in text else None
    if not found or not (found[2] or found[4]):
        return None
    first, before, name, after, last = found.groups()
    subject = syntax.Name(name.strip())
    node: syntax.Expression = syntax.Chain((syntax.Number(first), subject, syntax.Number(last)), (before, after))
    if not after:
        node = syntax.Relation(syntax.Number(first), before, subject)
    elif not before:
        node = syntax.Relation(subject, after, syntax.Number(last))
    try:
        return subject.text, read_comparison(node)[1]
    except Error as problem:  # there is no line to point at
        raise error(f"`{text}` is not a range of numbers", hint=problem.diagnostics[0].hint) from None


def _place(network: Network, key: str) -> Place:
    """Read a key such as "X.1" or "Z[2..4]". The name of a variable or a component wins over a reading as a step."""
    variable = network.variables.get(key)
    if variable and not variable.auxiliary:
        return Place(variable)
    if not isinstance(key, str):
        raise error(f"{key!r} is not the name of a variable", None, 'Pass names as text, such as "X" or "Z[5]".')
    key = unicodedata.normalize("NFC", key)
    if key in network.variables:
        return locate(network, key, None, None, None)
    name, steps = key.replace("`", ""), None
    vector, _, component = name.rpartition(".")
    if vector in network.variables and component in (network.variables[vector].components or ()):
        return locate(network, vector, None, component, None)
    found = None if name in network.variables else _STEP.fullmatch(key)
    if found and (steps := range(int(found[2]), int(found[3] or found[2]) + 1)):
        name = (found[1] + found[4]).replace("`", "")
    if name not in network.variables:
        for point in re.finditer(r"\.", name):
            if name[: point.start()] in network.variables:
                return locate(network, name[: point.start()], steps, name[point.end() :], None)
    return locate(network, name, steps, None, None)


def _evidence_spec(network: Network, key: str, value: Any, intervention: bool) -> EvidenceSpec:
    if key in network.plain_groups:
        if value is None or _is_nan(value) or _is_collection(value):
            raise error(f"`{key}` needs one level, not {value!r}", None, "To ask about a new level, leave it out.")
        whole = isinstance(value, float | np.floating) and float(value).is_integer()
        return level_evidence(key, str(int(value) if whole else value), intervention)
    place = _place(network, key)
    variable = place.variable
    states = variable.states
    if states is None and isinstance(value, str) and (found := _range(value)) and not intervention:
        subject, bounds = found
        if subject not in ("", key):
            raise error(f"`{value}` is not a range of `{key}`", hint=f'Write it as in "> 2" or "9 < {key} < 12".')
        return range_evidence(place, bounds, bounds.before + key + bounds.after)
    if states is None:
        numbers = _numbers(place, key, value)
        text = f"{key} = {numbers[0] if len(numbers) == 1 else list(numbers)}"
        return observation(place, numbers, intervention, f"do({text})" if intervention else text)
    if variable.counts and isinstance(value, str) and (found := _range(value)):
        value = {state for state in states if found[1].range.contains(np.array(float(state)))}
    if type(value) is str and value in states:
        state = states.index(value)
    elif _is_collection(value):
        if intervention:
            raise error(f"`do` sets `{key}` to one state", None, f"Give one of {listing(states, 'or')}.")
        return _likelihood(place, key, value)
    else:
        state, value = state_from_value(variable, value), str(value)
    return observation(place, state, intervention, f"do({key} = {value})" if intervention else f"{key} = {value}")


def _likelihood(place: Place, key: str, value: Collection[Any]) -> EvidenceSpec:
    variable = place.variable
    if isinstance(value, Mapping):
        weights = {state_from_value(variable, state): _number(key, weight) for state, weight in value.items()}
        if missing := [state for number, state in enumerate(variable.states or ()) if number not in weights]:
            hint = "Give every state a weight; 0 rules it out."
            raise error(f"the likelihood of `{key}` has no entry for {listing(missing)}", None, hint)
        ordered = [weights[number] for number in range(variable.size)]
        return likelihood(place, ordered, f"{key} ~ likelihood({ordered})")
    if not isinstance(value, set | frozenset):
        hint = "Pass one state, a set for any of several states, or a dict from each state to its weight."
        raise error(f"a sequence cannot be the value of `{key}`, which is discrete", None, hint)
    chosen = {state_from_value(variable, state) for state in value}
    text = f"{key} in {{{', '.join(sorted(map(str, value)))}}}"
    return likelihood(place, (float(state in chosen) for state in range(variable.size)), text)


def _numbers(place: Place, key: str, value: Any) -> tuple[float, ...]:
    """Read a continuous value. None or NaN marks a missing component of a vector."""
    axes = axes_of(place.variable) if place.component is None else ()
    if not axes or (isinstance(value, Real) and place.variable.size == 1):
        return (_number(key, value),)
    # A pandas Series is no Mapping, but its labels count too.
    labelled = isinstance(value, Mapping) or (
        hasattr(value, "keys") and any(isinstance(label, str) for label in value.index)
    )
    items = _in_order(value, axes[0]) if labelled else value
    listed = _is_collection(items) and not isinstance(items, set | frozenset)
    if not listed or len(items) != place.variable.size:
        hint = f"Pass a list with a number for each of {listing(axes[0].labels)}."
        raise error(f"`{key}` is a vector of {place.variable.size}, so it cannot be {value!r}", None, hint)
    return tuple(math.nan if item is None or _is_nan(item) else _number(key, item) for item in items)


def _in_order(value: Mapping[Any, Any], axis: Axis) -> list[Any]:
    named = {str(label).removeprefix(f"{axis.variable}."): item for label, item in value.items()}
    if strays := named.keys() - set(axis.labels):
        raise unknown_label(min(strays), axis, None, "component")
    return [named.get(label) for label in axis.labels]


def _is_collection(value: Any) -> bool:
    is_array_of_no_axis = hasattr(value, "ndim") and value.ndim == 0
    return isinstance(value, Collection) and not isinstance(value, str | bytes) and not is_array_of_no_axis


def _is_nan(item: object) -> bool:
    return isinstance(item, float | np.floating) and math.isnan(item)


def _number(key: str, value: Any) -> float:
    try:
        plain = isinstance(value, float) or not (isinstance(value, str | bytes | complex) or _is_collection(value))
        number = float(value) if plain else math.nan
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise error(f"`{key}` needs a finite number, not {value!r}", None, "To say that it is unknown, leave it out.")
    return number
