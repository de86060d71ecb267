"""The checker's second pass, which turns the lines of each variable into its cases."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bndsl_compiler.check.censoring import check_censoring, require_shared_limits
from bndsl_compiler.check.coverage import Heading, by_members, by_step, check_coverage
from bndsl_compiler.check.diagnostics import Diagnostics, gather
from bndsl_compiler.check.distributions import RightSide
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.logic import Lowering
from bndsl_compiler.check.members import Bindings, cells_of, defined_members, each_member_of
from bndsl_compiler.check.mentions import defined_steps, mention, names_in
from bndsl_compiler.check.scope import Definition, GivenSteps
from bndsl_compiler.check.shapes import Shapes
from bndsl_compiler.check.states import axes_of
from bndsl_compiler.ir.distributions import LIKELIHOOD, InferenceRole
from bndsl_compiler.ir.network import Argument, Case, Condition, Distribution, Member, Ref, Variable, ref_label
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error

_GIVEN = Case(Distribution("Given", (Argument(),)))


def build_nodes(shapes: Shapes, diagnostics: Diagnostics) -> dict[str, tuple[Case, ...]]:
    """Return the cases of every variable, auxiliary ones included. A line with an error is left out."""
    scope = shapes.scope
    nodes: dict[str, tuple[Case, ...]] = {}
    builders = {name: _NodeBuilder(scope.variables[name], shapes, diagnostics) for name in scope.definitions}
    # In the order of the file, so that a parameter's first use is the first that a reader meets.
    lines = [(name, definition) for name, definitions in scope.definitions.items() for definition in definitions]
    for name, definition in sorted(lines, key=lambda line: line[1].span.start):
        if not builders[name].add(definition):
            scope.in_invalid_lines |= names_in(definition) - {name}
    for name, builder in builders.items():
        if scope.definitions[name]:
            nodes[name] = builder.finish()
            nodes |= builder.auxiliaries
            with diagnostics.collect():
                require_shared_limits(name, nodes[name], scope.variables)
    return nodes


class _NodeBuilder:
    def __init__(self, variable: Variable, shapes: Shapes, diagnostics: Diagnostics) -> None:
        self.variable, self.shapes, self.diagnostics = variable, shapes, diagnostics
        self.auxiliaries: dict[str, tuple[Case, ...]] = {}
        self._lines: list[tuple[Heading, list[Case]]] = []
        self._definitions = shapes.scope.definitions[variable.name]
        self._all_readable = variable.name not in shapes.scope.in_invalid_lines
        self._steps: dict[int, range | None] = {}
        self._members: dict[int, tuple[tuple[Condition, ...], Bindings]] = {}
        for definition in self._definitions:
            with diagnostics.collect():
                if variable.plates and (target := mention(definition.target)):
                    self._members[id(definition)] = defined_members(target, variable.plates, shapes.scope.variables)
                self._steps[id(definition)] = self._defined_steps(definition)
        self._all_readable &= len(self._steps) == len(self._definitions)
        self._own_steps = list(dict.fromkeys(steps for steps in self._steps.values() if steps))
        self._first_other_step = first_step_outside(self._own_steps)
        self._covered: dict[range | None, set[tuple[int, ...]]] = defaultdict(set)  # the members with a line there
        for key, (members, _) in self._members.items():
            if key in self._steps:
                self._covered[self._steps[key]].update(self._cells(members))

    def _cells(self, members: Sequence[Condition]) -> Iterator[tuple[int, ...]]:
        return cells_of(members, self.variable.plates, self.shapes.scope.variables)

    def _first_step(self, members: Sequence[Condition]) -> int:
        """Return the first step that some of these members take from a `[t]` line."""
        if not self._members:
            return self._first_other_step
        return first_step_outside(s for s in self._own_steps if self._covered[s].issuperset(self._cells(members)))

    def add(self, definition: Definition) -> bool:
        """Check one line, and say whether all of it could be read."""
        if id(definition) not in self._steps:
            return False
        variable, steps = self.variable, self._steps[id(definition)]
        members, bound = self._members.get(id(definition), ((), {}))
        first_step = steps.start if steps else self._first_step(members) if self._all_readable else math.inf
        line = Line(self.shapes.scope, variable.name, variable.dynamic, steps, first_step, bound=bound)
        heading, cases = None, []
        with self.diagnostics.collect():
            heading = _heading(definition, line)._replace(members=members)
        with self.diagnostics.collect(definition.span):
            cases = self._cases(definition, line)
        if heading:
            self._lines.append((heading, cases))
        return bool(heading and cases)

    def finish(self) -> tuple[Case, ...]:
        name, headings = self.variable.name, [heading for heading, _ in self._lines]
        complete = self._all_readable and len(headings) == len(self._definitions)
        variables, alike = self.shapes.scope.variables, []
        with self.diagnostics.collect():
            alike = by_members(name, headings, self.variable.plates, variables)
        for own in alike:
            for step, group in by_step(own) if len(own) > 1 or own[0].guard else ():
                with self.diagnostics.collect():
                    check_coverage(ref_label(self.variable, Ref(name, step=step)), group, variables, complete)
        if complete and all(heading.steps for heading in headings):
            hint = f"Add a line for `{name}[t]`, which holds at every step that has no line of its own."
            self.diagnostics.add(f"`{name}` has no line for step {self._first_other_step}", headings[-1].span, hint)
        elif complete and self._members and (cell := min(set(self._cells(())) - self._covered[None], default=None)):
            labels = [(variables[plate].states or ())[at] for plate, at in zip(self.variable.plates, cell, strict=True)]
            member = Member(name, (*labels, *["t"] * self.variable.dynamic)).name
            hint = f"Add one for `{ref_label(self.variable, Ref(name))}`, which holds for every member that has none."
            self.diagnostics.add(f"`{member}` has no line", headings[-1].span, hint)
        rank = {own[0].members: place for place, own in enumerate(alike)}
        ordered = sorted(
            self._lines, key=lambda line: (line[0].steps is None, rank.get(line[0].members, 0), line[0].otherwise)
        )
        roles: dict[object, set[InferenceRole]] = defaultdict(set)
        # a series may mix its members' lines, so there they all count together
        for heading, cases in ordered:
            roles[self.variable.dynamic or heading.members].update(case.distribution.role for case in cases)
        return tuple(
            Case(
                _beside(case.distribution, roles[self.variable.dynamic or heading.members]),
                guard,
                heading.steps,
                heading.span,
                heading.members,
            )
            for heading, cases in ordered
            for case in cases
            if (guard := _conjunction(heading.guard + case.guard)) is not None
        )

    def _defined_steps(self, definition: Definition) -> range | None:
        target, name = mention(definition.target), self.variable.name
        assert target
        if self.variable.dynamic and not target.indexes:
            hint = f"Write `{name}[t]`, or `{name}[1]` for the first step."
            raise error(f"`{name}` has a time index on another line, so it needs one here", target.span, hint)
        return defined_steps(target)

    def _stationary(self, definition: syntax.Distribution, line: Line) -> Case:
        """Record these steps. Their case is a placeholder until all the `[t]` lines are known."""
        name, starts = self.variable.name, self.shapes.scope.stationary
        if self._members.get(id(definition), ((),))[0]:
            hint = f"Write `{name}[{', '.join(self.variable.plates)}, 1] ~ stationary`."
            raise error("`stationary` holds for all the members of a plate, or for none", definition.span, hint)
        if not line.steps or name in starts or definition.guard or definition.otherwise or definition.censoring:
            hint = f"Write one line with no condition, such as `{name}[1] ~ stationary` or `{name}[1..2] ~ stationary`."
            raise error("`stationary` gives the first steps of a variable with time", definition.value.span, hint)
        starts[name] = line.steps, definition.span
        return _GIVEN

    def _cases(self, definition: Definition, line: Line) -> list[Case]:
        variable = self.variable
        if isinstance(definition, syntax.Decision):
            return [Case(Distribution.undecided(line.discrete_refs(_seen(definition, line), "seen by a decision")))]
        if isinstance(definition, GivenSteps):
            return [_GIVEN]
        call = definition.value
        word = call.function.text if isinstance(call, syntax.Call) else ""
        line = line._replace(counter=lambda line, call: lowering.counter(line, call))
        side = RightSide(line, self.shapes, axes_of(variable) if word == "Cat" or not variable.discrete else ())
        lowering = Lowering(side, variable, definition.span, self._own_steps, self.auxiliaries)
        if isinstance(definition, syntax.Logical):
            return lowering.logical(definition)
        censoring = check_censoring(definition.censoring, line, lowering.formula)
        if not isinstance(call, syntax.Call):
            return [self._stationary(definition, line)]
        if word == "NoisyOr":
            return lowering.noisy_or(call)
        distribution = side.distribution(call, variable, bool(censoring))
        return side.cases(replace(distribution, censoring=censoring) if censoring else distribution)


def _seen(decision: syntax.Decision, line: Line) -> Iterator[syntax.Expression]:
    """Yield what a decision sees. Of a plate that it does not repeat over itself, it sees every member."""
    for node in decision.sees:
        yield from each_member_of(node, line.bound, line.scope.variables)


def _beside(distribution: Distribution, roles: set[InferenceRole]) -> Distribution:
    """A Gaussian case cannot be integrated out if another case of its variable cannot."""
    return (
        replace(distribution, family="Normal") if distribution.family == "N" and LIKELIHOOD in roles else distribution
    )


def first_step_outside(ranges: Iterable[range]) -> int:
    first = 1
    for steps in sorted(ranges, key=lambda steps: steps.start):
        if steps.start <= first:
            first = max(first, steps.stop)
    return first


def _heading(definition: Definition, line: Line) -> Heading:
    if not isinstance(definition, syntax.Distribution) or not definition.guard:
        return Heading(line.steps, (), getattr(definition, "otherwise", False), definition.span)
    parts = [
        part
        for item in definition.guard
        for part in (item.operands if isinstance(item, syntax.Logic) and item.operator == "and" else (item,))
    ]
    conditions = gather(line.condition, parts)
    guard = _conjunction([condition for condition in conditions if line.variable(condition.ref).states])
    if guard is None:
        hint = "A comma means `and`. For any of several states, write `Q in {a, b}`."
        raise error("these conditions can never hold together", parts[-1].span, hint)
    waiting = {c.ref: c for c in conditions if not line.variable(c.ref).states}
    return Heading(line.steps, (*guard, *waiting.values()), False, definition.span)


def _conjunction(conditions: Sequence[Condition]) -> tuple[Condition, ...] | None:
    """Return one condition for each variable; None if they cannot all hold."""
    allowed: dict[Ref, tuple[int, ...]] = {}
    for condition in conditions:
        earlier = allowed.get(condition.ref)
        both = condition.states if earlier is None else tuple(sorted({*earlier} & {*condition.states}))
        if not both:
            return None
        allowed[condition.ref] = both
    return tuple(Condition(ref, states) for ref, states in allowed.items())
