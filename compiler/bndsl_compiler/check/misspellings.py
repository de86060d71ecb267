"""A misspelt or undeclared variable reads as a parameter. These rules tell the two apart."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from bndsl_compiler.check.faults import Faults
from bndsl_compiler.check.terms import Sum
from bndsl_compiler.check.variables import Scope
from bndsl_compiler.ir.network import Term
from bndsl_compiler.ir.parameters import Parameter


def check_spelling(
    sums: Iterable[Sum],
    parameters: Mapping[str, Parameter],
    described: Collection[str],
    unused_columns: Collection[str],
    scope: Scope,
    faults: Faults,
) -> None:
    """`described` holds the names that have a value, a constraint or a prior: those are meant as parameters."""
    suspects = {name for name, p in parameters.items() if not p.literal and name not in described}
    for name in suspects.intersection(unused_columns):
        hint = f"To use the column, add `input {name}`. If `{name}` is meant as a parameter, rename it."
        faults.add(
            f"`{name}` is read as a parameter, but the data has a column of that name", parameters[name].span, hint
        )
    suspects.difference_update(unused_columns)
    for total in sums:
        slopes = {term.coefficient for term in total.terms if not _is_intercept(term)}
        intercepts = [term for term in total.terms if _is_intercept(term) and term.coefficient not in slopes - {None}]
        bare = [term for term in intercepts if term.coefficient in suspects and not term.indexes]
        if bare and (name := _check_intercepts(total.owner, intercepts, bare, parameters, scope, faults)):
            suspects.remove(name)


def _is_intercept(term: Term) -> bool:
    return term.parent is None and term.factor is None


def _check_intercepts(
    owner: str,
    intercepts: list[Term],
    bare: list[Term],
    parameters: Mapping[str, Parameter],
    scope: Scope,
    faults: Faults,
) -> str | None:
    """Report the likeliest slip among the intercepts with no index and no value, and return its name."""
    for term in bare:
        name = str(term.coefficient)
        if meant := scope.speller.slip_for(name, but=owner):
            hint = f"{scope.ask_if_meant(meant)} If `{name}` is a parameter, rename it or give it a value."
            faults.add(f"`{name}` is read as a parameter, but is spelt nearly like a variable", term.span, hint)
            return name
    named = list(
        dict.fromkeys(t.coefficient for t in intercepts if t.coefficient and not parameters[t.coefficient].literal)
    )
    if len(intercepts) == 1 or (len(named) == 1 and all(term.coefficient in named for term in intercepts)):
        return None
    # Beside a plain number, or first among its fellows, an intercept is in doubt only if it resembles a variable.
    seconds = [term for term in bare if term.coefficient != named[0]]
    doubted = bare if seconds or len(named) == 1 else []
    alike = ((term, scope.speller.nearest(str(term.coefficient), but=owner)) for term in reversed(doubted))
    term, meant = next((pair for pair in alike if pair[1]), (seconds[0] if seconds else bare[0], None))
    if not seconds and not meant:
        return None
    name = str(term.coefficient)
    hint = f"If `{name}` is a column of the data, add `input {name}`. If it is a parameter, give it a value."
    hint = f"{scope.ask_if_meant(meant)} {hint}" if meant else hint
    faults.add(f"`{name}` is no variable, so it would be a second intercept of `{owner}`", term.span, hint)
    return name
