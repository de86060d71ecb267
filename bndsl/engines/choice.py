"""Chooses the inference method: the first engine that accepts a task does it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from bndsl.engines.forward_backward import ForwardBackward
from bndsl.engines.junction_tree import JunctionTree
from bndsl.engines.protocol import Engine, Plan, Refusal, Task, TaskKind
from bndsl.engines.quadrature import Quadrature
from bndsl_compiler.exact.static.errors import NotExact, TooLarge
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.questions import Question, Target
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error, listing


class Sampler(NamedTuple):
    """Accepts every question and computes nothing: MCMC runs later, when the step's result is verified."""

    method: str = "MCMC"
    kinds: Collection[TaskKind] = ("query", "joint", "map")
    rescues: tuple[type[Error], ...] = (NotExact, TooLarge)  # the failures of another engine's plan that it takes over

    def plan(self, network: Network, task: Task) -> Plan:
        return Plan(self.method, lambda parameters, rows: None)


NOT_RUN = "none"  # the method of a question that needs MCMC, in a run that has none
DETERMINISTIC: Sequence[Engine] = (JunctionTree(), Quadrature(), ForwardBackward())  # in order of preference
# The engines that a run may use, by the value of `--engine`.
ENGINES: Mapping[str, Sequence[Engine]] = {
    "both": (*DETERMINISTIC, Sampler()),
    "exact": (*DETERMINISTIC, Sampler(NOT_RUN, rescues=(NotExact,))),
    "mcmc": (Sampler(),),
}


def choose(network: Network, task: Task, engines: Sequence[Engine] = DETERMINISTIC) -> Plan:
    """Return the plan of the first engine that accepts the task. If all refuse, raise the first refusal's error."""
    refusal = None
    for engine in engines:
        if task.kind in engine.kinds:
            plan: Plan | Refusal | None
            try:
                plan = engine.plan(network, task)
            except TooLarge as failure:
                if not (plan := _rescue(network, task, engines, failure)):
                    raise
                refusal = Refusal(failure)
            if isinstance(plan, Plan):
                plan.refusal, plan.fallback = refusal, partial(_rescue, network, task, engines)
                return plan
            refusal = refusal or plan
    assert refusal
    raise refusal.error


def _rescue(network: Network, task: Task, engines: Sequence[Engine], failure: Error) -> Plan | None:
    """Return the sampler's plan for a question whose own is too large for memory, or turns out too imprecise."""
    sampler = engines[-1]
    if isinstance(sampler, Sampler) and task.kind in sampler.kinds and isinstance(failure, sampler.rescues):
        return sampler.plan(network, task)
    return None


def row_posteriors(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> RowMarginals:
    """Return each row's marginals given its observed cells or, in a dynamic network, given its whole sequence."""
    return choose(network, Task("predict", Question(tuple(targets)))).run(parameters, rows).value


def row_logliks(network: Network, parameters: Parameters, rows: Rows) -> RowMarginals:
    """Return each row's unweighted log likelihood, with the name and the error of the approximation, if any."""
    return choose(network, Task("score", Question(()))).run(parameters, rows).value


def describe_cost(network: Network, parameters: Parameters) -> str:
    """Return a sentence on the method and the cost of exact inference."""
    if any(variable.states == () for variable in network.variables.values()):
        return "The cost is known once data has given the variables their states."
    tied = ""
    if network.grouped:
        tied = f" That is for one {'sequence' if network.dynamic else 'row'}. Those of a table share the variables of"
        tied += f" {listing(network.groups)}, so its cost also depends on how the levels nest or cross."
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.series import describe_method

        return describe_method(network, parameters) + tied
    from bndsl_compiler.exact.static.cost import cost

    return cost(network).summary + tied
