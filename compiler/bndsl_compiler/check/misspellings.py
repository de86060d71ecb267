"""Detecting misspelt or undeclared variables, which would otherwise be read as parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from bndsl_compiler.check.completion import used_parameters
from bndsl_compiler.check.constants import OF_ANGLES, PI, function_of
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.mentions import Mention, mention
from bndsl_compiler.check.shapes import Shapes
from bndsl_compiler.check.sums import multipliers, split_list
from bndsl_compiler.check.terms import sums_of
from bndsl_compiler.check.variables import Definition, Scope
from bndsl_compiler.ir.network import Network, Term
from bndsl_compiler.ir.parameters import Parameter
from bndsl_grammar import syntax

_SHORTEST_TYPO = 4  # within an expression, `k` is no misspelling of `K`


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
    for name in suspects.intersection(unused_columns):
        hint = f"To use the column, add `input {name}`. If `{name}` is meant as a parameter, rename it."
        diagnostics.add(
            f"`{name}` is read as a parameter, but the data has a column of that name", parameters[name].span, hint
        )
    suspects.difference_update(unused_columns)
    for total in sums_of(network):
        intercepts = _intercepts(total.terms, parameters)
        if total.cuts and parameters[total.cuts].free.all():
            for term in intercepts:
                name = term.coefficient or ""
                if name and not term.indexes and parameters[name].any_free:
                    message = f"the cuts are the intercept of `{total.owner}`, so `{name}` is a second one"
                    hint = scope.suggest(name, f"Remove it. If `{name}` is a column of the data, add `input {name}`.")
                    diagnostics.add(message, term.span, hint)
                    suspects.discard(name)
        bare = [term for term in intercepts if term.coefficient in suspects and not term.indexes]
        diagnostic = _near_a_variable(bare, total.owner, scope) or _second_intercept(
            bare, intercepts, total.owner, scope
        )
        if diagnostic:
            term, message, hint = diagnostic
            diagnostics.add(message, term.span, hint)
            suspects.remove(str(term.coefficient))
    if shapes.has_formulas:
        lines = [line for line in tree.statements if isinstance(line, Definition | syntax.Utility)]
        _Expressions(lines, network, suspects, shapes, diagnostics).check()


class _Expressions:
    """Finds the parameters within expressions that nothing could tell apart, as in `b·Heigth` and `b·log(dose)`."""

    def __init__(
        self,
        lines: Iterable[syntax.Node],
        network: Network,
        suspects: set[str],
        shapes: Shapes,
        diagnostics: Diagnostics,
    ) -> None:
        self._network, self._shapes, self._scope, self._diagnostics = network, shapes, shapes.scope, diagnostics
        self._nodes = [node for line in lines for node in syntax.walk(line)]
        angles = (
            part
            for node in self._nodes
            if isinstance(node, syntax.Call) and function_of(node) in OF_ANGLES
            for part in syntax.walk(node)
        )
        self._constants = {part.span for part in angles if isinstance(part, syntax.Name) and part.text in PI}
        products = (node for node in self._nodes if isinstance(node, syntax.Product) and "%" not in node.operators)
        self._products = [[*multipliers(product)] for product in products]
        # A product that is written twice is still one use.
        places: dict[int, object] = {}
        for parts in self._products:
            if len(direct := self._direct(parts)) > 1:
                places |= dict.fromkeys((found.span.start for found in direct), frozenset(f.name for f in direct))
        uses = defaultdict(set)
        for node in self._nodes:
            if isinstance(node, syntax.Name) and node.text in suspects:
                uses[node.text].add(places.get(node.span.start, node.span.start))
        self._suspects = suspects
        self._lone = {name for name in suspects if len(uses[name]) == 1} - self._scope.in_invalid_lines

    def check(self) -> None:
        for parts in self._products:
            direct = self._direct(parts)
            if len(direct) > 1 and any(found.name in self._lone for found in direct):
                self._report(direct, "are both parameters, and a term cannot multiply two")
            else:
                self._check_apart([part for _, part in parts], "only their product")
        for node in self._nodes:
            if isinstance(node, syntax.Sum):
                self._check_apart(node.terms, "only their sum")
        used = used_parameters(self._network)
        for name in self._suspects & self._shapes.guessed:
            span, meant = self._network.parameters[name].span, self._scope.spell_checker.correct_typo(name)
            if name not in used and not self._diagnostics.failed:
                hint = self._scope.suggest(name, f"Give it a value. If it is a column of the data, add `input {name}`.")
                self._diagnostics.add(f"`{name}` has no value, and no distribution uses it", span, hint)
            elif meant and name in self._lone and len(name) >= _SHORTEST_TYPO:
                hint = f"{self._scope.did_you_mean(meant)} If `{name}` is a parameter, rename it or give it a value."
                self._diagnostics.add(
                    f"`{name}` is read as a parameter, but is spelt nearly like a variable", span, hint
                )

    def _direct(self, parts: list[tuple[str, syntax.Expression]]) -> list[Mention]:
        nodes = (part.operand if isinstance(part, syntax.Negative) else part for sign, part in parts if sign == "*")
        return [found for found in map(mention, nodes) if found and self._is_parameter(found)]

    def _is_parameter(self, found: Mention) -> bool:
        return found.name in self._network.parameters and found.span not in self._constants

    def _check_apart(self, parts: Iterable[syntax.Expression], informed: str) -> None:
        """Report two operands that are the same in every row, if each has a parameter with no other use."""
        lone = [found for part in parts for found in list(self._lone_in(part))[:1]]
        if len(lone) > 1:
            self._report(lone, f"are both parameters, and the data could inform {informed}")

    def _lone_in(self, node: syntax.Expression) -> Iterator[Mention]:
        inner = list(syntax.walk(node))
        names = [found for part in inner if isinstance(part, syntax.Name) and (found := mention(part))]
        varies = any(found.name in self._scope.variables or found.name == "t" for found in names)
        if not varies and not any(split_list(part) for part in inner if isinstance(part, syntax.Expression)):
            yield from (found for found in names if found.name in self._lone and self._is_parameter(found))

    def _report(self, found: list[Mention], problem: str) -> None:
        lone = [one for one in reversed(found) if one.name in self._lone]
        lone.sort(key=lambda one: (bool(one.indexes), not self._scope.spell_checker.nearest(one.name)))
        suspect, name = lone[0], lone[0].name
        first, second = sorted([suspect, next(one for one in found if one is not suspect)], key=lambda m: m.span.start)
        hint = "If both are meant, each needs a value, a prior or a use in another term."
        if not suspect.indexes:
            hint = self._scope.suggest(name, f"If `{name}` is a column of the data, add `input {name}`. {hint}")
        self._diagnostics.add(f"{quoted(first.span)} and {quoted(second.span)} {problem}", suspect.span, hint)
        self._lone -= {one.name for one in found}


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
        if meant := scope.spell_checker.correct_typo(name, but=owner):
            hint = f"{scope.did_you_mean(meant)} If `{name}` is a parameter, rename it or give it a value."
            return term, f"`{name}` is read as a parameter, but is spelt nearly like a variable", hint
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
