"""Detecting misspelt or undeclared variables, which would otherwise be read as parameters."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from bndsl_compiler.check.diagnostics import Diagnostics
from bndsl_compiler.check.lone_parameters import LoneParameters
from bndsl_compiler.check.scope import Definition, Scope
from bndsl_compiler.check.shapes import Shapes
from bndsl_compiler.check.terms import sums_of
from bndsl_compiler.ir.network import Member, Network, Term
from bndsl_compiler.ir.parameters import Parameter
from bndsl_grammar import syntax


def check_spelling(
    tree: syntax.File,
    network: Network,
    described: Collection[str],
    unused_columns: Collection[str],
    shapes: Shapes,
    diagnostics: Diagnostics,
) -> None:
    """Report suspect parameters. Those in `described` have a value, a constraint or a prior, so they are meant."""
    parameters, scope = network.parameters, shapes.scope
    suspects = {
        name for name, p in parameters.items() if not (p.literal or name in described or name in scope.formulas)
    }
    unused_columns = {
        *unused_columns,
        *(name for name in suspects if _first_column(parameters[name], scope) in unused_columns),
    }
    for name in suspects.intersection(unused_columns):
        hint = f"To use the column, add `input {name}`. If `{name}` is meant as a parameter, rename it."
        diagnostics.add(
            f"`{name}` is read as a parameter, but the data has a column of that name", parameters[name].span, hint
        )
    suspects.difference_update(unused_columns)
    for total in sums_of(network):
        intercepts = _intercepts(total.terms, parameters)
        has_free_cuts = total.cuts and parameters[total.cuts].free.all()
        for term in intercepts if has_free_cuts else ():
            if (name := term.coefficient or "") and not term.indexes and parameters[name].any_free:
                message = f"the cuts are the intercept of `{total.owner}`, so `{name}` is a second one"
                hint = scope.suggest(name, f"Remove it. If `{name}` is a column of the data, add `input {name}`.")
                diagnostics.add(message, term.span, hint)
                suspects.discard(name)
        bare = [term for term in intercepts if term.coefficient in suspects and not term.indexes]
        plated = [term for term in intercepts if term.coefficient in suspects and _plates(term, scope)]
        diagnostic = _near_a_variable(bare + plated, total.owner, scope) or _second_intercept(
            bare, intercepts, total.owner, scope
        )
        if diagnostic:
            term, message, hint = diagnostic
            diagnostics.add(message, term.span, hint)
            suspects.remove(str(term.coefficient))
    if shapes.has_formulas:
        lines = [line for line in tree.statements if isinstance(line, Definition | syntax.Utility)]
        LoneParameters(lines, network, suspects, shapes, diagnostics).check()


def _plates(term: Term, scope: Scope) -> tuple[str, ...]:
    """Return a term's indexes if they are all plates, so that it looks like a variable of those plates."""
    names = tuple(ref.name for ref in term.indexes)
    return names if all(scope.variables[name].is_plate for name in names) else ()


def _first_column(parameter: Parameter, scope: Scope) -> str:
    """Return the name that its first column would have, were it a variable of the plates that index it."""
    plates = [axis for axis in parameter.indexes if scope.variables[axis.variable].is_plate]
    return Member(parameter.name, tuple(axis.labels[0] for axis in plates)).name


def _intercepts(terms: tuple[Term, ...], parameters: Mapping[str, Parameter]) -> list[Term]:
    """Return the intercepts. A number counts only at the start of the sum, and none arises from `w·(X - m)`."""
    weights = {term.coefficient for term in terms if term.parent or term.factor is not None}
    weights |= {name for term in terms if (name := term.coefficient) and parameters[name].formula is not None}
    return [
        term
        for place, term in enumerate(terms)
        if not term.parent and term.factor is None
        if (term.coefficient not in weights if term.coefficient else place == 0)
    ]


def _near_a_variable(bare: list[Term], owner: str, scope: Scope) -> tuple[Term, str, str] | None:
    for term in bare:
        name = str(term.coefficient)
        meant = scope.spell_checker.correct_typo(name, but=owner)
        if meant and (not term.indexes or scope.variables[meant].plates == _plates(term, scope)):
            return term, *scope.near_miss(name, meant)
    return None


def _second_intercept(
    bare: list[Term], intercepts: list[Term], owner: str, scope: Scope
) -> tuple[Term, str, str] | None:
    seconds = [term for term in bare if term.coefficient != intercepts[0].coefficient]
    if not seconds:
        return None
    alike = ((term, scope.spell_checker.nearest(str(term.coefficient), but=owner)) for term in seconds + bare)
    term, meant = next((pair for pair in alike if pair[1]), (seconds[0], None))
    name = term.coefficient
    hint = f"If `{name}` is a column of the data, add `input {name}`. If it is a parameter, give it a value."
    hint = f"{scope.did_you_mean(meant)} {hint}" if meant else hint
    return term, f"`{name}` is not a variable, so it would be a second intercept of `{owner}`", hint
