"""Exact inference in a static conditional linear Gaussian network, by the junction tree algorithm.

This only dispatches. `exact/static/junction_tree.py` builds the tree, and `propagation.py` there passes the messages.
"""

from __future__ import annotations

from collections.abc import Collection

from bndsl.engines.protocol import Plan, Refusal, Task, TaskKind
from bndsl_compiler.exact.static import query
from bndsl_compiler.exact.static.exactness import why_not_exact
from bndsl_compiler.ir.network import Network
from bndsl_grammar.diagnostics import error

_METHOD = "junction tree"


class JunctionTree:
    """Answers one question, or every row of a table. It refuses a question that has no closed-form answer.

    A table goes by its rows, of which only those that have no closed form are integrated.
    """

    kinds: Collection[TaskKind] = ("query", "joint", "map", "predict", "score")

    def plan(self, network: Network, task: Task) -> Plan | Refusal:
        question = task.question
        if network.dynamic:
            return Refusal(error("the junction tree needs a static or unrolled network"))
        if task.kind in ("predict", "score"):
            from bndsl_compiler.exact.quadrature.batch import row_marginals

            return Plan(_METHOD, lambda parameters, rows: row_marginals(network, parameters, rows, question.targets))
        if cause := why_not_exact(network, question, joint=task.kind == "joint"):
            return Refusal(cause)
        infer = {"query": query.marginals, "joint": query.joint, "map": query.most_probable}[task.kind]
        return Plan(_METHOD, lambda parameters, _: infer(network, parameters, question))
