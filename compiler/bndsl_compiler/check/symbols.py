"""What the lines say of each variable, and what its uses show: whether it has states, or a value at each step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from bndsl_compiler.check.derived import is_condition
from bndsl_compiler.check.domains import Domain
from bndsl_compiler.check.mentions import mention
from bndsl_compiler.check.scope import Definition
from bndsl_compiler.ir.distributions import DISTRIBUTION_WORDS, FAMILIES, Support
from bndsl_grammar import syntax
from bndsl_grammar.spans import Span


@dataclass(eq=False, repr=False)
class Symbol:
    """The declarations and definitions of one variable."""

    span: Span
    modifier: str = ""
    domain: Domain | None = None
    declaration: syntax.Node | None = None
    dynamic: bool = False
    plates: tuple[str, ...] = ()
    definitions: list[Definition] = field(default_factory=list)
    indexed: list[tuple[str, int]] = field(default_factory=list)  # an input's parameters, with its place in each
    has_states: bool = False  # an input that is an index or is tested, or a `:=` variable that is a condition


def mark_inputs(tree: syntax.File, symbols: dict[str, Symbol]) -> None:
    """Mark the inputs whose uses show that they are dynamic or discrete, since they have no line to show it."""
    inputs = {name: symbol for name, symbol in symbols.items() if not symbol.definitions}
    dynamic = any(symbol.dynamic for symbol in symbols.values())
    for statement in tree.statements if inputs else ():
        for node in syntax.walk(statement) if isinstance(statement, Definition | syntax.Utility) else ():
            if isinstance(node, syntax.Index) and (table := mention(node)):
                if dynamic and table.name in inputs:
                    inputs[table.name].dynamic = True
                for place, index in enumerate(map(mention, table.indexes)):
                    if index and index.name in inputs:
                        inputs[index.name].indexed.append((table.name, place))
            for found in filter(None, map(mention, _needing_states(node, symbols))):
                if found.name in inputs and found.component is None:
                    inputs[found.name].has_states = True


def _needing_states(node: syntax.Node, variables: Container[str]) -> Sequence[syntax.Expression]:
    """Return the parts of a node that only a discrete variable can be."""
    match node:
        case syntax.Index(base, indexes) if not (isinstance(base, syntax.Name) and base.text in variables):
            return indexes
        case syntax.Decision(sees=tests) | syntax.Distribution(guard=tests) | syntax.Logic(operands=tests):
            pass
        case syntax.Censoring(test) | syntax.Conditional(_, test):
            tests = (test,)
        case syntax.Call(syntax.Name("count" | "any" | "all")):
            tests = (*node.arguments, *node.keywords)
        case syntax.Logical(value=syntax.Relation() as test):
            tests = (test,)
        case _:
            return ()
    return [t.left if isinstance(t, syntax.Relation) and t.operator in ("=", "!=", "in") else t for t in tests]


def mark_conditions(symbols: dict[str, Symbol]) -> None:
    """Mark the `:=` variables that are true or false. `A := B` is so if `B` is discrete."""
    copies = defaultdict(list)
    for name, symbol in symbols.items():
        for line in symbol.definitions:
            if isinstance(line, syntax.Logical):
                symbol.has_states |= is_condition(line.value)
                if (found := mention(line.value)) and found.name in symbols:
                    copies[found.name].append(name)
    pending = [name for name in copies if _is_discrete(symbols[name])]
    while pending:
        for name in copies.pop(pending.pop(), ()):
            symbols[name].has_states = True
            pending.append(name)


def _is_discrete(symbol: Symbol) -> bool:
    if symbol.domain:
        return symbol.domain.states is not None
    calls = (line.value for line in symbol.definitions if isinstance(line, syntax.Distribution))
    words = (DISTRIBUTION_WORDS.get(call.function.text) for call in calls if isinstance(call, syntax.Call))
    return symbol.has_states or any(word and FAMILIES[word].support is Support.STATES for word in words)
