"""The checker's first pass, which finds the variables, their domains, and the lines that define each."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from bndsl_compiler.check.constants import state_text
from bndsl_compiler.check.derived import derived_parameters, is_condition
from bndsl_compiler.check.diagnostics import Diagnostics, gather, quoted
from bndsl_compiler.check.domains import Domain, Domains, check_count, distinct_labels
from bndsl_compiler.check.mentions import Mention, defined_steps, is_word, mention, names_in
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.check.states import sorted_states
from bndsl_compiler.ir import limits
from bndsl_compiler.ir.distributions import DISTRIBUTION_WORDS, FAMILIES, Support
from bndsl_compiler.ir.network import Role, Variable
from bndsl_compiler.ir.parameters import Kind
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import error, listing
from bndsl_grammar.spans import Span

_NESTED_SUPPORTS = (Support.UNIT, Support.POSITIVE, Support.NON_NEGATIVE, Support.COUNT, Support.REAL)
_KINDS_OF_PRIORS = {
    **dict.fromkeys(("N", "Normal"), Kind.COEFFICIENT),
    **dict.fromkeys(("InvGamma", "InvWishart"), Kind.VARIANCE),
    "Beta": Kind.PROBABILITY,
    "Dirichlet": Kind.PROBABILITIES,
}


@dataclass(eq=False, repr=False)
class GivenSteps(syntax.Node):
    """One target of `input Y[1..4]`, where other lines give `Y` a distribution."""

    target: syntax.Expression


Definition = syntax.Distribution | syntax.Logical | syntax.Decision | GivenSteps


@dataclass(eq=False, repr=False)
class Scope:
    """The symbol table of a file."""

    variables: dict[str, Variable] = field(default_factory=dict)
    definitions: dict[str, list[Definition]] = field(default_factory=dict)
    formulas: dict[str, syntax.Logical] = field(default_factory=dict)  # the lines of the derived parameters
    values: dict[str, syntax.Expression] = field(default_factory=dict)
    kinds_of_priors: dict[str, Kind] = field(default_factory=dict)
    stationary: dict[str, tuple[range, Span | None]] = field(default_factory=dict)  # first steps, and their line
    unordered: set[str] = field(default_factory=set)  # variables whose states the file does not put in order
    unresolved: set[str] = field(default_factory=set)  # an error hides what these are, so their uses are not checked
    in_invalid_lines: set[str] = field(default_factory=set)  # named in a line that could not be checked

    @cached_property
    def spell_checker(self) -> SpellChecker:
        return SpellChecker([name for name, variable in self.variables.items() if not variable.auxiliary])

    @cached_property
    def owners_of_states(self) -> dict[str, str]:
        """Map each state's name to a variable that has it."""
        distinct = {id(variable.states): variable for variable in self.variables.values()}
        return {state: variable.name for variable in distinct.values() for state in variable.states or ()}

    def suggest(self, word: str, otherwise: str) -> str:
        name = self.spell_checker.nearest(word)
        return f"{self.did_you_mean(name)} {otherwise}" if name else otherwise

    def did_you_mean(self, name: str) -> str:
        span = self.variables[name].span
        return f"Did you mean the variable `{name}`" + (f" (line {span.line})?" if span else "?")


@dataclass(eq=False, repr=False)
class _Symbol:
    """The declarations and definitions of one variable."""

    span: Span
    modifier: str = ""
    domain: Domain | None = None
    declaration: syntax.Node | None = None
    dynamic: bool = False
    definitions: list[Definition] = field(default_factory=list)
    indexed: list[tuple[str, int]] = field(default_factory=list)  # an input's parameters, with its place in each
    has_states: bool = False  # an input that is an index or is tested, or a `:=` variable that is a condition


