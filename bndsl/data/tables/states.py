"""Parsing cells as the states of discrete variables, and finding undeclared states in the data."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from difflib import get_close_matches
from functools import cached_property

import numpy as np

from bndsl.data.tables.cells import MISSING_MARKERS, CodedColumn, cell_text, factorise, without_point_zero
from bndsl.data.tables.levels import covering, declared_levels
from bndsl.data.tables.raw_table import RawTable, TablePass, quote, raise_diagnostics
from bndsl.data.tables.schema import TableSchema, normalise
from bndsl_compiler.check.states import sorted_states
from bndsl_compiler.ir.parameters import Ints
from bndsl_compiler.ir.rows import MISSING_STATE
from bndsl_grammar.diagnostics import Diagnostic, error, listing

MAX_FOUND_STATES = 100
_NO_STATE = -2
_NUMBER = re.compile(r"[+-]?\d{1,40}(\.\d{1,40})?(e[+-]?\d{1,3})?")


def _key(text: str) -> str | Decimal:
    """Return a key that is equal for two spellings of one state."""
    text = without_point_zero(normalise(text).replace("−", "-"))
    return Decimal(text) if _NUMBER.fullmatch(text) else text


_MISSING_KEYS = set(map(_key, MISSING_MARKERS))
# With no declaration to say otherwise, `Na` is sodium.
_MISSING_TEXTS = {spelling for marker in MISSING_MARKERS for spelling in (marker, marker.lower(), marker.upper())}


class StateReader:
    """Reads the cells of one discrete variable."""

    def __init__(self, name: str, states: Sequence[str], missing: Sequence[str], found: bool = False) -> None:
        self.name, self.states, self.found = name, states, found
        self.exact = {state: number for number, state in enumerate(states)}
        self.missing = missing

    def read(self, raw: RawTable, position: int, numbers: Ints, diagnostics: list[Diagnostic]) -> bool:
        """Fill in the state `numbers` of a column, and return whether no cell is missing."""
        coded = self._encode(raw, position, numbers)
        if (least := int(numbers.min(initial=0))) == _NO_STATE:
            bad = numbers == _NO_STATE
            near = get_close_matches(cell_text(coded.values[coded.codes[bad.argmax()]])[:100], self.states[:1000], 1)
            hint = f"Did you mean `{near[0]}`? " if near else ""
            hint += f"The states are {listing(self.states)}. "
            if 2 * bad.sum() >= len(bad) > 1:
                hint += f"If the column's own are meant, declare them, as in `{self.name} : {{no, yes}}`. "
            hint += 'If a cell marks a missing value, use `missing "…"` in `data`.'
            diagnostics += raw.cell_diagnostics(position, bad, f"is not a state of `{self.name}`", hint)
        return least == 0

    def read_known(self, raw: RawTable, position: int, numbers: Ints) -> dict[int, str]:
        """Like `read`, but treat a cell that is not a state as missing, and describe it under its row."""
        coded = self._encode(raw, position, numbers)
        rows, column = np.flatnonzero(numbers == _NO_STATE), quote(raw.names[position])
        codes, numbers[rows] = coded.codes[rows].tolist(), MISSING_STATE
        problems = {
            code: f"column {column} holds {quote(cell_text(coded.values[code]))}, which is not a state of `{self.name}`"
            for code in set(codes)
        }
        return dict(zip(rows.tolist(), map(problems.__getitem__, codes), strict=True))

    def _encode(self, raw: RawTable, position: int, numbers: Ints) -> CodedColumn:
        coded = factorise(raw.column(position), self.states)
        np.array([self._number(value) for value in coded.values]).take(coded.codes, out=numbers, mode="wrap")
        return coded

    def _number(self, value: object) -> int:
        if value is None or not (text := cell_text(value)):
            return MISSING_STATE
        if text in self.exact:
            return self.exact[text]
        if (spelling := unicodedata.normalize("NFC", text).strip()) in self.exact:
            return self.exact[spelling]
        key, marked = _key(text), set(map(_key, self.missing))
        if self.found and (spelling in _MISSING_TEXTS or key in marked):
            return MISSING_STATE
        matches = self._by_key.get(key, [])
        if not matches and len(self.states) == 2 and key in ("true", "false"):
            truth = key == "true"
            if set(self._by_key) == {0, 1}:
                matches = self._by_key[Decimal(truth)]
            elif set(self._by_key) == {"no", "yes"} and not isinstance(value, str):
                matches = self._by_key["yes" if truth else "no"]
        if len(matches) == 1:
            return matches[0]
        if (whole := without_point_zero(spelling)) in self.exact:
            return self.exact[whole]
        return MISSING_STATE if key in _MISSING_KEYS or key in marked else _NO_STATE

    @cached_property
    def _by_key(self) -> dict[str | Decimal, list[int]]:
        matches: dict[str | Decimal, list[int]] = {}
        for number, state in enumerate(self.states):
            matches.setdefault(_key(state), []).append(number)
        return matches


def find_states(schema: TableSchema, scan: TablePass) -> dict[str, tuple[str, ...]]:
    """Find the states of each variable that declares none, from a categorical's levels or else from the cells."""
    # The members of a plate share their states.
    owners = {v.name: v.member.template if v.member else v.name for v in schema.observed if v.states == ()}
    if not owners:
        return {}
    places: dict[str, dict[str, str]] = {name: {} for name in owners.values()}  # spelling to place
    orders: dict[str, dict[tuple[str, ...], None]] = {name: {} for name in places}  # the levels of each block
    missing = schema.options.missing
    for raw in scan():
        mapping = schema.map_columns(raw)
        for label in filter(mapping.labels.__contains__, owners):
            column, spellings = raw.column(mapping.labels[label]), places[name := owners[label]]
            if (levels := declared_levels(column)) is not None:
                texts = dict.fromkeys(filter(None, (_level_spelling(level, missing) for level in levels)))
                orders[name][tuple(texts)] = None
                spellings |= {text: raw.header_place for text in texts if text not in spellings}
                continue
            coded = factorise(column)
            for code in coded.present():
                if (text := state_spelling(coded.values[code], missing)) and text not in spellings:
                    spellings[text] = raw.place(int(np.argmax(coded.codes == code)))
                    if len(spellings) > MAX_FOUND_STATES:
                        hint = f"Declare them (`{name} : {{a, b, …}}`), or if it is a measurement, give it `N(…)`."
                        message = f"the data has more than {MAX_FOUND_STATES} states for `{name}`"
                        raise error(message, hint=hint, place=raw.header_place)
    raise_diagnostics(
        [diagnostic for name, spellings in places.items() for diagnostic in _spelling_diagnostics(name, spellings)]
    )
    # Where the files or partitions differ, and none has every level, the states are sorted.
    found = {name: tuple(covering([*orders[name], sorted_states(own)]) or ()) for name, own in places.items()}
    return {label: found[name] for label, name in owners.items()}


