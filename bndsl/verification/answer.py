"""A step's result as data: its JSON entry, with a record of which numbers a check has read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bndsl.verification.record import UncheckedPart
from bndsl_compiler.ir.parameters import Floats
from bndsl_grammar.diagnostics import Diagnostic, Error

_Path = tuple[str | int, ...]
_FEWEST_DIGITS, _MOST_DIGITS = 3, 12


class MalformedAnswer(Error):
    """An entry that does not have the form of its step's result."""


@dataclass(frozen=True, eq=False)
class Answer:
    """A part of an entry. It is falsy if the entry leaves it out or has null there, as a hand-worked one may.

    A check reads what it compares with `numbers`. Whatever it does not read is reported as unchecked, so a number
    cannot be added to an entry and pass for verified.
    """

    value: Any  # reading it directly does not count as a check
    path: _Path = ()
    # All the parts of an entry share these two records.
    _marks: dict[_Path, str] = field(default_factory=dict)  # why a part is unchecked, or "" if it is ignored
    _read: dict[_Path, bool] = field(default_factory=dict)  # for each part that was read, whether it was given

    def __getitem__(self, key: str | int) -> Answer:
        if isinstance(key, str):
            if self and not isinstance(self.value, Mapping):
                raise self.malformed("an object")
            found = self.value.get(key) if self else None
        else:
            if self and not _is_list(self.value):
                raise self.malformed("a list")
            found = self.value[key] if key < len(self) else None
        return replace(self, value=found, path=(*self.path, key))

    def __bool__(self) -> bool:
        return self.value is not None and (not isinstance(self.value, float) or math.isfinite(self.value))

    def __len__(self) -> int:
        return len(self.value) if isinstance(self.value, Mapping) or _is_list(self.value) else 0

    def __iter__(self) -> Iterator[Answer]:
        """Iterate over the items of a list."""
        if self and not _is_list(self.value):
            raise self.malformed("a list")
        return (self[position] for position in range(len(self)))

    def items(self) -> list[tuple[str, Answer]]:
        if self and not isinstance(self.value, Mapping):
            raise self.malformed("an object")
        return [(key, self[key]) for key in self.value] if self else []

    @property
    def place(self) -> str:
        return "/".join(map(str, self.path))

    def numbers(self, shape: tuple[int, ...] | None = None) -> Floats:
        """Return the numbers, with NaN where none is given, and mark them as checked.

        Axes of length 1 may be absent, so a scalar's mean can be read as a vector.
        """
        found = self._array()
        if shape is not None:
            lengths = [n for n in shape if n != 1]
            if self and [n for n in found.shape if n != 1] != lengths:
                raise self.malformed(f"{' × '.join(map(str, lengths))} numbers" if lengths else "a number")
            found = found.reshape(shape) if self else np.full(shape, np.nan)
        self._read[self.path] = bool(self)
        return found

    def stated(self, shape: tuple[int, ...] = ()) -> Floats:
        """Like `numbers`, but only null means that a number is left out.

        An infinity is kept. A NaN in the entry becomes an infinity, so that it matches no finite number.
        """
        found = self.numbers(shape)
        if self.value is None or not np.isnan(found).any():
            return found
        cells = np.resize(np.array(self.value, object), shape)
        not_finite = np.isnan(found) & (cells != np.array(None))
        return np.where(not_finite, np.where(cells == -np.inf, -np.inf, np.inf), found)

    def number(self) -> float:
        """Return the one number, or NaN if it is not given, and mark it as checked."""
        return float(self.numbers(()))

    @property
    def rounding(self) -> Floats:
        """Half a unit in the last digit of each number, in the shape as given. See `rounding`."""
        return rounding(self._array())

    @property
    def has_number(self) -> bool:
        return _has_number(self.value)

    def unchecked(self, reason: str) -> None:
        """List this part as not checked, or not in full. `reason` is a clause in lower case, with no full stop."""
        if self:
            self._marks[self.path] = reason

    def ignore(self, *keys: str) -> None:
        """Mark these keys, or else this whole part, as needing no check. A count of iterations is an example."""
        self._marks.update({(*self.path, key): "" for key in keys} if keys else {self.path: ""})

    def malformed(self, expected: str) -> Error:
        return MalformedAnswer(Diagnostic(f"`{self.place}` must be {expected}"))

    def left_unchecked(self, reason: str, compared: bool = True) -> tuple[UncheckedPart, ...]:
        """Return the parts listed by `unchecked`, and then, with this reason, the numbers that nothing has read.

        If nothing was `compared`, those that were read are included.
        """
        listed = [UncheckedPart("/".join(map(str, path)), why) for path, why in self._marks.items() if why]
        settled = self._marks.keys() | {path for path, given in self._read.items() if compared or not given}
        above = {path[:end] for path in settled for end in range(len(path))} | {self.path}
        return (*listed, *(UncheckedPart(part.place, reason) for part in self._unread(settled, above)))

    def _unread(self, settled: set[_Path], above: set[_Path]) -> Iterator[Answer]:
        """Yield the largest parts that hold numbers and nothing settled. `above` holds the settled parts' ancestors."""
        if self.path in settled:
            return
        if self.path in above:
            for part in (self[key] for key in self.value) if isinstance(self.value, Mapping) else self:
                yield from part._unread(settled, above)
        elif _has_number(self.value):
            yield self

    def _array(self) -> Floats:
        try:
            found = np.asarray(self.value, float)
        except (TypeError, ValueError, OverflowError):
            raise self.malformed("a number, or lists of numbers of equal length") from None
        return np.where(np.isfinite(found), found, np.nan)


def rounding(numbers: ArrayLike) -> Floats:
    """Return half a unit in the last digit of each number, which is 0 for one written at full precision.

    A number counts as having at least three digits, so 0.5 stands for 0.500 and not for 0.54. Zeros before the
    decimal point are digits too. From 0.001 up, four decimals are enough, since bndsl prints probabilities so.
    """
    numbers = np.abs(np.nan_to_num(np.asarray(numbers, float)))
    found = np.zeros(numbers.shape)
    with np.errstate(all="ignore"):
        leading = 10.0 ** np.floor(np.log10(numbers))
        for digits in range(_MOST_DIGITS, _FEWEST_DIGITS - 1, -1):
            unit = leading * 10.0 ** (1 - digits)
            scaled = numbers / unit
            found = np.where(np.abs(scaled - np.round(scaled)) <= 1e-15 * scaled, unit / 2, found)
        four_decimals = (numbers >= 0.001) & (np.round(numbers, 4) == numbers)
    return np.clip(found, 5e-5 * four_decimals, 0.5)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _has_number(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fiu" and bool(np.isfinite(value).any())
    if isinstance(value, Mapping):
        return any(map(_has_number, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_number, value))
    return type(value) is int or (type(value) is float and math.isfinite(value))
