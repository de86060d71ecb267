"""The likely size of each parameter within an expression, by dimensional analysis of the model against its data.

Summands have one size, the argument of a function such as `exp` has size 1, and a mean has the size of its variable. In
logarithms these are linear equations. So `k` in `exp(-k·hours)` comes out near 1 / hours, in whatever units.
"""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.learning.nonlinear.structure import read_parameters
from bndsl_compiler.ir.distributions import FAMILIES, Link
from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Argument, Case, Entry, Expression, Network, Operation, Ref, StepNumber
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters
from bndsl_compiler.ir.rows import Rows

_POWERS = {"mean": 1, "location": 1, "scale": 1, "low": 1, "high": 1, "variance": 2, "rate": -1}  # of the variable
_LOOSE = 0.1  # the weight of an equation that often holds only within some powers of ten
_DEFAULT = 1e-4  # the weight of a size of 1, which decides what nothing else does


def magnitudes(network: Network, supplied: Parameters, rows: Rows) -> tuple[dict[str, float], dict[str, Floats]]:
    """Return a typical absolute value for each parameter, and the values of any input from which it is subtracted."""
    system = _System(network, supplied, rows)
    for node, cases in network.nodes.items():
        for case in cases:
            system.add_case(node, case)
    equations = np.array(system.equations)
    logs = np.linalg.lstsq(equations[:, :-1], -equations[:, -1])[0]
    return {
        name: math.exp(logs[place]) for name, place in system.places.items() if isinstance(name, str)
    }, system.locations


def _log_size(values: Floats) -> float | None:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return math.log(np.median(sizes)) if sizes.size else None


class _System:
    """A log size is a vector: the weights of the unknown log sizes, and last a constant. None is the size of 0."""

    def __init__(self, network: Network, supplied: Parameters, rows: Rows) -> None:
        self._network, self._supplied, self._rows = network, supplied, rows
        read = with_sources(network.parameters, read_parameters(network))
        unknowns: list[str | Ref] = [*(name for name in network.parameters if name in read), *map(Ref, network.nodes)]
        self.places: dict[str | Ref, int] = {name: place for place, name in enumerate(unknowns)}
        self._identity = np.eye(len(unknowns) + 1)
        self._one = np.zeros(len(unknowns) + 1)
        self.equations = list(_DEFAULT * self._identity[:-1])
        self.locations: dict[str, Floats] = {}
        self._known: dict[str, Floats | None] = {}

    def add_case(self, node: str, case: Case) -> None:
        family, variable = FAMILIES[case.distribution.family], self._network.variables[node]
        own = self._one if variable.discrete or family.word == "LogNormal" else self._size(Ref(node))
        for signature, argument in zip(family.arguments, case.distribution.arguments, strict=False):
            power = 1 if variable.is_count and signature.name == "rate" else _POWERS.get(signature.name, 0)
            wanted = None if own is None else power * own
            # A noise can be far smaller than its variable, and a first step's far larger.
            self._add_argument(argument, wanted, _LOOSE ** ((signature.name == "variance") + bool(case.steps)))

    def _add_argument(self, argument: Argument, wanted: Floats | None, weight: float) -> None:
        multipliers = [argument.scale, argument.factor]
        if argument.parameter:
            squared = self._network.parameters[argument.parameter].kind is Kind.STD
            self._equate(self._product([*multipliers, *[Entry(argument.parameter)] * (1 + squared)]), wanted, weight)
        elif argument.link is not Link.IDENTITY:
            multipliers, wanted = [], self._one
        for term in argument.terms:
            parts = [term.scale, term.factor, term.parent, Entry(term.coefficient) if term.coefficient else None]
            self._equate(self._product(multipliers + parts), wanted, weight)

    def _equate(self, one: Floats | None, other: Floats | None, weight: float = 1.0) -> None:
        if one is not None and other is not None:
            self.equations.append(weight * (one - other))

    def _product(self, parts: list[Expression | None]) -> Floats | None:
        sizes = [self._size(part) for part in parts if part is not None]
        known = [size for size in sizes if size is not None]
        return sum(known, self._one) if len(known) == len(sizes) else None

    def _constant(self, values: Floats) -> Floats | None:
        return None if (size := _log_size(values)) is None else size * self._identity[-1]

    def _size(self, expression: Expression) -> Floats | None:
        match expression:
            case Operation(operator, operands):
                return self._of_operation(operator, operands)
            case Entry(name):
                if name not in self._known:
                    self._known[name] = self._of_parameter(name)
                return self._known[name]
            case Ref() | StepNumber():
                if (column := self._column(expression)) is not None:
                    return self._constant(column)
                place = self.places.get(Ref(expression.name)) if isinstance(expression, Ref) else None
                return None if place is None else self._identity[place]
        return self._constant(np.array(expression))

    def _of_parameter(self, name: str) -> Floats | None:
        parameter, value = self._network.parameters[name], self._supplied[name]
        if parameter.formula is not None:
            return self._size(parameter.formula)
        if parameter.kind.is_probability:
            return self._one
        return self._identity[self.places[name]] if np.isnan(value).any() else self._constant(value)

    def _located(self, left: Expression, right: Expression) -> Floats | None:
        """Return the input's values in a difference such as `x - midpoint`, which has the size of their spread."""
        entry, other = (left, right) if isinstance(left, Entry) else (right, left)
        if not isinstance(entry, Entry) or (column := self._column(other)) is None:
            return None
        self.locations[entry.parameter] = column
        return column

    def _column(self, expression: Expression) -> Floats | None:
        if isinstance(expression, StepNumber):
            return np.arange(1.0, np.diff(self._rows.sequence_bounds).max() + 1)
        if not isinstance(expression, Ref) or expression.name not in self._rows.columns:
            return None
        column = self._rows.columns[expression.name]
        column = column if expression.component is None else column[expression.component]
        return column[np.isfinite(column)] if np.isfinite(column).any() else None

    def _of_operation(self, operator: str, operands: tuple[Expression, ...]) -> Floats | None:
        sizes = [self._size(operand) for operand in operands]
        known = [size for size in sizes if size is not None]
        if operator == "-" and (column := self._located(*operands)) is not None:
            self._equate(sizes[0], sizes[1])
            return self._constant(column - np.median(column))
        if operator in ("+", "-", "list"):
            for size in known[1:] if operator != "list" else ():
                self._equate(size, known[0])
            return np.mean(known, axis=0) if known else None
        if operator in ("exp", "logistic", "Phi", "sin", "cos", "log"):
            self._equate(sizes[0], self._one, _LOOSE**2 if operator == "log" else 1.0)
            return self._one
        if len(known) < len(sizes):
            return None
        first, last = known[0], known[-1]
        if operator == "^" and not isinstance(operands[1], float):
            self._equate(last, self._one)
            self._equate(first, self._one, _LOOSE**2)
            return first
        exponent = operands[-1] if isinstance(operands[-1], float) else 1.0
        by_operator = {"*": first + last, "@": first + last, "/": first - last, "solve": last - first}
        return (by_operator | {"^": exponent * first, "sqrt": first / 2}).get(operator, last)
