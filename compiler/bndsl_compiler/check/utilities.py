"""Check the utility lines, and the steps at which each counts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from bndsl_compiler.check.coverage import Heading, by_members, by_step, check_coverage
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.lines import Line
from bndsl_compiler.check.members import defined_members
from bndsl_compiler.check.mentions import defined_steps, mention, names_in
from bndsl_compiler.check.nodes import first_step_outside
from bndsl_compiler.check.products import Products
from bndsl_compiler.check.shapes import Shapes
from bndsl_compiler.ir.network import Condition, Network, Utility, term_refs
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error


def build_utilities(
    tree: syntax.File, shapes: Shapes, horizon: int | None, diagnostics: Diagnostics
) -> tuple[Utility, ...]:
    """Check every utility line. One that has an error is kept without its terms."""
    utilities: list[Utility] = []
    headings = defaultdict(list)
    for statement in tree.statements:
        if isinstance(statement, syntax.Utility):
            utility = Utility("", (), span=statement.span)
            with diagnostics.collect(statement.span):
                line, members = _utility_line(statement, shapes)
                headings[line.name].append(Heading(line.steps, (), False, statement.span, members))
                terms = (products := Products(line, shapes)).terms(statement.value)
                if products.factors.refs:
                    hint = "Give the expression a variable of its own, with `:=`."
                    raise error("in a utility, an indexed parameter cannot share a function with an input", hint=hint)
                utility = Utility(
                    line.name,
                    terms,
                    line.dynamic,
                    line.steps,
                    statement.span,
                    shapes.scope.plates_of.get(line.name, ()),
                    members,
                )
                with diagnostics.collect(statement.target.span):
                    _check_within_horizon(utility, horizon)
            if not utility.terms:
                shapes.scope.in_invalid_lines |= names_in(statement)
            utilities.append(utility)
    for name, lines in headings.items():
        alike = []
        with diagnostics.collect():
            alike = by_members(name, lines, shapes.scope.plates_of.get(name, ()), shapes.scope.variables)
        for _, group in (group for own in alike for group in by_step(own)):
            with diagnostics.collect():
                check_coverage(name, group, {}, complete=False)
    for utility in utilities:
        if utility.dynamic and not utility.steps:
            with diagnostics.collect(utility.span):
                _check_first_steps(utility, [heading.steps for heading in headings[utility.name] if heading.steps])
    # A line for fewer members comes first, and so overrides.
    return tuple(
        sorted(utilities, key=lambda one: (-len(one.members), math.prod(len(own.states) for own in one.members)))
    )


def decision_length(network: Network, keyword: str, chosen: int = 0) -> int:
    """Return how many steps of a decision model count: `chosen`, or else the horizon. A static model has 0."""
    if not network.utilities:
        hint = "Add a line such as `utility Profit = payoff[Drill, Oil]`."
        raise error(f"`{keyword}` needs a utility to maximise", hint=hint)
    if not network.dynamic:
        return 0
    if not (length := chosen or network.horizon):
        hint = "Add a line such as `horizon 4`."
        raise error(f"`{keyword}` needs the number of steps of a dynamic network", hint=hint)
    if length != network.horizon:
        for utility in network.utilities:
            _check_within_horizon(utility, length)
    return length


def _utility_line(statement: syntax.Utility, shapes: Shapes) -> tuple[Line, tuple[Condition, ...]]:
    target, scope = mention(statement.target), shapes.scope
    if target is None or target.component is not None:
        span = statement.target.span
        raise error(f"{quoted(span)} is not a name for a utility", span, "Write it as in `utility Profit = …`.")
    if target.name in scope.variables:
        raise error(f"`{target.name}` is a variable already", target.span, "Give the utility a name of its own.")
    if target.indexes and not scope.unresolved and not any(variable.dynamic for variable in scope.variables.values()):
        hint = f"Write `utility {target.name}`; its indexes go on the right, as in `payoff[A, B]`."
        raise error(f"`{target.name}` has an index, but no variable changes with time", target.span, hint)
    steps = defined_steps(target)
    members, bound = defined_members(target, scope.plates_of.get(target.name, ()), scope.variables)
    first_step = steps.start if steps else math.inf
    return Line(scope, target.name, bool(target.indexes), steps, first_step, utility=True, bound=bound), members


def _check_within_horizon(utility: Utility, horizon: int | None) -> None:
    """Refuse a utility that lies wholly past the horizon, since it would silently count for nothing."""
    steps = [ref.step or ref.lag + 1 for term in utility.terms for ref in term_refs(term)]
    needed = max([utility.steps.start if utility.steps else 1, *steps])
    if horizon and needed > horizon:
        hint = f"Write `horizon {needed}`, or use an earlier step."
        raise error(f"the utility `{utility.name}` needs step {needed}, but the horizon is {horizon}", hint=hint)


def _check_first_steps(utility: Utility, own_steps: Sequence[range]) -> None:
    """Refuse a `[t]` line of which only some terms reach back before step 1, since the others would be lost."""
    lags = [max((ref.lag for ref in term_refs(term)), default=0) for term in utility.terms]
    step = first_step_outside([range(1, min(lags) + 1), *own_steps])
    if step <= max(lags):
        steps = f"{step}..{max(lags)}" if step < max(lags) else f"{step}"
        hint = f"Give `utility {utility.name}[{steps}]` a line of its own, or make those terms a utility of their own."
        raise error(f"at step {step}, some terms of `{utility.name}` reach back before step 1", hint=hint)
