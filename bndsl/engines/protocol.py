"""The protocol that every inference engine implements.

An engine first plans, from the structure of the network and of the task alone, and may refuse. A plan then runs on
parameter values, any number of times. To add a method, write a class like `JunctionTree` and list it in `choice.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error

QuestionKind = Literal["query", "joint", "map"]  # one set of evidence, on a static or unrolled network
SeriesKind = Literal["filter", "smooth", "decode", "forecast"]
TaskKind = QuestionKind | SeriesKind | Literal["predict", "score"]  # each row's marginals, or its log likelihood


class Task(NamedTuple):
    """A request to an engine. A task on a table takes its evidence from the rows, and only targets from `question`."""

    kind: TaskKind
    question: Question
    horizon: int = 0  # the number of steps to forecast


class Answer(NamedTuple):
    """The result of running a plan."""

    value: Any  # a class of `ir.results`, according to the kind of task; None if it is left to the sampler
    method: str


class Refusal(NamedTuple):
    """The reason why an engine cannot do a task, as the error to raise if no other engine can."""

    error: Error


@dataclass(slots=True)
class Plan:
    """A task that an engine has accepted."""

    method: str
    compute: Callable[[Parameters, Any], Any]  # takes the parameter values and the rows, which a question lacks
    refusal: Refusal | None = None  # from a preferred engine, if one refused
    fallback: Callable[[Error], Plan | None] | None = None  # finds another plan, if this one fails with that error

    def run(self, parameters: Parameters, rows: Rows | None = None) -> Answer:
        """Compute the answer. If the rows force an approximation, the answer names that as its method."""
        try:
            value = self.compute(parameters, rows)
        except Error as failure:
            if not (self.fallback and (other := self.fallback(failure))):
                raise
            self.refusal = Refusal(failure)
            return other.run(parameters, rows)
        return Answer(value, getattr(value, "approximate", "") or self.method)


class Engine(Protocol):
    """An inference method."""

    @property
    def kinds(self) -> Collection[TaskKind]:
        """The kinds of task that it is offered."""

    def plan(self, network: Network, task: Task) -> Plan | Refusal:
        """Accept or refuse the task, without reading any parameter value."""
