"""Finding the features of a model that a file format cannot represent."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bndsl.formats.file_network import Capabilities, NodeKind
from bndsl.formats.recall import forgotten_in
from bndsl_compiler.ir.distributions import FAMILIES, GIVEN, LIKELIHOOD, Support
from bndsl_compiler.ir.network import Case, Distribution, Network, Role, Utility, Variable, case_refs, term_refs
from bndsl_compiler.ir.parameters import Parameters
from bndsl_grammar.diagnostics import Diagnostic, listing


def kind_of(variable: Variable) -> NodeKind:
    if variable.role is Role.DECISION:
        return NodeKind.DECISION
    return NodeKind.DISCRETE if variable.discrete else NodeKind.CONTINUOUS


def unsupported_features(network: Network, parameters: Parameters, capabilities: Capabilities) -> Iterator[Diagnostic]:
    found: dict[str, list[Variable | Utility]] = {}
    for variable in network.variables.values():
        for feature in (
            () if variable.auxiliary else dict.fromkeys(_unsupported_in_variable(network, variable, capabilities))
        ):
            found.setdefault(feature, []).append(variable)
    for utility in network.utilities:
        refs = [ref for term in utility.terms for ref in term_refs(term)]
        if NodeKind.UTILITY not in capabilities.kinds:
            found.setdefault(NodeKind.UTILITY.value, []).append(utility)
        elif utility.dynamic or any(network.variables[ref.name].dynamic for ref in refs):
            found.setdefault("utilities in time", []).append(utility)
        elif any(not network.variables[ref.name].discrete for ref in refs):
            found.setdefault("utilities of continuous variables", []).append(utility)
    for feature, items in found.items():
        yield Diagnostic(
            f"{capabilities.title} cannot hold {feature}: {listing((i.name for i in items), most=100)}", items[0].span
        )
    if capabilities.recall and not found:
        yield from _imperfect_recall(network, capabilities)
    hint = "Give values, or learn them as you convert: `bndsl learn MODEL -o OUT`."
    if unset := [
        name for name, p in network.parameters.items() if p.formula is None and np.isnan(parameters[name]).any()
    ]:
        message = f"{capabilities.title} cannot hold parameters with no value: {listing(unset, most=100)}"
        yield Diagnostic(message, network.parameters[unset[0]].span, hint)


def _unsupported_in_variable(network: Network, variable: Variable, capabilities: Capabilities) -> Iterator[str]:
    cases = _with_links(network, variable.name)
    if kind_of(variable) not in capabilities.kinds:
        yield kind_of(variable).value
        return
    if variable.groups:
        yield "variables of a group"
    if variable.states == ():
        yield "variables whose states must come from data"
    if variable.role is Role.INPUT:
        yield "inputs, which have no distribution"
    for case in cases:
        if feature := _unsupported_distribution(case.distribution):
            yield feature
    if any(network.variables[ref.name].period for case in cases for ref in case_refs(case)):
        yield "cycles"
    if variable.components:
        yield "vectors"
    if variable.dynamic and not capabilities.time:
        yield "variables in time"
    elif variable.dynamic and kind_of(variable) is not NodeKind.DISCRETE:
        yield f"{kind_of(variable).value} in time"
    elif capabilities.time and any(
        ref.step and len(case.steps or ()) != 1 for case in cases for ref in case_refs(case)
    ):
        yield "variables that depend on a fixed step"


def _with_links(network: Network, name: str) -> list[Case]:
    """Return a variable's cases, and those of the auxiliary variables that its lines made."""
    cases = list(network.nodes.get(name, ()))
    seen = {name}
    for case in cases:
        links = {ref.name for ref in case_refs(case) if network.variables[ref.name].auxiliary} - seen
        seen |= links
        cases += [inner for link in sorted(links) for inner in network.nodes.get(link, ())]
    return cases


def _unsupported_distribution(distribution: Distribution) -> str:
    family = distribution.family
    if distribution.role is GIVEN:
        return "steps that are inputs"
    if distribution.censoring:
        return "censored variables"
    if distribution.role is not LIKELIHOOD:
        return ""
    if family == "Normal":  # with no link, it stands beside a case that is refused
        return "Gaussians with a link" if any(argument.link.value for argument in distribution.arguments) else ""
    if FAMILIES[family].support is not Support.STATES:
        return f"{FAMILIES[family].word} variables"
    if not distribution.factors and not any(term.parent for term in distribution.terms):
        return ""  # it is a table
    if family == "Within":
        return "comparisons of numbers"
    word = distribution.link.value or family
    return f"{word} nodes with continuous parents" if distribution.terms else "probabilities that vary with an input"


def _imperfect_recall(network: Network, capabilities: Capabilities) -> Iterator[Diagnostic]:
    for name, links in forgotten_in(network).items():
        message = f"{capabilities.title} cannot hold a decision that forgets: `{name}` does not see {listing(links)}"
        hint = "It implies perfect recall. If that is meant, list these too; if not, write a `.net` or `.xmlbif` file."
        yield Diagnostic(message, network.nodes[name][0].span, hint)