def find_variables(tree: syntax.File, data_states: Mapping[str, tuple[str, ...]], diagnostics: Diagnostics) -> Scope:
    scope = Scope()
    symbols: dict[str, _Symbol] = {}
    domains = Domains()
    scope.formulas = derived_parameters(tree, diagnostics)
    defined = {found.name for s in tree.statements if isinstance(s, Definition) and (found := mention(s.target))}
    for statement in tree.statements:
        if (
            isinstance(statement, syntax.Logical)
            and (found := mention(statement.target))
            and found.name in scope.formulas
        ):
            continue
        if isinstance(statement, syntax.Assignment) and isinstance(statement.target, syntax.Name):
            scope.values[statement.target.text] = statement.value
        elif isinstance(statement, syntax.Prior) and isinstance(call := statement.value, syntax.Call):
            if kind := _KINDS_OF_PRIORS.get(call.function.text):
                scope.kinds_of_priors |= {name: kind for target in statement.targets for name in names_in(target)}
        elif isinstance(statement, syntax.Declaration | Definition):
            before = len(diagnostics.found)
            with diagnostics.collect():
                _record(statement, symbols, domains, defined)
            if len(diagnostics.found) > before:
                _record_invalid_line(statement, names_in(statement), scope)
        elif isinstance(statement, syntax.Broken):
            _record_invalid_line(statement, {name.text for name in statement.names}, scope)
    scope.unresolved -= {name for name, symbol in symbols.items() if symbol.domain}
    _mark_inputs(tree, symbols)
    _mark_conditions(symbols)
    undeclared = SpellChecker([name for name, symbol in symbols.items() if symbol.definitions and not symbol.domain])
    for name, symbol in symbols.items():
        if name not in scope.unresolved:
            with diagnostics.collect():
                variable = _variable(name, symbol, scope, undeclared)
                if variable.states == ():
                    scope.unordered.add(name)
                    variable = _with_found_states(
                        variable, _keys_of_values(symbol, scope.values) or data_states.get(name, ())
                    )
                scope.variables[name], scope.definitions[name] = variable, symbol.definitions
        if name not in scope.variables:
            scope.unresolved.add(name)
            scope.in_invalid_lines.update(*map(names_in, symbol.definitions))
    _check_labels_distinct(scope.variables, diagnostics)
    return scope


def _record_invalid_line(statement: syntax.Statement, names: set[str], scope: Scope) -> None:
    """Record a line that has an error. It may have declared or defined the names at its start."""
    scope.in_invalid_lines |= names
    head = re.match(r"[^:~=|]*", statement.span.text)
    assert head
    words = set(re.findall(r"\w+", head[0])) | set(re.findall(r"`([^`]*)`", head[0]))
    if not words or not statement.span.text.startswith(tuple(f"{step} " for step in syntax.STEPS)):
        scope.unresolved |= (names & words or names) - {"t"}


def _record(
    statement: syntax.Declaration | Definition, symbols: dict[str, _Symbol], domains: Domains, defined: set[str]
) -> None:
    targets = statement.targets if isinstance(statement, syntax.Declaration) else (statement.target,)
    written = statement.domain if isinstance(statement, syntax.Declaration | syntax.Decision) else None
    domain = written and domains.read(written)
    for node, target in zip(targets, gather(_target, targets), strict=True):
        symbol = symbols.setdefault(target.name, _Symbol(target.span))
        symbol.dynamic |= bool(target.indexes)
        if (
            domain
            and (earlier := symbol.declaration)
            and not _repeats_a_decision(earlier, statement, domain == symbol.domain)
        ):
            hint = f"It is declared on line {earlier.span.line} too. Keep one declaration."
            raise error(f"`{target.name}` is declared twice", target.span, hint)
        if domain:
            symbol.domain, symbol.declaration = domain, statement
        if not isinstance(statement, syntax.Declaration):
            symbol.definitions.append(statement)
        elif statement.modifier == "input" and target.name in defined and defined_steps(target):
            symbol.definitions.append(GivenSteps(node, span=statement.span))
        elif statement.modifier and symbol.modifier not in ("", statement.modifier):
            hint = "An input is always observed, and a hidden variable never is. Keep one of the two."
            raise error(f"`{target.name}` is both `input` and `hidden`", target.span, hint)
        else:
            symbol.modifier = statement.modifier or symbol.modifier


def _repeats_a_decision(one: syntax.Node, other: syntax.Node, same_states: bool) -> bool:
    """Return whether this is a decision's line with the same options, which may be repeated."""
    return same_states and syntax.Decision in (type(one), type(other))


