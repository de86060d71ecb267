"""Writes each node of a network as an equation with its numbers in place."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from bndsl.render.blocks import Bar, Block, Cell, Grid, Text, notes
from bndsl.render.distributions import probability_rows
from bndsl.render.numbers import array_text, number, probability
from bndsl_compiler.ir.distributions import TABLE, Link
from bndsl_compiler.ir.expressions import with_sources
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
    case_parameters,
    case_refs,
    expression_parameters,
    parameter_uses,
    ref_label,
)
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters, entry_label
from bndsl_compiler.ir.unread import unread_entries
from bndsl_grammar.diagnostics import counted

_MOST_LINES = 24
_MOST_ROWS = 100
_MOST_STATES = 10
_ONE_LINE = 76
_LONGEST_LINE = 96  # a longer one keeps the breaks that were written

_States = Mapping[Ref, int]


def equation_blocks(network: Network, parameters: Parameters, without: Collection[str] = ()) -> list[Block]:
    """Return every line of the model that has a named parameter, apart from those in `without`."""
    writer, blocks, shown = _Writer(network, parameters), [], set(without)
    for name, variable in network.variables.items():
        for case in network.nodes.get(name, ()):
            named = {p for p in _sources(network, case) if not network.parameters[p].literal}
            if not named - set(without) or variable.auxiliary:
                continue
            if _fits_equations(network, case):
                blocks += writer.case_blocks(variable, case)
            elif named - shown:
                blocks += writer.entry_blocks(case, named - shown)
            shown |= named
    others = [name for name, parameter in network.parameters.items() if not parameter.literal and name not in shown]
    return blocks + [Text(f"{name} = {array_text(parameters[name])}", "code") for name in others]


def written_lines(network: Network, names: Collection[str]) -> list[Block]:
    """Return the lines that depend on these parameters, as they were written, with the other cases of their steps."""
    cases: list[Case] = []
    for own in network.nodes.values():
        steps = {case.steps for case in own if not _sources(network, case).isdisjoint(names)}
        cases += [case for case in own if case.steps in steps]
    spans = sorted((case.span for case in cases if case.span), key=lambda span: span.start)
    texts = dict.fromkeys(span.text for span in spans)
    lines = (text if len(_on_one_line(text)) > _LONGEST_LINE else _on_one_line(text) for text in texts)
    return [Grid("l", (), [[part] for line in lines for part in line.splitlines()])]


def _sources(network: Network, case: Case) -> set[str]:
    names = set(case_parameters(case))
    in_formulas = any(network.parameters[name].formula is not None for name in names)
    return with_sources(network.parameters, names) if in_formulas else names


def _fits_equations(network: Network, case: Case) -> bool:
    """Return whether an equation for each combination of states says it best.

    It does not where the effects of several variables add up, or where the line has more than sums and links.
    """
    distribution = case.distribution
    parts: tuple[Term | Argument, ...] = (*distribution.terms, *distribution.arguments)
    return (
        len({frozenset(part.indexes) for part in parts if part.indexes}) <= 1
        and distribution.family in ("Cat", "Bernoulli", "N", "Poisson")
        and not distribution.censoring
        and not any(any(expression_parameters(factor)) or _is_matrix(factor) for factor in distribution.factors)
        and not any(network.parameters[name].formula is not None for name in case_parameters(case))
        and not any(network.variables[ref.name].auxiliary or ref.members for ref in case_refs(case))
    )


def _is_matrix(factor: Expression) -> bool:
    return isinstance(factor, Operation) and (factor.operator == "list" or any(map(_is_matrix, factor.operands)))


def _on_one_line(text: str) -> str:
    return " ".join(text.split()).replace("( ", "(").replace(", )", ")")


@dataclass(frozen=True)
class _Writer:
    network: Network
    parameters: Parameters

    def case_blocks(self, variable: Variable, case: Case) -> list[Block]:
        title = Text(_on_one_line(case.span.text) if case.span else variable.name, "code")
        indexes = case.distribution.indexes
        sizes = [self.network.variables[ref.name].size for ref in indexes]
        combinations = [dict(zip(indexes, s, strict=True)) for s in islice(product(*map(range, sizes)), _MOST_LINES)]
        more, uses = math.prod(sizes) - len(combinations), list(parameter_uses(case))
        combinations = [
            states
            for states in combinations
            if all(self._is_read(name, tuple(states[ref] for ref in refs)) for name, refs in uses if refs)
        ] or combinations
        if case.distribution.role is TABLE:
            grid = self._table(variable, case.distribution, combinations)
        else:
            rows = [row for states in combinations for row in self._equation_rows(variable, case, states)]
            grid = Grid("ll", (), rows)
        return [title, grid, *notes([f"`--json` has {counted(more, 'more combination')}."] if more else [])]

    def entry_blocks(self, case: Case, names: Collection[str]) -> list[Block]:
        """Return the line, and a row for each of these parameters at each combination of its own indexes."""
        rows = []
        for parameter in (parameter for name, parameter in self.network.parameters.items() if name in names):
            for cell in np.ndindex(parameter.shape[: len(parameter.indexes)]):
                if self._is_read(parameter.name, cell):
                    label = entry_label(replace(parameter, own_axes=()), cell)
                    rows.append((Text(label, "quiet"), array_text(self.parameters[parameter.name][cell])))
        more = [f"`--json` has {counted(len(rows) - _MOST_ROWS, 'more row')}."] if len(rows) > _MOST_ROWS else []
        title = [Text(_on_one_line(case.span.text), "code")] if case.span else []
        return [*title, Grid("ll", (), rows[:_MOST_ROWS]), *notes(more)]

    def _is_read(self, name: str, cell: tuple[int, ...]) -> bool:
        unread = unread_entries(self.network).get(name)
        return unread is None or not unread[cell].any()

    def _table(self, variable: Variable, distribution: Distribution, combinations: Sequence[_States]) -> Grid:
        table = distribution.table

        def probs(states: _States) -> Floats:
            value = self._at(table.parameter, table.indexes, states)
            return value if value.ndim else np.array([1 - value, value] if distribution.success else [value, 1 - value])

        own = variable.states or ()
        if not table.indexes:
            return Grid("lrl", (), probability_rows(dict(zip(own, probs({}).tolist(), strict=True))))
        rows: list[list[Cell]] = []
        for states in combinations:
            rows.append([self._condition(states)])
            for p in probs(states)[:_MOST_STATES]:
                rows[-1] += [probability(p), Bar(p, width=8 if len(own) <= 4 else 3)]
        header = [
            "",
            *(title for state in own[:_MOST_STATES] for title in (state, "")),
            "…" if len(own) > _MOST_STATES else "",
        ]
        return Grid("l" + "rl" * min(len(own), _MOST_STATES) + "l", header, rows)

    def _equation_rows(self, variable: Variable, case: Case, states: _States) -> Iterator[Sequence[Cell]]:
        parts: list[str] = []
        for argument in case.distribution.arguments:
            parts += self._argument(argument, states)
            parts[-1] += ","
        parts[0] = f"{case.distribution.family}({parts[0]}"
        parts[-1] = f"{parts[-1][:-1]})"
        lines = [f"{variable.name} ~ {parts[0]}"]
        for part in parts[1:]:
            if len(lines[-1]) + len(part) < _ONE_LINE:
                lines[-1] += f" {part}"
            else:
                lines.append(" " * (len(variable.name) + 5) + part)
        yield self._condition(states), lines[0]
        yield from (("", line) for line in lines[1:])

    def _argument(self, argument: Argument, states: _States) -> list[str]:
        """Return the argument's text, in parts between which a line may break."""
        if argument.parameter:
            return [self._parameter(argument, states)]
        parts = list(self._summands(argument.terms, states)) or ["0"]
        if argument.link is not Link.IDENTITY:
            parts[0] = f"{argument.link.value}({parts[0]}"
            parts[-1] += ")"
        if argument.factor is not None:
            parts[0] = f"{self._expression(argument.factor)}·{parts[0]}"
        if argument.scale != 1:
            parts[0] = f"{number(argument.scale)}·{parts[0]}"
        return parts

    def _summands(self, terms: Sequence[Term], states: _States) -> Iterator[str]:
        for position, term in enumerate(terms):
            value = term.scale * (self._at(term.coefficient, term.indexes, states) if term.coefficient else np.ones(()))
            negative = value.ndim == 0 and value < 0
            factors = [self._expression(part) for part in (term.factor, term.parent) if part is not None]
            if not factors or term.coefficient or abs(term.scale) != 1:
                factors.insert(0, array_text(-value if negative else value))
            minus, plus = ("- ", "+ ") if position else ("-", "")
            yield (minus if negative else plus) + "·".join(factors)

    def _parameter(self, argument: Argument, states: _States) -> str:
        value = self._at(argument.parameter, argument.indexes, states)
        if self.network.parameters[argument.parameter].kind is Kind.STD:
            if argument.factor is None:
                return f"sd = {array_text(value * math.sqrt(argument.scale))}"
            value = value**2
        value = value * argument.scale
        diagonal = value.ndim == 2 and np.array_equal(value, np.diag(np.diag(value)))
        text = f"diag({array_text(np.diag(value))})" if diagonal else array_text(value)
        return text if argument.factor is None else f"{text}·{self._expression(argument.factor)}"

    def _expression(self, expression: Expression) -> str:
        match expression:
            case Ref():
                return ref_label(self.network.variables[expression.name], expression)
            case StepNumber():
                return "t"
            case Operation(operator, (operand,)):
                return (
                    f"(-{self._expression(operand)})"
                    if operator == "neg"
                    else f"{operator}({self._expression(operand)})"
                )
            case Operation("^", (Ref() | StepNumber() as base, float() as exponent)):
                return f"{self._expression(base)}^{number(exponent)}"
            case Operation(operator, operands):
                return f"({f' {operator} '.join(map(self._expression, operands))})".replace(" * ", "·")
        assert isinstance(expression, int | float)
        return number(expression)

    def _at(self, name: str, indexes: Sequence[Ref], states: _States) -> Floats:
        return np.asarray(self.parameters[name][tuple(states[ref] for ref in indexes)])

    def _condition(self, states: _States) -> Text:
        variables = self.network.variables
        labels = (
            f"{ref_label(variables[ref.name], ref)} = {(variables[ref.name].states or ())[state]}"
            for ref, state in states.items()
        )
        return Text(", ".join(labels), "quiet")
