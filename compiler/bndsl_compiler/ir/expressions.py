"""Evaluates expressions, and with them the map from the free parameters to the derived ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from bndsl_compiler.ir.network import Along, Entry, Expression, Operation, Ref, StepNumber, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Parameter, Parameters

Leaf = Callable[[Ref | StepNumber], Floats]


def evaluate(expression: Expression, parameters: Parameters, leaf: Leaf | None = None) -> Floats:
    """Evaluate a factor, with the shape (*own axes, rows or 1). `leaf` reads an input or the step number, (rows,)."""
    return _Evaluation(parameters, leaf, np.zeros((0, 1), dtype=int))(expression)


def with_derived(declared: Mapping[str, Parameter], parameters: Parameters, sets: int | None = None) -> Parameters:
    """Return the values with each derived parameter recomputed. It is NaN where it reads a value that is unset.

    With `sets`, every value has a first axis of that length, over as many sets of values.
    """
    derived = [parameter for parameter in declared.values() if parameter.formula is not None]
    values = dict(parameters) if derived else parameters
    lead = () if sets is None else (sets,)
    for parameter in derived:
        assert parameter.formula is not None and isinstance(values, dict)
        indexes, own = lead + parameter.shape[: len(parameter.indexes)], parameter.shape[len(parameter.indexes) :]
        cells = np.indices(indexes).reshape(len(indexes), math.prod(indexes))
        found = _rows_first(_Evaluation(values, None, cells, len(lead))(parameter.formula))
        found = found.reshape(len(found), *(own if found[0].size > 1 else [1] * len(own)))
        values[parameter.name] = np.broadcast_to(found, (cells.shape[1], *own)).reshape(indexes + own)
    return values


def entries(expression: Expression) -> Iterator[Entry]:
    if isinstance(expression, Entry):
        yield expression
    elif isinstance(expression, Operation):
        for operand in expression.operands:
            yield from entries(operand)


def rewritten(expression: Expression, change: Callable[[Entry], Expression]) -> Expression:
    """Return the expression with each of its parameters changed."""
    if isinstance(expression, Operation):
        return Operation(expression.operator, tuple(rewritten(operand, change) for operand in expression.operands))
    return change(expression) if isinstance(expression, Entry) else expression


def with_sources(declared: Mapping[str, Parameter], names: Iterable[str]) -> set[str]:
    """Return these parameters, and every one from which any of them is derived."""
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += expression_parameters(declared[name].formula) if name in declared else ()
    return found


class _Evaluation:
    """The last axis of every array runs over the rows, or over the `cells` (indexes, cells) of a derived parameter."""

    def __init__(self, parameters: Parameters, leaf: Leaf | None, cells: np.ndarray, lead: int = 0) -> None:
        self._parameters, self._leaf = parameters, leaf
        self._sets, self._cells = list(cells[:lead]), cells[lead:]

    @np.errstate(all="ignore")
    def __call__(self, expression: Expression) -> Floats:
        return self._value(expression)

    def _value(self, expression: Expression) -> Floats:
        match expression:
            case Operation(operator, operands):
                return OPERATORS[operator](*map(self._value, operands))
            case Entry(name, index):
                places = [self._cells[part.axis] if isinstance(part, Along) else np.array([part]) for part in index]
                values = np.asarray(self._parameters[name])
                return _rows_last(values[*self._sets, *places]) if self._sets or places else values[..., None]
            case Ref() | StepNumber():
                assert self._leaf
                return self._leaf(expression)
        return np.array([expression], dtype=float)


def _rows_first(values: Floats) -> Floats:
    return values.transpose(-1, *range(values.ndim - 1))


def _rows_last(values: Floats) -> Floats:
    return values.transpose(*range(1, values.ndim), 0)


def _on_matrices(function: Callable[[Floats, Floats], Floats]) -> Callable[[Floats, Floats], Floats]:
    """Apply a function of two stacks of matrices. A vector is a row on the left, and a column on the right."""

    def applied(left: Floats, right: Floats) -> Floats:
        left, right = _rows_first(left), _rows_first(right)
        found = function(left[:, None] if left.ndim == 2 else left, right[..., None] if right.ndim == 2 else right)
        added = tuple(axis for axis, operand in ((1, left), (2, right)) if operand.ndim == 2)
        return _rows_last(found.squeeze(added))

    return applied


def _solve(matrices: Floats, right: Floats) -> Floats:
    try:
        return np.asarray(np.linalg.solve(matrices, right))
    except np.linalg.LinAlgError:
        return np.nan * (matrices @ right)


def _lyapunov(transitions: Floats, noises: Floats) -> Floats:
    """Solve P = A·P·Aᵀ + Q by doubling (Smith, 1968). The result is NaN unless A is stable."""
    for _ in range(60):
        noises, transitions = noises + transitions @ noises @ transitions.mT, transitions @ transitions
        if (settled := np.abs(transitions).max(axis=(1, 2), keepdims=True) < 1e-100).all():
            break
    return np.where(settled, noises, np.nan)


def _normal_cdf(values: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(values)


# Each also takes complex numbers, which is how learning differentiates them.
OPERATORS: Mapping[str, Callable[..., Floats]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "neg": np.negative,
    "abs": lambda values: values * np.sign(values.real),
    "cos": np.cos,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "logistic": lambda values: 1 / (1 + np.exp(-values)),
    "Phi": _normal_cdf,
    "list": lambda *operands: np.stack(np.broadcast_arrays(*operands)),
    "transpose": lambda matrices: matrices.swapaxes(0, 1),
    "@": _on_matrices(np.matmul),
    "solve": _on_matrices(_solve),
    "lyapunov": _on_matrices(_lyapunov),
}