def _target(node: syntax.Expression) -> Mention:
    target = mention(node)
    if target is None:
        hint = "A name with spaces or signs goes in back quotes."
        raise error(f"{quoted(node.span)} is not the name of a variable", node.span, hint)
    if target.component is not None:
        hint = f"Define `{target.name}` as a whole. If the point is part of the name, put the name in back quotes."
        raise error(f"{quoted(node.span)} is a component, which cannot have a line of its own", node.span, hint)
    return target


def _mark_inputs(tree: syntax.File, symbols: dict[str, _Symbol]) -> None:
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
        case syntax.Logical(value=syntax.Relation() as test):
            tests = (test,)
        case _:
            return ()
    return [t.left if isinstance(t, syntax.Relation) and t.operator in ("=", "!=", "in") else t for t in tests]


def _mark_conditions(symbols: dict[str, _Symbol]) -> None:
    """Mark the `:=` variables that are true or false. `A := B` is so if `B` is discrete."""
    copies = defaultdict(list)
    for symbol in symbols.values():
        for line in symbol.definitions:
            if isinstance(line, syntax.Logical):
                symbol.has_states |= is_condition(line.value)
                if (found := mention(line.value)) and found.name in symbols:
                    copies[found.name].append(symbol)
    pending = [name for name in copies if _is_discrete(symbols[name])]
    names = {id(symbol): name for name, symbol in symbols.items()} if pending else {}
    while pending:
        for symbol in copies.pop(pending.pop(), ()):
            symbol.has_states = True
            pending.append(names[id(symbol)])


def _is_discrete(symbol: _Symbol) -> bool:
    if symbol.domain:
        return symbol.domain.states is not None
    calls = (line.value for line in symbol.definitions if isinstance(line, syntax.Distribution))
    words = (DISTRIBUTION_WORDS.get(call.function.text) for call in calls if isinstance(call, syntax.Call))
    return symbol.has_states or any(word and FAMILIES[word].support is Support.STATES for word in words)


def _variable(name: str, symbol: _Symbol, scope: Scope, undeclared: SpellChecker) -> Variable:
    role = Role.INPUT if symbol.modifier == "input" else Role.CHANCE
    if role is Role.INPUT and symbol.definitions:
        hint = "An input is always observed. Remove this line, or remove `input`."
        raise error(f"`{name}` is an input, so it cannot have a distribution", symbol.definitions[0].target.span, hint)
    if role is Role.CHANCE and not symbol.definitions and name not in scope.in_invalid_lines:
        hint = f"Add a line `{name} ~ …`, or write `input {name}` if it is always observed."
        if typo := undeclared.correct_typo(name):
            hint = f"Is `{typo}` a typo for it? {hint}"
        raise error(f"`{name}` is declared but has no distribution", symbol.span, hint)
    families = gather(_family, symbol.definitions)
    if "decision" in families:
        role = Role.DECISION
        if other := next((line for line in symbol.definitions if not isinstance(line, syntax.Decision)), None):
            hint = "`solve` chooses it. Remove this line, or the line that makes it a decision."
            raise error(f"`{name}` is a decision, so it cannot have a distribution", other.target.span, hint)
        if not symbol.domain or not symbol.domain.states:
            hint = f"List them, as in `decision {name} : {{yes, no}}`."
            raise error(f"the decision `{name}` needs a set of options", symbol.span, hint)
    hidden = symbol.modifier == "hidden"
    if hidden and (given := next((line for line in symbol.definitions if isinstance(line, GivenSteps)), None)):
        hint = "An input is always observed, and a hidden variable never is. Keep one of the two."
        raise error(f"`{name}` is both `input` and `hidden`", given.target.span, hint)
    states, components = symbol.domain or (_implied_states(symbol, families), None)
    return Variable(
        name,
        states,
        components,
        role,
        hidden,
        dynamic=symbol.dynamic,
        span=symbol.span,
        support=_support(name, symbol.definitions, families) if states is None else Support.REAL,
        derived=set(families) == {":="},
    )


def _support(name: str, definitions: list[Definition], families: list[str]) -> Support:
    """Return the union of the supports of a numeric variable's lines. A probability and a density do not compare."""
    pairs = zip(("N" if family == ":=" else family for family in families), definitions, strict=True)
    numeric = [(FAMILIES[f], line) for f, line in pairs if f in FAMILIES and FAMILIES[f].support is not Support.STATES]
    for family, line in numeric[1:]:
        first, first_line = numeric[0]
        if (family.support is Support.COUNT) != (first.support is Support.COUNT):
            message = f"`{name}` is `{family.word}` here, but `{first.word}` on line {first_line.span.line}"
            raise error(message, line.span, "The lines of a variable must be all counts, or all continuous.")
    return max((family.support for family, _ in numeric), key=_NESTED_SUPPORTS.index, default=Support.REAL)


