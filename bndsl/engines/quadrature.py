"""Numerical integration in a static network whose likelihood nodes have unobserved numeric parents.

This only dispatches. The rules are in `exact/quadrature/rules.py` and `importance.py`.
"""

from __future__ import annotations

from collections.abc import Collection

from bndsl.engines.protocol import Plan, Refusal, Task, TaskKind
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.ir.network import Network
from bndsl_grammar.diagnostics import error


class Quadrature:
    """Answers a question by adaptive quadrature or, beyond three linear predictors, by importance sampling."""

    kinds: Collection[TaskKind] = ("query", "joint", "map")

    def plan(self, network: Network, task: Task) -> Plan | Refusal:
        from bndsl_compiler.exact.quadrature import api

        if network.dynamic or not api.can_integrate(network, task.question, joint=task.kind != "query"):
            return Refusal(error("quadrature cannot answer this question"))
        infer = {"query": api.marginals, "joint": api.joint, "map": api.most_probable}[task.kind]
        return Plan(QUADRATURE, lambda parameters, _: infer(network, parameters, task.question))
