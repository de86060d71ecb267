"""The symbol table of a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from bndsl_compiler.check.mentions import Mention
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Axis, Kind, Parameter
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error
from bndsl_grammar.spans import Span


@dataclass(eq=False, repr=False)
class GivenSteps(syntax.Node):
    """One target of `input Y[1..4]`, where other lines give `Y` a distribution."""

    target: syntax.Expression


Definition = syntax.Distribution | syntax.Logical | syntax.Decision | GivenSteps


@dataclass(eq=False, repr=False)
class Scope:
    variables: dict[str, Variable] = field(default_factory=dict)
    definitions: dict[str, list[Definition]] = field(default_factory=dict)
    formulas: dict[str, syntax.Logical] = field(default_factory=dict)  # the lines of the derived parameters
    values: dict[str, syntax.Expression] = field(default_factory=dict)
    kinds_of_priors: dict[str, Kind] = field(default_factory=dict)
    stationary: dict[str, tuple[range, Span | None]] = field(default_factory=dict)  # first steps, and their line
    unordered: set[str] = field(default_factory=set)  # variables whose states the file does not put in order
    plates_of: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of variables and utilities
    hidden_members: list[Mention] = field(default_factory=list)  # from lines such as `hidden X[3]`
    # The members that a map leaves out: its parameter, their plate, their names, and the error if a line reads one.
    left_out: list[tuple[str, str, list[str], Error]] = field(default_factory=list)
    unresolved: set[str] = field(default_factory=set)  # an error hides what these are, so their uses are not checked
    in_invalid_lines: set[str] = field(default_factory=set)  # named in a line that could not be checked

    def default_entry(self, parameter: Parameter, axis: Axis, missing: list[str], problem: Error) -> syntax.Number:
        """Return the entry of members that a map leaves out. Whether it may is known once the plates are expanded."""
        from bndsl_compiler.ir.transforms.plates import neutral_value

        if axis not in parameter.indexes or not self.variables[axis.variable].is_plate:
            raise problem
        self.left_out.append((parameter.name, axis.variable, missing, problem))
        return syntax.Number(repr(neutral_value(parameter)))

    @cached_property
    def spell_checker(self) -> SpellChecker:
        return SpellChecker([name for name, variable in self.variables.items() if not variable.auxiliary])

    @cached_property
    def owners_of_states(self) -> dict[str, str]:
        """Map each state's name to a variable that has it."""
        distinct = {id(variable.states): variable for variable in self.variables.values()}
        return {
            state: variable.name
            for variable in distinct.values()
            if not variable.is_plate
            for state in variable.states or ()
        }

    def suggest(self, word: str, otherwise: str) -> str:
        name = self.spell_checker.nearest(word)
        return f"{self.did_you_mean(name)} {otherwise}" if name else otherwise

    def did_you_mean(self, name: str) -> str:
        span = self.variables[name].span
        return f"Did you mean the variable `{name}`" + (f" (line {span.line})?" if span else "?")

    def near_miss(self, parameter: str, variable: str) -> tuple[str, str]:
        """Return the message and the hint for a parameter that may be a misspelling of a variable."""
        hint = f"{self.did_you_mean(variable)} If `{parameter}` is a parameter, rename it or give it a value."
        return f"`{parameter}` is read as a parameter, but is spelt nearly like a variable", hint
