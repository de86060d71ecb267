"""Read the targets and the evidence that are written in a step."""

from __future__ import annotations

from collections.abc import Iterable

from bndsl_compiler.check.comparisons import is_comparison, read_comparison
from bndsl_compiler.check.constants import only_argument
from bndsl_compiler.check.diagnostics import gather, quoted
from bndsl_compiler.check.mentions import mention, numbered_steps, time_index
from bndsl_compiler.check.questions import (
    EvidenceSpec,
    Place,
    TargetSpec,
    level_evidence,
    likelihood,
    locate,
    observation,
    range_evidence,
    range_target,
)
from bndsl_compiler.check.states import axes_of, chosen_states
from bndsl_compiler.check.values import Nested, ValueReader
from bndsl_compiler.ir.network import Network, Variable
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error, outdated
from bndsl_grammar.printer import print_state
from bndsl_grammar.spans import Edit

_FORMS = "Evidence is `Q = a`, `X = 1.5`, `X > 2`, `Q in {a, b}`, `Q ~ likelihood([0.8, 0.2])` or `do(X = 1)`."


def read_place(node: syntax.Expression, network: Network) -> Place:
    found = mention(node)
    if found is None:
        hint = "Write its name. A name that begins with a digit, or has spaces or signs, goes in back quotes."
        if isinstance(node, syntax.Call | syntax.Sum | syntax.Product | syntax.Power):
            hint = f"Define it in a line of its own, as in `K := {node.span.text}`, and write `K` here."
        raise error(f"{quoted(node.span)} is not a variable", node.span, hint)
    timed = found.indexes and found.name in network.variables
    if timed and (groups := network.variables[found.name].groups):
        labels = (
            [index.span.text for index in found.indexes] if len(found.indexes) == len(groups) else "…" * len(groups)
        )
        levels = ", ".join(f"{group} = {label}" for group, label in zip(groups, labels, strict=True))
        hint = f"Give the level as evidence: `query {found.name} | {levels}`."
        raise error(f"a step does not name the level of `{found.name}` in brackets", node.span, hint)
    steps = numbered_steps(time_index(found)) if timed else None
    return locate(network, found.name, steps, found.component, node.span)


def read_target(node: syntax.Expression, network: Network) -> TargetSpec:
    if not is_comparison(node):
        return TargetSpec(read_place(node, network))
    subject, bounds = read_comparison(node)
    return range_target(read_place(subject, network), bounds)


def read_evidence(items: Iterable[syntax.Expression], network: Network) -> list[EvidenceSpec]:
    relations: list[tuple[syntax.Expression, bool]] = []
    for item in items:
        match item:
            case syntax.Call(syntax.Name("do"), (), settings) if settings:
                relations += [(setting, True) for setting in settings]
            case _:
                relations.append((item, False))
    return gather(lambda relation: _evidence_spec(*relation, network), relations)


def _evidence_spec(node: syntax.Expression, intervention: bool, network: Network) -> EvidenceSpec:
    text = " ".join(node.span.text.split())
    if is_comparison(node):
        subject, bounds = read_comparison(node)
        return range_evidence(read_place(subject, network)._replace(span=node.span), bounds, text)
    if not isinstance(node, syntax.Relation):
        raise error(f"{quoted(node.span)} is not evidence", node.span, _FORMS)
    if isinstance(node.left, syntax.Name) and (group := node.left.text) in network.plain_groups:
        name = node.right.text if isinstance(node.right, syntax.Name | syntax.String) else node.right.span.text
        if node.operator != "=" or isinstance(node.right, syntax.Set | syntax.Unknown | Nested):
            raise error(f"`{text}` does not name one level of `{group}`", node.span, f'Write `{group} = "name"`.')
        return level_evidence(group, name, intervention, node.span)
    place = read_place(node.left, network)._replace(span=node.span)
    variable, text = place.variable, f"do({text})" if intervention else text
    if not variable.discrete:
        return observation(place, _numbers(node, place), intervention, text)
    if node.operator == "~":
        if not (isinstance(node.right, syntax.Call) and node.right.function.text == "likelihood"):
            raise error(f"{quoted(node.right.span)} is not a likelihood", node.right.span, _FORMS)
        weights = only_argument(node.right)
        if not isinstance(weights, Nested):
            hint = "Write a list or a map, as in `likelihood([0.8, 0.2])`."
            raise error(f"a likelihood needs a weight for each state of `{variable.name}`", weights.span, hint)
        if variable.unordered and not isinstance(weights, syntax.Map):
            raise _needs_a_map(variable, weights)
        reader = ValueReader("the likelihood", (), axes_of(variable))
        return likelihood(place, reader.read(weights).tolist(), text)
    states = chosen_states(variable, node)
    if node.operator == "=":
        return observation(place, states[0], intervention, text)
    chosen = set(states)
    return likelihood(place, (float(state in chosen) for state in range(variable.size)), text)


def _needs_a_map(variable: Variable, weights: syntax.List | syntax.NumberList) -> Error:
    name, span, states = variable.name, weights.span, list(map(print_state, variable.states or ()))
    message = f"no line puts the states of `{name}` in order, so a list cannot be read"
    example = ", ".join(f"{state}: …" for state in states[:3] or "ab") + ", …" * (len(states) > 3)
    hint = f"Write a map, as in `likelihood({{{example}}})`, or declare the states of `{name}`."
    if not states or len(states) != len(items := weights.items):
        return error(message, span, hint)
    opening, closing = span.start + span.text.index("["), span.start + span.text.rindex("]")
    keys = (Edit(item.span.start, item.span.start, f"{state}: ") for state, item in zip(states, items, strict=True))
    edits = (Edit(opening, opening + 1, "{"), *keys, Edit(closing, closing + 1, "}"))
    return outdated(message, span, hint, "the states in sorted order", *edits)


def _numbers(node: syntax.Relation, place: Place) -> tuple[float, ...]:
    variable, value = place.variable, node.right
    name = variable.name
    if node.operator != "=":
        example = 2 if variable.is_count else 1.5
        hint = f"Give it a number, as in `{name} = {example}`, or a range, as in `{name} > 0` or `2 <= {name} <= 5`."
        raise error(f"`{name}` is {variable.described}, so {quoted(node.span)} cannot be evidence", node.span, hint)
    if isinstance(value, syntax.Name | syntax.String | syntax.Unknown):
        hint = "Give it a number, or leave it out."
        raise error(f"`{name}` is {variable.described}, so it cannot be {quoted(value.span)}", value.span, hint)
    axes = axes_of(variable) if place.component is None else ()
    if axes and variable.size > 1 and not isinstance(value, Nested):
        hint = f"Write a list of {variable.size} numbers, or give one component: `{variable.labels[0]} = …`."
        raise error(f"`{name}` is a vector, so one number cannot be its value", value.span, hint)
    return tuple(
        ValueReader(f"the value of `{place.label(name)}`", (), axes, allow_unknown=True).read(value).ravel().tolist()
    )
