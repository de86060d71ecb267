"""Writes expressions: the factors of terms and arguments, and the formulas of derived parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.network import Along, Entry, Expression, Operation, Ref, StepNumber
from bndsl_compiler.ir.parameters import Parameter
from bndsl_compiler.sampling.generator.text import call, numbers

Shape = tuple[int, ...]

_FUNCTIONS = {"logistic": "special.expit", "Phi": "special.ndtr"}  # the others have their own names in `jnp`
_PRODUCTS = {(2, 2): "jnp.matmul", (2, 1): "jnp.matvec", (1, 2): "jnp.vecmat", (1, 1): "jnp.vecdot"}


class Code(NamedTuple):
    text: str
    own: Shape = ()  # its last axes
    batched: bool = False  # whether axes of rows, or of a derived parameter's indexes, may come before those

    def widened(self, rank: int) -> str:
        """Return the text, such that it broadcasts against a value with this many axes of its own."""
        added = rank - len(self.own)
        if not (added and self.batched):
            return self.text
        return f"{self.text}[..., {', '.join(['None'] * added + [':'] * len(self.own))}]"


@dataclass(frozen=True)
class FormulaWriter:
    declared: Mapping[str, Parameter]
    parameter: Callable[[str], str]  # the text of a parameter's whole value
    value: Callable[[Ref], str] | None = None  # the text of an input
    applies: str = ""  # the condition under which the expression counts, if it does not always
    indexes: Shape = ()  # of the derived parameter whose formula this is

    def factor(self, expression: Expression) -> Code:
        """Return the factor, which is 1 where it does not count, since `log(0)` would make the gradient NaN."""
        return self._masked(self._code(expression))

    def formula(self, parameter: Parameter) -> str:
        assert parameter.formula is not None
        code, own = self._code(parameter.formula), parameter.shape[len(self.indexes) :]
        if code.own != own and code.own:
            whole = own if math.prod(code.own) > 1 else ()
            code = Code(call("reshaped", code.text, str(len(code.own)), str(whole)), whole, code.batched)
        text = code.widened(len(own))
        return text if code.own == parameter.shape else call("jnp.broadcast_to", text, str(parameter.shape))

    def _masked(self, code: Code) -> Code:
        if not self.applies:
            return code
        applies = Code(f"({self.applies})", (), True).widened(len(code.own)) if code.own else self.applies
        return Code(call("jnp.where", applies, code.text, "1.0"), code.own, True)

    def _code(self, expression: Expression) -> Code:
        match expression:
            case Ref():
                assert self.value
                return Code(self.value(expression), (), True)
            case StepNumber():
                return Code("t.astype(float)")
            case Entry():
                return self._masked(self._entry(expression))
            case Operation(operator, operands):
                return _operation(operator, [self._code(operand) for operand in operands])
        return Code(f"({numbers(expression)})" if expression < 0 else numbers(expression))

    def _entry(self, entry: Entry) -> Code:
        def place(part: int | Along | Ref) -> str:
            if isinstance(part, Ref):
                assert self.value
                return self.value(part)
            if not isinstance(part, Along):
                return str(part)
            later = len(self.indexes) - part.axis - 1
            return f"np.arange({self.indexes[part.axis]})" + (f"[:{', None' * later}]" if later else "")

        text = self.parameter(entry.parameter) + (f"[{', '.join(map(place, entry.index))}]" if entry.index else "")
        own = self.declared[entry.parameter].shape[len(entry.index) :]
        return Code(text, own, any(isinstance(part, Along) or _is_free(part) for part in entry.index))


def _is_free(part: int | Ref) -> bool:
    return isinstance(part, Ref) and isinstance(part.members[0], str)


def _operation(operator: str, operands: Sequence[Code]) -> Code:
    first, last = operands[0], operands[-1]
    batched = any(operand.batched for operand in operands)
    match operator:
        case "transpose":
            return Code(f"{first.text}.mT", first.own[::-1], batched)
        case "@":
            product = _PRODUCTS[len(first.own), len(last.own)]
            return Code(call(product, first.text, last.text), first.own[:-1] + last.own[1:], batched)
        case "solve" if len(last.own) == 1:
            return Code(call("jnp.linalg.solve", first.text, f"{last.text}[..., None]") + "[..., 0]", last.own, batched)
        case "solve" | "lyapunov":
            function = "jnp.linalg.solve" if operator == "solve" else operator
            return Code(call(function, first.text, last.text), last.own, batched)
    own = np.broadcast_shapes(*(operand.own for operand in operands))
    texts = [operand.widened(len(own)) for operand in operands]
    if operator == "list":
        return Code(call("stacked", *texts, *([f"axis={-1 - len(own)}"] if own else [])), (len(texts), *own), batched)
    if operator == "neg":
        return Code(f"(-{texts[0]})", own, batched)
    if len(texts) == 1:
        return Code(f"{function_name(operator)}({texts[0]})", own, batched)
    return Code("(" + f" {operator.replace('^', '**')} ".join(texts) + ")", own, batched)


def function_name(function: str) -> str:
    """Return what the module calls a function of the language, such as the inverse of a link."""
    return _FUNCTIONS.get(function, f"jnp.{function}")
