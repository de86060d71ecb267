"""The checked steps of a file, and the program that they belong to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.questions import Evidence, Question, Target
from bndsl_grammar.spans import Span


@dataclass(frozen=True, slots=True)
class TableOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # a variable, or a component such as "X.1", to its column
    by: str | None = None
    missing: tuple[str, ...] = ()
    weight: str | None = None
    time: str | None = None
    every: str | None = None  # a unit such as "month", or a number as text
    sheet: str | None = None


@dataclass(frozen=True, slots=True)
class LearnOptions:
    iterations: int = 5000
    restarts: int | None = None  # None leaves it to the engine
    tolerance: float = 1e-10


@dataclass(frozen=True, kw_only=True)
class Step:
    span: Span | None = field(default=None, compare=False)


@dataclass(frozen=True)
class DataStep(Step):
    path: str
    options: TableOptions = field(default_factory=TableOptions)


@dataclass(frozen=True)
class RandomStep(Step):
    names: tuple[str, ...] = ()  # none for every parameter that is unset


@dataclass(frozen=True)
class SimulateStep(Step):
    count: int  # of rows, or of sequences
    evidence: Evidence = ()
    length: int = 0


@dataclass(frozen=True)
class LearnStep(Step):
    options: LearnOptions = field(default_factory=LearnOptions)


@dataclass(frozen=True)
class ScoreStep(Step):
    folds: int | None = None
    target: Target | None = None


@dataclass(frozen=True)
class QueryStep(Step):
    kind: Literal["query", "joint", "map"]
    question: Question
    interval: float | None = None


@dataclass(frozen=True)
class SeriesStep(Step):
    kind: Literal["filter", "smooth", "decode", "forecast"]
    targets: tuple[Target, ...]  # variables of the dynamic network itself: `Z`, not `Z[5]`
    horizon: int = 0
    interval: float | None = None


@dataclass(frozen=True)
class SolveStep(Step):
    budget: int | None = None
    length: int = 0


@dataclass(frozen=True)
class EffectStep(Step):
    cause: Target
    question: Question  # its targets are the outcomes
    interval: float | None = None


@dataclass(frozen=True)
class RankStep(Step):
    about: Target | None  # None for `for utility`
    question: Question  # its targets are the candidates


@dataclass(frozen=True)
class SensitivityStep(Step):
    question: Question  # of one target
    state: int | None = None  # whose chance is the answer; None for a continuous target's mean or tail


@dataclass(frozen=True, eq=False)
class Program:
    network: Network
    parameters: Parameters
    steps: tuple[Step, ...]

    @property
    def undeclared(self) -> tuple[str, ...]:
        """The variables whose states must come from data. Until they do, only the data steps are checked."""
        return tuple(name for name, variable in self.network.variables.items() if variable.states == ())
