"""Writes nodes and utilities as NumPyro sites. Every expression broadcasts over leading axes of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

from bndsl_compiler.ir.distributions import FAMILIES, UNDECIDED, InferenceRole, Link
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Distribution,
    Expression,
    Network,
    Operation,
    Ref,
    StepNumber,
    Term,
    Variable,
)
from bndsl_compiler.ir.parameters import Kind, Parameters
from bndsl_compiler.sampling.generator.text import Identifiers, array, bracketed, call, numbers, string

Shape = tuple[int, ...]

_LONGEST_WRITTEN_SUM = 12  # Python's compiler recurses over a chain of `+`


@dataclass(frozen=True)
class SiteWriter:
    network: Network
    parameters: Parameters
    identifiers: Identifiers
    whole: Callable[[Ref], str]  # the expression for a variable, at the reference's lag or step
    applies: tuple[str, Sequence[str]] | None = None  # among several cases: this one's condition, and those before it

    def node(self, name: str) -> str:
        variable = self.network.variables[name]
        cases = sorted(self.network.nodes[name], key=lambda case: case.steps is None)
        one = self._first_case(cases, variable) if cases[1:] else self._distribution(cases[0].distribution, variable)
        site = call(f"{self.identifiers.of(name)} = numpyro.sample", string(name), one, f"**given[{string(name)}]")
        if any(case.distribution.role is UNDECIDED for case in cases):
            return f"# A decision with no policy: each option is as likely, unless `data` chooses.\n{site}"
        return site

    def total(self, terms: Sequence[Term], own: Shape = ()) -> str:
        """Return a mean, logits or a utility, whose own axes have the shape `own`."""
        parts = [self._term(term, own) for term in terms]
        if not any(term.coefficient or term.parent is None or self._shape(term.parent) == own for term in terms):
            parts.append(f"jnp.zeros({own[0]})" if own else "0.0")
        if len(parts) > _LONGEST_WRITTEN_SUM:
            return bracketed("sum([", parts, "])")
        return parts[0] + "".join(f" - {part[1:]}" if part.startswith("-") else f" + {part}" for part in parts[1:])

    def _first_case(self, cases: Sequence[Case], variable: Variable) -> str:
        conditions, pairs = [self._condition(case) for case in cases], []
        for number, case in enumerate(cases):
            writer = replace(self, applies=(conditions[number], conditions[:number]))
            condition = conditions[number] if number + 1 < len(cases) else "True"
            pairs.append(call("", condition, writer._distribution(case.distribution, variable)))
        return call("first_case", *pairs)

    def _condition(self, case: Case) -> str:
        parts = [] if case.steps is None else [at_steps(case.steps)]
        for condition in case.guard:
            states = self.network.variables[condition.ref.name].states or ()
            names = (string(states[state]) for state in condition.states)
            parts.append(call("is_state", self.whole(condition.ref), string(condition.ref.name), *names))
        return " & ".join(parts) or "jnp.array(True)"

    def _distribution(self, distribution: Distribution, variable: Variable) -> str:
        own = self._shape(Ref(variable.name))
        match distribution.role:
            case InferenceRole.UNDECIDED:
                return f"dist.Categorical(jnp.ones({variable.size}) / {variable.size})"
            case InferenceRole.LINEAR_GAUSSIAN:
                mean, cov_sqrt = self.total(distribution.terms, own), self._cov_sqrt(distribution.noise, own)
                if own:
                    return call("dist.MultivariateNormal", mean, f"scale_tril={cov_sqrt}")
                return call(FAMILIES[distribution.family].numpyro, mean, cov_sqrt)
            case InferenceRole.TABLE | InferenceRole.LIKELIHOOD:
                arguments = [self._argument(argument, variable) for argument in distribution.arguments]
                arguments += [] if distribution.success else ["success=0"]
                return call(FAMILIES[distribution.family].numpyro, *arguments)
            case _:
                assert_never(distribution.role)

    def _argument(self, argument: Argument, variable: Variable) -> str:
        match argument.link:
            case Link.SOFTMAX:
                return f"logits={self.total(argument.terms, (variable.size,))}"
            case Link.LOG:
                value = call("jnp.exp", self.total(argument.terms))
            case Link.IDENTITY:
                of_states = self.network.parameters[argument.parameter].kind is Kind.PROBABILITIES
                value = self._parameter(argument.parameter, argument.indexes, (variable.size,) if of_states else ())
            case _:
                assert_never(argument.link)
        factors = [] if argument.scale == 1 else [numbers(argument.scale)]
        factors += [] if argument.factor is None else [self._factor(argument.factor)]
        return " * ".join([*factors, value])

    def _cov_sqrt(self, noise: Argument, own: Shape) -> str:
        """Return the standard deviation, or a vector's Cholesky factor. It is computed before indexing by the rows."""
        if self.network.parameters[noise.parameter].kind is not Kind.STD:
            cov_sqrt = self._parameter(noise.parameter, noise.indexes, own * 2, "cholesky" if own else "jnp.sqrt")
        else:
            cov_sqrt = self._parameter(noise.parameter, noise.indexes, own)
            cov_sqrt = f"{cov_sqrt}[..., None] * jnp.eye({own[0]})" if own else cov_sqrt
        if noise.scale != 1:
            cov_sqrt += f" * jnp.sqrt({numbers(noise.scale)})"
        if noise.factor is not None:
            cov_sqrt += f" * jnp.sqrt({self._factor(noise.factor)})" + ("[..., None, None]" if own else "")
        return cov_sqrt

    def _term(self, term: Term, own: Shape) -> str:
        factors = [] if abs(term.scale) == 1 else [numbers(abs(term.scale))]
        if term.factor is not None:
            factors.append(f"jnp.expand_dims({self._factor(term.factor)}, -1)" if own else self._factor(term.factor))
        factors += self._product(term, own)
        return ("-" if term.scale < 0 else "") + (" * ".join(factors) or "1.0")

    def _product(self, term: Term, own: Shape) -> list[str]:
        """Return the factors of coefficient · parent."""
        theirs = self._shape(term.parent) if term.parent else ()
        weights = [self._parameter(term.coefficient, term.indexes, own + theirs)] if term.coefficient else []
        if term.parent is None:
            return weights or [f"jnp.ones({size})" for size in own]
        parent = self._value(term.parent)
        if not theirs:
            return [*weights, f"{parent}[..., None]" if own else parent]
        if not weights:
            return [parent if own else f"{parent}[..., 0]"]
        return [call("jnp.matvec" if own else "jnp.vecdot", weights[0], parent)]

    def _parameter(self, name: str, indexes: Sequence[Ref], own: Shape, function: str = "") -> str:
        parameter = self.network.parameters[name]
        shape = (*(self.network.variables[index.name].size for index in indexes), *own)
        if parameter.literal:
            text = array(self.parameters[name].reshape(shape))
        else:
            text = self.identifiers.of(name) + ("" if shape == parameter.shape else f".reshape({shape})")
        text = f"{function}({text})" if function else text
        return f"{text}[{', '.join(map(self.whole, indexes))}]" if indexes else text

    def _factor(self, factor: Expression) -> str:
        """Return the factor, masked where its case does not apply, since `log(0)` would make the gradient NaN."""
        if self.applies is None:
            return self._expression(factor)
        own, earlier = self.applies
        return call(
            "jnp.where", " & ".join([own, *(f"~({other})" for other in earlier)]), self._expression(factor), "1.0"
        )

    def _expression(self, expression: Expression) -> str:
        match expression:
            case Ref():
                return self._value(expression)
            case StepNumber():
                return "t.astype(float)"
            case Operation("neg", (operand,)):
                return f"(-{self._expression(operand)})"
            case Operation(function, (operand,)):
                return f"jnp.{function}({self._expression(operand)})"
            case Operation(operator, operands):
                return "(" + f" {operator.replace('^', '**')} ".join(map(self._expression, operands)) + ")"
        return f"({numbers(expression)})" if expression < 0 else numbers(expression)

    def _value(self, ref: Ref) -> str:
        return self.whole(ref) + ("" if ref.component is None else f"[..., {ref.component}]")

    def _shape(self, ref: Ref) -> Shape:
        components = self.network.variables[ref.name].components
        return (len(components),) if components and ref.component is None else ()


def at_steps(steps: range) -> str:
    return f"(t == {steps[0]})" if len(steps) == 1 else f"(t >= {steps[0]}) & (t <= {steps[-1]})"
