"""The columns that a model expects, the search for a file's header row, and the mapping of columns to variables."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property

from bndsl.data.tables.cells import empty_cells
from bndsl.data.tables.options import checked_options
from bndsl.data.tables.raw_table import RawTable, quote, raise_diagnostics
from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.groups import level_inputs
from bndsl_compiler.ir.network import Network, Role, Variable, case_parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import TableOptions
from bndsl_compiler.ir.transforms.censoring import uncensored
from bndsl_compiler.ir.transforms.intervene import intervene
from bndsl_grammar.diagnostics import Diagnostic, error, listing

HEADER_ROWS = 200  # the header is among this many first rows
GROUP = "group "  # a group's column is found like that of a clause, under this and its name
_WITHOUT_CLAUSE = {
    "by": "it is one sequence",
    "time": "its rows are taken in their order",
    "weight": "each row counts once",
}


def normalise(text: str) -> str:
    """Return the form in which names and states are compared: NFKC, case-folded and without outer spaces."""
    return unicodedata.normalize("NFKC", text).strip().strip("\u200b\ufeff").casefold()


@dataclass
class ColumnMapping:
    """The position in one file of each column that the model uses."""

    labels: dict[str, int] = field(default_factory=dict)  # of scalars and components
    vectors: dict[str, int] = field(default_factory=dict)  # of vectors that are held in one column, as a 2-D array
    clauses: dict[str, int] = field(default_factory=dict)  # of `by`, `weight` and `time`
    unused: list[int] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class TableSchema:
    """The columns that a model expects, and the settings for reading them.

    With `absent_ok`, a variable that has no column is missing in every row. `inherited` names the options that were
    written for another table; they are dropped where that cannot mislead. The variables in `ignore` are not read.

    `keep_rows` is for writing the table back. Cells are held as typed, weights count only towards the levels of groups,
    blank rows stay wherever they can be answered, and a cell that is not a state is listed instead of refused.
    `known` is the table of a grouped model, which supplies what a row leaves out about a level that both have.
    """

    network: Network
    options: TableOptions
    absent_ok: bool = False
    inherited: Collection[str] = ()
    ignore: Collection[str] = ()
    keep_rows: bool = False
    known: Rows | None = None

    def __post_init__(self) -> None:
        self.options = checked_options(self.options)
        self.variables = [variable for variable in self.network.variables.values() if not variable.auxiliary]
        self.observed = [v for v in self.variables if not v.hidden and v.name not in self.ignore]
        self.spellings = {label: self._spellings(v, label) for v in self.variables for label in v.labels}
        # Order and grouping mean nothing to a static network.
        ids = enumerate(self.options.ids if self.network.dynamic else ())
        self.ids = {f"by {place + 1}" if place else "by": name for place, name in ids}  # each column is a clause
        clauses = ["time"] if self.network.dynamic else []
        clauses += [] if self.keep_rows and not self.network.grouped else ["weight"]
        self.clauses = self.ids | {clause: name for clause in clauses if (name := getattr(self.options, clause))}
        self.clauses |= {GROUP + group: self.options.columns.get(group, group) for group in self.network.plain_groups}
        known = {*self.spellings, *self.network.variables, *self.network.groups}
        self.level_inputs = dict(level_inputs(self.network)) if self.known else {}
        if unknown := [name for name in self.options.columns if name not in known]:
            raise error(f"`with` names {listing(unknown)}, which the model does not have")

    @cached_property
    def continuous(self) -> set[str]:
        """The labels of the columns that hold numbers."""
        return {label for variable in self.observed if not variable.discrete for label in variable.labels}

    @cached_property
    def _label_of(self) -> dict[str, str]:
        labels = {normalise(name): label for label, names in self.spellings.items() for name in names}
        return {normalise(name): clause for clause, name in self.clauses.items()} | labels

    def _spellings(self, variable: Variable, label: str) -> list[str]:
        """Return the names that the column of a scalar or a component may have, in order of preference."""
        component, mapped = label[len(variable.name) + 1 :], self.options.columns
        own = [label, component] if component and not component.isdigit() else [label]
        own += [label.replace(", ", ",")] if variable.member and ", " in label else []
        if label in mapped:
            mapped_names = [mapped[label]]
        elif variable.name in mapped:
            mapped_names = [f"{mapped[variable.name]}.{component}"]
        else:
            return own
        # Another table may use the variable's own name, unless the options give that name another meaning.
        taken = {
            normalise(name)
            for name in (*mapped.values(), *self.options.ids, self.options.time, self.options.weight)
            if name
        }
        return mapped_names + [name for name in own if "columns" in self.inherited and normalise(name) not in taken]

    @cached_property
    def unused_decisions(self) -> set[str]:
        """The decisions that need no column, because no other column depends on them."""
        network = self.network
        if not (decisions := {v.name for v in self.variables if v.role is Role.DECISION}):
            return decisions
        network = intervene(network, decisions)
        observed = ancestors(network, (v.name for v in self.observed if v.role is Role.CHANCE)) - decisions
        if network.dynamic:  # a series may be filtered under a policy, so only what can be learned counts
            free = {key for key, parameter in network.parameters.items() if parameter.free.any()}
            observed = {
                n for n in observed if any(free.intersection(case_parameters(c)) for c in network.nodes.get(n, ()))
            }
        return decisions - ancestors(network, observed)

    def label_of(self, cell: str) -> str | None:
        return self._label_of.get(normalise(cell))

    def score(self, row: Iterable[str]) -> int:
        """Count the model's columns that a row names."""
        return len(set(map(self.label_of, row)) - {None})

    def best_row(self, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
        """Return the header's score and index. It is the first row with the top score, or else the first widest row."""
        best, most = (0, 0), len(set(self._label_of.values()))
        for index, row in enumerate(rows):
            if (score := self.score(row)) > best[0]:
                best = score, index
            if score == most:
                break
        widths = [sum(map(bool, row)) for row in rows]
        return best if best[0] or not rows else (0, widths.index(max(widths)))

    def map_columns(self, raw: RawTable) -> ColumnMapping:
        return _Matcher(self, raw).match()


class _Matcher:
    """Builds the `ColumnMapping` of one file, and reports absent and ambiguous columns."""

    def __init__(self, schema: TableSchema, raw: RawTable) -> None:
        self.schema, self.raw, self.mapping = schema, raw, ColumnMapping()
        self.diagnostics: list[Diagnostic] = []
        self.owners: dict[int, str] = {}
        self.names = [unicodedata.normalize("NFC", name) for name in raw.names]
        positions = {name: position for position, name in enumerate(self.names)}
        self.positions = positions if len(positions) == len(self.names) else {}  # a repeated name needs the search

    @cached_property
    def candidates(self) -> dict[str, list[int]]:
        """The positions of the columns, by normalised name."""
        found = defaultdict(list)
        for position, name in enumerate(self.names):
            found[normalise(name)].append(position)
        return found

    @cached_property
    def exact_names(self) -> set[str]:
        return {name for names in self.schema.spellings.values() for name in names}

    def match(self) -> ColumnMapping:
        schema, mapping = self.schema, self.mapping
        unmatched = [(variable, label) for variable in schema.observed for label in self._match_variable(variable)]
        for clause, name in schema.clauses.items():
            if (position := self._find(name)) is not None:
                mapping.clauses[clause] = position
        known = {*self.owners, *mapping.clauses.values()}
        for variable in schema.variables:
            if variable.hidden or variable.name in schema.ignore:
                spellings = [name for label in variable.labels for name in schema.spellings[label]]
                found = {p for name in spellings for p in self.candidates.get(normalise(name), ())} - known
                if found and variable.name not in schema.ignore:
                    columns = listing(self.names[position] for position in sorted(found))
                    mapping.notes.append(f"`{variable.name}` is hidden, so the data's {columns} is ignored")
                known |= found
        mapping.unused = [
            position for position, name in enumerate(self.names) if position not in known and name.strip()
        ]
        plates = self._report_absent_plates([variable for variable, _ in unmatched])
        for variable, label in unmatched:
            if not (variable.member and variable.member.template in plates):
                self._report_absent(variable, label)
        for clause, name in schema.clauses.items():
            if clause not in mapping.clauses and clause.startswith(GROUP):
                self._report_absent_group(clause.removeprefix(GROUP), name)
            elif clause not in mapping.clauses and not (clause == "weight" and schema.keep_rows):
                self._report_absent_clause(clause, name, known)
        for label, position in (
            mapping.labels.items() if "columns" in schema.inherited and schema.options.columns else ()
        ):
            self._check_fallback(label, self.names[position])
        if mapping.absent and not known and not self.diagnostics:
            self._report(f"the table has none of the model's columns ({listing(mapping.absent)})", self._columns_hint())
        raise_diagnostics(self.diagnostics)
        return mapping

    def _match_variable(self, variable: Variable) -> list[str]:
        """Map a variable's columns, and return the labels that have none."""
        unmatched = []
        for label in variable.labels:
            if (position := self._claim(label, self.schema.spellings[label])) is None:
                unmatched.append(label)
            else:
                self.mapping.labels[label] = position
        if variable.components and len(unmatched) == variable.size:
            name = self.schema.options.columns.get(variable.name, variable.name)
            if (position := self._claim(variable.name, [name, variable.name])) is not None:
                self.mapping.vectors[variable.name] = position
                return []
        return unmatched

    def _report_absent_plates(self, absent: Sequence[Variable]) -> set[str]:
        """Report once each variable of a plate that must have columns and has none, and return their names."""
        lacking, members = {variable.name for variable in absent}, defaultdict(list)
        for variable in self.schema.observed if absent else ():
            if variable.member and not variable.derived and variable.role is not Role.DECISION:
                members[variable.member.template].append(variable)
        found = set[str]()
        for name, (first, *others) in members.items():
            needed = first.role is Role.INPUT or not self.schema.absent_ok or normalise(name) in self.candidates
            has_none = others and lacking >= {variable.name for variable in (first, *others)}
            if needed and has_none and not self._censors_nothing(first.name):
                hint = f"{self._columns_hint()}\nA plate has a column for each member, such as `{first.labels[0]}`."
                hint += f' To name one, add `with {first.labels[0]} = "…"` to `data`.'
                hint += " If each member has a row of its own, use a `group` in place of the plate."
                hint += f" If none was observed, declare `hidden {name}`." * (first.role is Role.CHANCE)
                self._report(f"the table has no column for any member of `{name}`", hint)
                found.add(name)
        return found

    def _report_absent_group(self, group: str, name: str) -> None:
        near = self._similar_column(name)
        if self.schema.absent_ok and not near:
            return
        hint = f'To name the column, add `with {group} = "{near or "…"}"` to `data`.'
        self._report(
            f"the table has no column {quote(name)} for the group `{group}`", f"{self._columns_hint()}\n{hint}"
        )

    def _report_absent_clause(self, clause: str, name: str, known: Collection[int]) -> None:
        """Report a clause's absent column. An inherited clause is dropped if no unused column could be that one."""
        clause = clause.split()[0]
        message, hint = f"the table has no column {quote(name)}, which `{clause}` names", self._columns_hint()
        if clause in self.schema.inherited and (clause != "by" or len(self.schema.ids) == 1):
            weight = normalise(self.schema.options.weight or "") or None
            spare = [p for p, column in enumerate(self.names) if p not in known and normalise(column) != weight]
            if all(empty_cells(self.raw.column(p)).all() for p in spare):
                self.mapping.notes.append(f"{message}, so {_WITHOUT_CLAUSE[clause]}")
                return
        hint += f"\nName the column with `--{clause}`, or read the table without one:"
        hint += f' `--{clause} ""`, or `{clause}=""` in Python.'
        self._report(message, hint)

    def _check_fallback(self, label: str, column: str) -> None:
        """Refuse a variable's own name in place of the column that `with` names, if another column resembles that."""
        name = self.schema.spellings[label][0]
        if name == label or normalise(name) == normalise(column):
            return
        if near := self._similar_column(name):
            message = f"the table has no column {quote(name)}, and `{label}` could be {quote(near)} or {quote(column)}"
            self._report(message, f'Choose with `--with "{label}={near}"`, or `columns=` in Python.')

    def _similar_column(self, name: str) -> str | None:
        return next((self.names[p] for p in self.mapping.unused if _is_typo(name, self.names[p])), None)

    def _claim(self, label: str, spellings: Sequence[str]) -> int | None:
        for name in spellings:
            if (position := self._find(name)) is not None:
                break
        else:
            return None
        if self.owners.setdefault(position, label) != label:
            message = f"column {quote(self.names[position])} is claimed by both `{self.owners[position]}` and `{label}`"
            self._report(message, "Give each a column of its own.")
        return position

    def _find(self, name: str) -> int | None:
        if name in self.positions:
            return self.positions[name]
        candidates = self.candidates.get(normalise(name), [])
        exact = [position for position in candidates if self.names[position] == unicodedata.normalize("NFC", name)]
        # A column that has the very name of one variable does not also stand for another.
        found = exact or [position for position in candidates if self.names[position] not in self.exact_names]
        if len(found) > 1:
            columns = " and ".join(f"{quote(self.names[position])} (column {position + 1})" for position in found[:5])
            self._report(f"{len(found)} columns fit the name `{name}`: {columns}", "Rename all but one of them.")
        return found[0] if found else None

    def _report_absent(self, variable: Variable, label: str) -> None:
        if variable.name in self.schema.unused_decisions or len(self.diagnostics) > 20:
            return
        name = self.schema.spellings[label][0]
        near = self._similar_column(name)
        if ((variable.derived or variable.name in self.schema.level_inputs) and not near) or self._censors_nothing(
            variable.name
        ):
            return
        if self.schema.absent_ok and variable.role is not Role.INPUT and variable.states != () and not near:
            self.mapping.absent.append(label)
            return
        if near:
            hint = f'Did you mean its column {quote(near)}? Rename that, or add `with {label} = "{near}"` to `data`.'
        else:
            hint = f'{self._columns_hint()}\nTo name the column, add `with {label} = "…"` to `data`.'
        if variable.role is Role.CHANCE and not self.schema.absent_ok:
            hint += f" If it was never observed, declare it `hidden {variable.name}`."
            if not self.schema.network.parents[variable.name]:
                hint += " If it is one unknown number for all the rows, start its line with `prior`."
        self._report(f"the table has no column `{name}`" + (f" for `{label}`" if name != label else ""), hint)

    def _censors_nothing(self, name: str) -> bool:
        """Return whether the variable is an input that only censors, and only variables that have no column."""
        network = self.schema.network
        if network.variables[name].role is not Role.INPUT or not network.non_gaussian:
            return False
        before, after = (set().union(*n.parents.values()) for n in (network, uncensored(network, self.mapping.labels)))
        return name in before - after

    def _columns_hint(self) -> str:
        names = [quote(name)[1:-1] for name in self.names if name]
        return f"Its columns are {listing(names)}." if names else "It has no columns."

    def _report(self, message: str, hint: str) -> None:
        # A wrong code page or sheet shows first as a missing column.
        hint += "".join(f"\nNote: {note}." for note in self.raw.notes if not self.diagnostics)
        self.diagnostics.append(Diagnostic(message, hint=hint, place=self.raw.header_place))


def _is_typo(name: str, column: str) -> bool:
    """Return whether the column's name looks like a typo of `name`. Digits must agree: `x1` is not `x2`."""
    first, second = (re.sub(r"[\W_]", "", normalise(text)) for text in (name, column))
    if first == second:
        return True
    if max(len(first), len(second)) < 4 or abs(len(first) - len(second)) > 2:
        return False
    return (
        re.sub(r"\D", "", first) == re.sub(r"\D", "", second) and SequenceMatcher(None, first, second).ratio() >= 0.75
    )
