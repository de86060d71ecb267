"""Reads the policies from the entry of a `solve` step."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bndsl.verification.answer import Answer
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.results import Rule
from bndsl_compiler.sampling.summation.diagrams import Policy, narrowed
from bndsl_compiler.sampling.summation.elimination import Scope, aligned
from bndsl_grammar.diagnostics import listing


def read_policies(network: Network, answer: Answer) -> dict[str, Policy]:
    """Return the policies that are given. Each has the scope of its `heeds`, and of all else that it depends on."""
    for key in ("policy", "options"):
        if any(name not in network.open_decisions for name, _ in answer[key].items()):
            raise answer[key].malformed("keyed by the names of decisions")
    policies = {}
    for name in (name for name in network.nodes if name in network.open_decisions):
        sees, options = network.parents[name], answer["options"][name]
        heeds = sees if options else ()
        if options["heeds"]:
            heeds = tuple(item.value for item in options["heeds"])
        if not all(seen in sees and heeds.count(seen) == 1 for seen in heeds):
            raise options["heeds"].malformed(f"a list of what `{name}` sees")
        if answer["policy"][name]:
            own, actions = narrowed(sees, _actions(network, name, sees, answer["policy"][name]))
        elif options["actions"]:
            own, actions = heeds, _actions(network, name, heeds, options["actions"])
        elif options:
            raise answer["policy"][name].malformed("given, since its options are")
        else:
            continue
        scope = tuple(seen for seen in sees if seen in (*heeds, *own))
        shape = (1, *(network.variables[seen].size for seen in scope))
        policies[name] = Policy(scope, np.broadcast_to(aligned(actions, own, scope), shape))
    return policies


def rules_of(policies: Mapping[str, Policy]) -> dict[str, Rule]:
    """Return the policies as rules to follow, which have no probabilities or utilities."""
    return {name: Rule(scope, actions[0], np.zeros(0), np.zeros(0)) for name, (scope, actions) in policies.items()}


def _actions(network: Network, name: str, scope: Scope, part: Answer) -> Ints:
    numbers = {state: number for number, state in enumerate(network.variables[name].states or ())}
    given = np.array(part.value, object)
    if given.shape != tuple(network.variables[seen].size for seen in scope):
        raise part.malformed(f"lists nested over the states of {listing(scope)}" if scope else "one action")
    actions = np.array([numbers.get(str(action), -1) for action in given.flat])
    if actions.min() < 0:
        raise part.malformed(f"made of the actions {listing(numbers)}")
    part.ignore()  # an action may be written as a number, and is checked as a choice
    return actions.reshape(1, *given.shape)
