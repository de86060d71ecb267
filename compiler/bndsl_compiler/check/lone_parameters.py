"""Finds the parameters within expressions that nothing could tell apart, as in `b·Heigth` and `b·log(dose)`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from bndsl_compiler.check.completion import used_parameters
from bndsl_compiler.check.constants import OF_ANGLES, PI, function_of
from bndsl_compiler.check.diagnostics import Diagnostics, quoted
from bndsl_compiler.check.lists import split_list
from bndsl_compiler.check.mentions import Mention, mention
from bndsl_compiler.check.shapes import Shapes
from bndsl_compiler.check.sums import multipliers
from bndsl_compiler.ir.network import Network
from bndsl_grammar import syntax

_SHORTEST_TYPO = 4  # within an expression, `k` is no misspelling of `K`


class LoneParameters:
    """A parameter is lone if it has one use, and no value, constraint or prior."""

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
                message, hint = self._scope.near_miss(name, meant)
                self._diagnostics.add(message, span, hint)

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
        elif first.indexes and second.indexes:
            one, other = (", ".join(index.span.text for index in part.indexes) for part in (first, second))
            hint = f"For positive effects that multiply, add their logs, as in `exp(a[{one}] + b[{other}])`. {hint}"
        self._diagnostics.add(f"{quoted(first.span)} and {quoted(second.span)} {problem}", suspect.span, hint)
        self._lone -= {one.name for one in found}
