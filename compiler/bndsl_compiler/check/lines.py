"""Resolves the variables that one line reads, each at its lag or step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, TypeGuard

from bndsl_compiler.check.constants import OF_ANGLES, PI, whole_number
from bndsl_compiler.check.diagnostics import already_reported, gather, quoted
from bndsl_compiler.check.domains import check_count
from bndsl_compiler.check.members import Bindings, Index, aggregated, each_cell, resolved_members
from bndsl_compiler.check.mentions import (
    Mention,
    counts_from_t,
    is_word,
    lag_of,
    mention,
    names_in,
    numbered_steps,
    time_index,
)
from bndsl_compiler.check.scope import Scope
from bndsl_compiler.check.states import chosen_states, component_number, unexpected_time_index
from bndsl_compiler.ir import limits
from bndsl_compiler.ir.network import Condition, Ref, Role, Variable
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error

_LONGEST_SUM = 10_000


@dataclass(eq=False, repr=False)
class Resolved(syntax.Name):
    """A variable in an expression that the checker builds itself."""

    ref: Ref


class Line(NamedTuple):
    """A line that defines a variable or a utility."""

    scope: Scope
    name: str
    dynamic: bool = False
    steps: range | None = None
    first_step: float = math.inf  # from which the line must not reach back before step 1
    utility: bool = False
    in_angle: bool = False  # within `sin` or `cos`
    bound: Bindings = MappingProxyType({})
    counter: Callable[[Line, syntax.Call], Ref] | None = None  # makes a variable of a `count` that is used as a number

    @property
    def plates(self) -> tuple[str, ...]:
        """The plates that it repeats over."""
        return tuple(dict.fromkeys(plate for plate in self.bound.values() if isinstance(plate, str)))

    def each_member(self, call: syntax.Call) -> list[Line]:
        """Return this line for each member that a `count` runs over."""
        return [self._replace(bound={**self.bound, **cell}) for cell in each_cell(self.over(call))]

    def over(self, call: syntax.Call) -> dict[Index, Condition]:
        if not (over := aggregated(call, self.bound, self.scope.variables)):
            hint = f"Write it as in `{call.function.text}(Pump[i] = failed)`, with a line such as `plate i : 1..10`."
            variables = self.scope.variables
            plates = [name for name, variable in variables.items() if variable.is_plate]
            lone = sorted(name for name in names_in(call) & variables.keys() if not variables[name].plates)
            if plates and lone:
                each = f"{lone[0]}[{plates[0]}]"
                hint = f"`{lone[0]}` is one variable. For one of each member, write `{each} ~ …`, and `{each}` here."
            raise error(f"{quoted(call.span)} has no plate to run over", call.span, hint)
        return over

    def within(self, function: str) -> Line:
        return self._replace(in_angle=True) if function in OF_ANGLES else self

    def is_pi(self, node: syntax.Expression) -> bool:
        return self.in_angle and isinstance(node, syntax.Name) and node.text in PI - self.scope.variables.keys()

    def variable(self, ref: Ref) -> Variable:
        return self.scope.variables[ref.name]

    def names_variable(self, found: Mention) -> bool:
        if found.name in self.scope.unresolved:
            raise already_reported()
        return found.name in self.scope.variables

    def ref(self, found: Mention) -> Ref:
        ref = self._in_time(found)
        if not self.scope.variables[found.name].plates:
            return ref
        return replace(ref, members=resolved_members(found, self.bound, self.scope.variables))

    def _in_time(self, found: Mention) -> Ref:
        variable = self.scope.variables[found.name]
        component = None if found.component is None else component_number(variable, found.component, found.span)
        if not found.indexes and not variable.dynamic:
            return Ref(found.name, component=component)
        index = self._time(found, variable)
        if isinstance(index, syntax.Range):
            hint = f"Name one step, or add them up with `sum({found.span.text})`."
            raise error(f"{quoted(found.span)} is a range of steps, and one is needed here", found.span, hint)
        if counts_from_t(index):
            return self._at_lag(found, lag_of(index), component)
        return self._at_step(found, numbered_steps(index).start, component)

    def summed_refs(self, node: syntax.Expression) -> list[Ref]:
        """Return the references that `sum(s[t-3..t-1])` adds up."""
        found = mention(node)
        if not found or len(found.indexes) != 1 or not isinstance(found.indexes[0], syntax.Range):
            hint = "Write it as in `sum(s[t-3..t-1])`, or `sum(Flow[i])` with a line such as `plate i : 1..10`."
            raise error("`sum` takes a variable with a range of steps, or an expression with a plate", node.span, hint)
        if not self.names_variable(found):
            raise self.undefined(found)
        ends = found.indexes[0].first, found.indexes[0].last
        first, last = (self.ref(found._replace(indexes=(end,))) for end in ends)
        count = (last.step or 0) - (first.step or 0) + first.lag - last.lag + 1
        if (first.step is None) != (last.step is None) or not 1 <= count <= _LONGEST_SUM:
            hint = (
                f"Write the earlier step first, count both from `t` or both from 1, and span at most {_LONGEST_SUM:,}."
            )
            raise error(f"the steps of {quoted(found.span)} cannot be added up", found.span, hint)
        if first.step:
            return [replace(first, step=first.step + offset) for offset in range(count)]
        return [replace(first, lag=first.lag - offset) for offset in range(count)]

    def discrete_ref(self, node: syntax.Expression, use: str) -> Ref:
        if isinstance(node, Resolved):
            return node.ref
        if _is_remainder(node):
            return self._cycle(node)
        found = mention(node)
        if found is None:
            if cycle := next(filter(_is_remainder, syntax.walk(node)), None):
                hint = f"Write `{self._cycle(cycle).name}` alone. Its states are numbered from 0."
                raise error(f"{quoted(node.span)} does arithmetic on a cycle, so it cannot be {use}", node.span, hint)
            hint = "Name a discrete variable. To give one state a distribution of its own, write `Y | Q = a ~ …`."
            raise error(f"{quoted(node.span)} is not a variable, so it cannot be {use}", node.span, hint)
        if not self.names_variable(found):
            raise self.undefined(found, " : {a, b}")
        variable = self.scope.variables[found.name]
        if not variable.discrete:
            hint = "Only a discrete variable can. A continuous one enters a mean or a link, as in `w·X`."
            if variable.is_count or use != "an index":
                hint = f"Only a variable with states can. Derive one, as in `High := {node.span.text} > 0`."
            if variable.role is Role.INPUT:
                hint = f"If it has states, list them: `input {found.name} : {{a, b}}`."
            raise error(f"`{found.name}` is {variable.described}, so it cannot be {use}", node.span, hint)
        return self.ref(found)

    def discrete_refs(self, nodes: Iterable[syntax.Expression], use: str = "an index") -> tuple[Ref, ...]:
        refs: dict[Ref, None] = {}
        for node, ref in gather(lambda node: (node, self.discrete_ref(node, use)), nodes):
            if ref in refs:
                raise error(f"{quoted(node.span)} is listed twice", node.span, "List each variable once.")
            refs[ref] = None
        return tuple(refs)

    def condition(self, node: syntax.Expression) -> Condition:
        if not isinstance(node, syntax.Relation):
            hint = "Write `Q = a`, `Q != a` or `Q in {a, b}`. A table's parents go in its brackets: `Cat(T[Q])`."
            raise error(f"{quoted(node.span)} is not a condition", node.span, hint)
        ref = self.discrete_ref(node.left, "tested in a condition")
        return Condition(ref, chosen_states(self.variable(ref), node))

    def undefined(self, found: Mention, domain: str = "") -> Error:
        """Return the error for a name that must be a variable but is undefined. It is reported only once."""
        name = found.name
        self.scope.unresolved.add(name)
        hint = self.scope.suggest(
            name, f"Give `{name}` a distribution or, if it is always observed, add `input {name}{domain}`."
        )
        if owner := self.scope.owners_of_states.get(name):
            hint = f"`{name}` is a state of `{owner}`. Index by `{owner}`, or write a case: `| {owner} = {name}`."
        return error(f"no line declares or defines the variable `{name}`", found.span, hint)

    def _cycle(self, node: syntax.Product) -> Ref:
        """Return the auxiliary input that `t % 12` stands for."""
        if not self.dynamic or "t" in self.scope.variables:
            hint = f"A cycle counts the steps of a line such as `{self.name}[t] ~ …`."
            raise error(f"`t` is not the number of a step here, so {quoted(node.span)} has no meaning", node.span, hint)
        period = whole_number(node.factors[1], "the length of a cycle", least=2)
        if not is_word(node.factors[0], "t"):
            hint = f"Write `t % {period}`. Only the states' numbers differ: step 1 is then in state 1."
            raise error(f"{quoted(node.span)} is not a cycle, as only `t` can stand before `%`", node.span, hint)
        check_count(period, limits.STATES, "states", node.span)
        name, states = f"t % {period}", tuple(map(str, range(period)))
        cycle = Variable(name, states, role=Role.INPUT, auxiliary=True, dynamic=True, span=node.span, period=period)
        if not self.scope.variables.setdefault(name, cycle).period:
            raise error(f"`{name}` is also the name of a variable", node.span, "Rename the variable.")
        return Ref(name)

    def _time(self, found: Mention, variable: Variable) -> syntax.Expression:
        name = found.name
        index = time_index(found) if found.indexes else None
        if not variable.dynamic:
            raise unexpected_time_index(variable, found.span)
        if not self.dynamic and not self.utility:
            hint = f"To give `{self.name}` a value at each step, write `{self.name}[t]`."
            raise error(
                f"`{self.name}` has no time index, so it cannot depend on `{name}`, which has", found.span, hint
            )
        if index is None:
            example = f"`{name}[t]` or `{name}[t-1]`" if self.dynamic else f"`{name}[1]`"
            raise error(f"`{name}` has a value at each step, so it needs a time index", found.span, f"Write {example}.")
        return index

    def _at_lag(self, found: Mention, lag: int, component: int | None) -> Ref:
        if not self.dynamic:
            hint = f"Write `utility {self.name}[t]` to count it at every step, or name one step: `{found.name}[1]`."
            raise error(f"`t` has no meaning here, since `{self.name}` has no time index", found.span, hint)
        if lag >= self.first_step:
            early = f"{self.first_step}..{lag}" if lag > self.first_step else f"{lag}"
            message = f"at step {self.first_step}, {quoted(found.span)} reaches back before step 1"
            raise error(message, found.span, f"Give `{self.name}[{early}]` a line of its own.")
        return Ref(found.name, lag, component=component)

    def _at_step(self, found: Mention, step: int, component: int | None) -> Ref:
        if step > self.first_step and not self.utility:
            message = f"`{self.name}[{self.first_step}]` cannot depend on {quoted(found.span)}, which comes later"
            raise error(message, found.span, "A step can depend only on itself and on earlier ones.")
        if self.steps and len(self.steps) == 1 and step <= self.steps.start:
            return Ref(found.name, self.steps.start - step, component=component)
        return Ref(found.name, step=step, component=component)


def _is_remainder(node: syntax.Node) -> TypeGuard[syntax.Product]:
    return isinstance(node, syntax.Product) and node.operators == ("*", "%")