def state_spelling(value: object, missing: Sequence[str]) -> str:
    """Return the state that a cell gives where none are declared, or "" for a missing cell."""
    text = _level_spelling(value, missing)
    return "" if text in _MISSING_TEXTS else text


def _level_spelling(value: object, missing: Sequence[str]) -> str:
    """Return the state that a level gives. A categorical marks missing cells itself, so `NA` is a state."""
    text = unicodedata.normalize("NFC", cell_text(value)).strip()
    return "" if missing and _key(text) in map(_key, missing) else without_point_zero(text)


def spelling_key(text: str) -> str:
    """Return a key that is equal for two texts that were probably meant to be the same."""
    return normalise(text).removesuffix(".")


def _spelling_diagnostics(name: str, places: dict[str, str]) -> list[Diagnostic]:
    hint = f"Declare the states: `{name} : {{a, b, …}}`."
    if not places:
        return [Diagnostic(f"`{name}` takes its states from the data, which has no value for it", hint=hint)]
    first: dict[str, str] = {}
    return [
        Diagnostic(
            f"column `{name}` holds {quote(text)} and {quote(other)}, which look like two spellings of one state",
            hint=f"Spell them alike, or declare the states: `{name} : {{a, b, …}}`.",
            place=place,
        )
        for text, place in places.items()
        if (other := first.setdefault(spelling_key(text), text)) != text
    ]