def _family(definition: Definition) -> str:
    if isinstance(definition, GivenSteps):
        return "input"
    if not isinstance(definition, syntax.Distribution):
        return ":=" if isinstance(definition, syntax.Logical) else "decision"
    if is_word(value := definition.value, "stationary"):
        return "stationary"
    function = value.function if isinstance(value, syntax.Call) else value
    if isinstance(value, syntax.Call) and value.function.text in DISTRIBUTION_WORDS:
        return DISTRIBUTION_WORDS[value.function.text]
    hint = f"The distributions are {listing(f'{name}(…)' for name in DISTRIBUTION_WORDS)}."
    hint = SpellChecker(DISTRIBUTION_WORDS).suggest(function.span.text, hint) if function is not value else hint
    if function.span.text in _KINDS_OF_PRIORS:
        hint = f"It can be the prior of a parameter: `prior {definition.span.text.splitlines()[0]}`."
    raise error(f"{quoted(function.span)} is not a distribution", function.span, hint)


def _implied_states(symbol: _Symbol, families: list[str]) -> tuple[str, ...] | None:
    for argument in _cat_arguments(symbol.definitions):
        if isinstance(argument, syntax.Map):
            return distinct_labels(
                tuple(entry.key for entry in argument.entries), limits.STATES, "states", argument.span
            )
    first = next((FAMILIES[family] for family in families if family in FAMILIES), None)
    if not (first.support is Support.STATES if first else symbol.has_states):
        return None
    if ":=" in families:
        return ("no", "yes")
    return ("0", "1") if "Bernoulli" in families else ()


def _cat_arguments(definitions: list[Definition]) -> Iterable[syntax.Expression]:
    for definition in definitions:
        match definition:
            case syntax.Distribution(value=syntax.Call(syntax.Name("Cat"), (argument,))):
                yield argument


def _keys_of_values(symbol: _Symbol, values: Mapping[str, syntax.Expression]) -> tuple[str, ...]:
    """Return the states that key the value of its table, or of one that an input indexes, sorted as from data."""
    tables = filter(None, map(mention, _cat_arguments(symbol.definitions)))
    for name, depth in [*((table.name, len(table.indexes)) for table in tables), *symbol.indexed]:
        value = values.get(name)
        for _ in range(depth):
            if isinstance(value, syntax.Map):
                value = value.entries[0].value
            else:
                value = value.items[0] if isinstance(value, syntax.List) and value.items else None
        if isinstance(value, syntax.Map):
            return sorted_states({state_text(entry.key) for entry in value.entries})
    return ()


def _with_found_states(variable: Variable, states: tuple[str, ...]) -> Variable:
    name = variable.name
    if variable.hidden and not states:
        hint = f"Declare them, as in `hidden {name} : 1..3`."
        raise error(f"`{name}` is hidden, so the data cannot supply its states", variable.span, hint)
    check_count(len(states), limits.STATES, "states", variable.span)
    return replace(variable, states=states, unordered=True)


def _check_labels_distinct(variables: Mapping[str, Variable], diagnostics: Diagnostics) -> None:
    """Refuse a name in back quotes that is also the label of a component or a step of another variable."""
    for name, variable in variables.items():
        base, _, component = name.rpartition(".")
        whole, vector = _labelled_variable(name, variables), _labelled_variable(base, variables)
        other = vector if vector and component in (vector.components or ()) else whole
        if other and other is not variable:
            message = f"`{name}` is also the name of a part of another variable, `{other.name}`"
            diagnostics.add(message, variable.span, "Rename one of the two.")


def _labelled_variable(label: str, variables: Mapping[str, Variable]) -> Variable | None:
    """Return the dynamic variable that has a step with this label, or else the variable with this name."""
    step = re.fullmatch(r"(.*)\[[1-9][0-9]*\]", label)
    template = variables.get(step[1]) if step else None
    return template if template and template.dynamic else variables.get(label)
