"""The checker's first pass, which finds the variables, their domains, and the lines that define each."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import cast

from bndsl_compiler.check.constants import state_text
from bndsl_compiler.check.derived import derived_parameters
from bndsl_compiler.check.diagnostics import Diagnostics, gather, quoted
from bndsl_compiler.check.domains import Domains, check_count, distinct_labels
from bndsl_compiler.check.members import aggregated, defined_members
from bndsl_compiler.check.mentions import Mention, defined_steps, is_aggregate, is_word, mention, names_in
from bndsl_compiler.check.plates import PlatedFile
from bndsl_compiler.check.scope import Definition, GivenSteps, Scope
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.check.states import sorted_states
from bndsl_compiler.check.symbols import Symbol, mark_conditions, mark_inputs
from bndsl_compiler.ir import limits
from bndsl_compiler.ir.distributions import DISTRIBUTION_WORDS, FAMILIES, Support
from bndsl_compiler.ir.network import Role, Variable, copies
from bndsl_compiler.ir.parameters import Kind
from bndsl_compiler.ir.priors import PRIOR_WORDS
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import Error, error, listing
from bndsl_grammar.spans import Span

_NESTED_SUPPORTS = (Support.UNIT, Support.POSITIVE, Support.NON_NEGATIVE, Support.COUNT, Support.REAL)
_KINDS_OF_PRIORS = {
    **dict.fromkeys(("N", "Normal"), Kind.COEFFICIENT),
    **dict.fromkeys(("InvGamma", "InvWishart"), Kind.VARIANCE),
    "Beta": Kind.PROBABILITY,
    "Dirichlet": Kind.PROBABILITIES,
}


def find_variables(tree: syntax.File, data_states: Mapping[str, tuple[str, ...]], diagnostics: Diagnostics) -> Scope:
    scope = Scope(dict(tree.plates), plates_of=tree.plates_of) if isinstance(tree, PlatedFile) else Scope()
    symbols: dict[str, Symbol] = {}
    domains = Domains()
    scope.formulas = derived_parameters(tree, diagnostics)
    defined = {found.name for s in tree.statements if isinstance(s, Definition) and (found := mention(s.target))}
    for statement in tree.statements:
        derived = mention(statement.target) if isinstance(statement, syntax.Logical) else None
        if derived and derived.name in scope.formulas:
            continue
        if isinstance(statement, syntax.Assignment) and isinstance(statement.target, syntax.Name):
            scope.values[statement.target.text] = statement.value
        elif isinstance(statement, syntax.Prior) and isinstance(call := statement.value, syntax.Call):
            if kind := _KINDS_OF_PRIORS.get(call.function.text):
                scope.kinds_of_priors |= {name: kind for target in statement.targets for name in names_in(target)}
        elif isinstance(statement, syntax.Declaration | Definition):
            before = len(diagnostics.found)
            with diagnostics.collect():
                _record(statement, symbols, domains, defined, scope)
            if len(diagnostics.found) > before:
                _record_invalid_line(statement, names_in(statement), scope)
        elif isinstance(statement, syntax.Broken):
            _record_invalid_line(statement, {name.text for name in statement.names}, scope)
    scope.unresolved -= {name for name, symbol in symbols.items() if symbol.domain}
    mark_inputs(tree, symbols)
    mark_conditions(symbols)
    undeclared = SpellChecker([name for name, symbol in symbols.items() if symbol.definitions and not symbol.domain])
    for name, symbol in symbols.items():
        if name not in scope.unresolved:
            with diagnostics.collect():
                variable = _variable(name, symbol, scope, undeclared)
                if variable.states == ():
                    scope.unordered.add(name)
                    states = _keys_of_values(symbol, scope.values) or _in_data(variable, data_states, scope)
                    variable = _with_found_states(variable, states)
                scope.variables[name], scope.definitions[name] = variable, symbol.definitions
        if name not in scope.variables:
            scope.unresolved.add(name)
            scope.in_invalid_lines.update(*map(names_in, symbol.definitions))
    for name, variable in scope.variables.items():
        with diagnostics.collect():
            scope.variables[name] = _with_counts(variable, symbols.get(name), scope, diagnostics)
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
    statement: syntax.Declaration | Definition,
    symbols: dict[str, Symbol],
    domains: Domains,
    defined: set[str],
    scope: Scope,
) -> None:
    targets = statement.targets if isinstance(statement, syntax.Declaration) else (statement.target,)
    written = statement.domain if isinstance(statement, syntax.Declaration | syntax.Decision) else None
    domain = written and domains.read(written)
    for node, target in zip(targets, gather(_target, targets), strict=True):
        symbol = symbols.setdefault(target.name, Symbol(target.span, plates=scope.plates_of.get(target.name, ())))
        symbol.dynamic |= bool(target.indexes)
        if isinstance(statement, syntax.Declaration) and defined_members(target, symbol.plates, scope.variables)[0]:
            if domain or statement.modifier != "hidden":
                hint = f"Declare `{target.name}` as a whole. Only `hidden`, with no states, may name some members."
                raise error(f"{quoted(target.span)} cannot be declared apart from the other members", target.span, hint)
            scope.hidden_members.append(target)
            continue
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
            raise _input_and_hidden(target.name, target.span)
        else:
            symbol.modifier = statement.modifier or symbol.modifier


def _input_and_hidden(name: str, span: Span) -> Error:
    hint = "An input is always observed, and a hidden variable never is. Keep one of the two."
    return error(f"`{name}` is both `input` and `hidden`", span, hint)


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


def _variable(name: str, symbol: Symbol, scope: Scope, undeclared: SpellChecker) -> Variable:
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
        raise _input_and_hidden(name, given.target.span)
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
        plates=symbol.plates,
    )


def _with_counts(variable: Variable, symbol: Symbol | None, scope: Scope, diagnostics: Diagnostics) -> Variable:
    """Give `K := count(…)` the states from 0 to the number of members, unless it is declared to be `real`."""
    lines = [line for line in symbol.definitions if isinstance(line, syntax.Logical)] if symbol else []
    if not (symbol and variable.derived and all(is_aggregate(line.value, ("count",)) for line in lines)):
        return variable
    most = 0
    for line in lines:
        bound = defined_members(_target(line.target), variable.plates, scope.variables)[1]
        over = aggregated(cast(syntax.Call, line.value), bound, scope.variables)
        most = max(most, math.prod(len(plate.states) for plate in over.values()))
    states = tuple(map(str, range(most + 1)))
    if symbol.domain and variable.discrete and variable.states != states:
        hint = f"Declare it as `0..{most}`, or leave the declaration out."
        diagnostics.add(f"`{variable.name}` is a count, so its states run from 0 to {most:,}", variable.span, hint)
    return variable if symbol.domain and not variable.discrete else replace(variable, states=states, counts=True)


def _in_data(variable: Variable, data_states: Mapping[str, tuple[str, ...]], scope: Scope) -> tuple[str, ...]:
    """Return the states that the data shows. It shows the same for every member of a plate that has a column."""
    return next((data_states[c.name] for c in copies(variable, scope.variables) if c.name in data_states), ())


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
    if function.span.text in PRIOR_WORDS and function.span.text not in DISTRIBUTION_WORDS:
        hint = f"It can be the prior of a parameter: `prior {definition.span.text.splitlines()[0]}`."
        hint += " For a variable, write `StudentT(1, m, scale = s)`." * (function.span.text == "Cauchy")
    raise error(f"{quoted(function.span)} is not a distribution", function.span, hint)


def _implied_states(symbol: Symbol, families: list[str]) -> tuple[str, ...] | None:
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


def _keys_of_values(symbol: Symbol, values: Mapping[str, syntax.Expression]) -> tuple[str, ...]:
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
    templates = {c.name: v for v in variables.values() if v.plates and not v.is_plate for c in copies(v, variables)}
    for name, variable in variables.items():
        base, _, component = name.rpartition(".")
        whole, vector = _labelled_variable(name, variables), _labelled_variable(base, variables)
        other = vector if vector and component in (vector.components or ()) else templates.get(name, whole)
        if other and other is not variable:
            message = f"`{name}` is also the name of a part of another variable, `{other.name}`"
            diagnostics.add(message, variable.span, "Rename one of the two.")


def _labelled_variable(label: str, variables: Mapping[str, Variable]) -> Variable | None:
    """Return the dynamic variable that has a step with this label, or else the variable with this name."""
    step = re.fullmatch(r"(.*)\[[1-9][0-9]*\]", label)
    template = variables.get(step[1]) if step else None
    return template if template and template.dynamic else variables.get(label)
