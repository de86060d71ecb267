"""Inference in a dynamic network, by forward and backward recursions over time.

This only dispatches. The algorithms are in `exact/kernels`: `forward_backward.py`, `viterbi.py` and `kalman.py`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from bndsl.engines.protocol import Plan, Refusal, Task, TaskKind
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import error


class ForwardBackward:
    """Runs the forward-backward or Viterbi algorithm on discrete states, and the Kalman filter and RTS smoother on
    continuous ones. A switching model with too many histories is approximated by GPB2, and its answer says so.
    """

    kinds: Collection[TaskKind] = ("filter", "smooth", "decode", "forecast", "predict", "score")

    def plan(self, network: Network, task: Task) -> Plan | Refusal:
        if not network.dynamic:
            hint = "For a table's rows, use `predict`."
            return Refusal(error(f"`{task.kind}` needs a dynamic network, with `[t]` lines", hint=hint))
        from bndsl_compiler.exact.dynamic import series

        def compute(parameters: Parameters, rows: Rows) -> Any:
            arguments = network, parameters, rows, task.question.targets
            match task.kind:
                case "score":
                    return series.score_series(network, parameters, rows)
                case "filter":
                    return series.filter_series(*arguments)
                case "decode":
                    return series.decode_series(*arguments)
                case "forecast":
                    return series.forecast_series(*arguments, task.horizon)
            return series.smooth_series(*arguments)

        return Plan(_method(network, task.kind), compute)


def _method(network: Network, kind: TaskKind) -> str:
    if kind == "decode":
        return "Viterbi"
    hidden = {v.discrete for v in network.variables.values() if v.hidden and not v.auxiliary}
    if hidden == {False}:
        return "RTS smoother" if kind in ("smooth", "predict") else "Kalman filter"
    return "forward-backward" if kind in ("smooth", "predict") else "forward filtering"
