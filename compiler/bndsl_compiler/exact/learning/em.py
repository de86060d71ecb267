"""One run of EM, sped up by SQUAREM (Varadhan and Roland) in a way that never lowers the objective."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.exact.learning import faults
from bndsl_compiler.exact.learning.design import by_cell
from bndsl_compiler.exact.learning.maximisation import Maximiser, Maximum, settled
from bndsl_compiler.exact.learning.priors import log_prior
from bndsl_compiler.exact.learning.source import EStep
from bndsl_compiler.exact.learning.statistics import Statistics
from bndsl_compiler.exact.learning.tables import shared_out, table_rows
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters
from bndsl_grammar.diagnostics import Error, error

_LEAST_SHARE = 1e-2  # of a probability or a variance that one leap may leave
_MOST_ALTERNATIONS = 200


@dataclass(frozen=True, slots=True, eq=False)
class Point:
    maximum: Maximum  # the parameters, as the M step left them
    statistics: Statistics  # expected under them
    objective: float

    @property
    def parameters(self) -> Parameters:
        return self.maximum.parameters


class Run:
    """`plain` runs take the textbook's steps, and never stop early. A run that fails raises `Error`."""

    def __init__(self, maximiser: Maximiser, expect: EStep, start: Parameters, rows: float, plain: bool) -> None:
        self._maximiser, self._expect, self._rows, self._plain = maximiser, expect, rows, plain
        self.point = self.evaluate(Maximum(dict(start)))
        self.trace: list[float] = []
        self.gain = math.inf  # for each row, of the last two steps
        self._longest_leap = 4.0

    def climb(self, steps: int, tolerance: float, report: Callable[[Run], None]) -> None:
        """Until the gain is below `tolerance`, or the run has taken `steps` in all."""
        while len(self.trace) < steps and not self.within(tolerance):
            report(self)
            first = self.point
            self.move_to(self._step(self._maximum(first)))
            if len(self.trace) < steps and not self._plain:
                ahead = self._maximum(self.point)
                self.move_to(self._leap(first.parameters, ahead) or self._step(ahead))
            self.gain = (self.point.objective - first.objective) / self._rows

    def within(self, tolerance: float) -> bool:
        return not self._plain and self.gain < tolerance

    def evaluate(self, maximum: Maximum) -> Point:
        statistics = self._expect(maximum.parameters)
        return Point(maximum, statistics, statistics.objective + log_prior(self._maximiser.network, maximum.parameters))

    def move_to(self, point: Point) -> None:
        """A step can lose only by rounding, or with an approximate E step; it is then not taken."""
        if self._plain or point.objective >= self.point.objective or not self.trace:
            self.trace.append(self.point.objective)
            self.point = point

    def _step(self, maximum: Maximum) -> Point:
        point = self.evaluate(maximum)
        if not math.isfinite(point.objective):
            hint = "A variance may have shrunk to nothing: `regularize` keeps it above 0."
            raise error("EM reached values under which the data has no finite likelihood", hint=hint)
        return point

    def _maximum(self, point: Point) -> Maximum:
        maximiser, distance = self._maximiser, math.inf
        problem = maximiser.problem(point.statistics)
        # The first step may move a gate's anchored row to 0, and only a full solve is sure to make up for that.
        rough = bool(self.trace) and not self._plain
        maximum = maximiser.step(problem, point.parameters, expected=True, rough=rough)
        if not self.trace:
            faults.check_determined(maximiser.network, problem, maximum)
        for _ in range(_MOST_ALTERNATIONS if self._plain and maximiser.alternates else 0):
            before, maximum = maximum, maximiser.step(problem, maximum.parameters, expected=True)
            if maximum.collapsed or settled(distance, distance := maximum.distance(before.parameters)):
                break
        for name, cells in maximum.collapsed.items():
            raise faults.collapse(maximiser.network.parameters[name], int(cells.argmax()))
        return maximum

    def _leap(self, first: Parameters, third: Maximum) -> Point | None:
        """Extrapolate three successive values, and take a plain step from there; None unless that gains."""
        second, scales = self.point.parameters, third.precision
        slopes = {name: second[name] - first[name] for name in scales}
        bends = {name: third.parameters[name] - second[name] - slopes[name] for name in scales}
        # Lengths in standard errors are free of units.
        slope, bend = (sum(np.nansum((d[name] * scales[name]) ** 2) for name in scales) for d in (slopes, bends))
        length = min(math.sqrt(slope / bend), self._longest_leap) if bend > 0 else 0
        if length <= 1:
            return None
        leapt = dict(third.parameters)
        for name in scales:
            value = first[name] + 2 * length * slopes[name] + length**2 * bends[name]
            leapt[name] = _valid(self._maximiser.network.parameters[name], np.asarray(value), leapt[name])
        with suppress(Error, np.linalg.LinAlgError):
            point = self._step(self._maximum(self._step(Maximum(leapt))))
            if point.objective >= self.point.objective:
                self._longest_leap *= 4 if length == self._longest_leap else 1
                return point
        self._longest_leap = max(2.0, length / 3)
        return None


def _valid(parameter: Parameter, value: Floats, safe: Floats) -> Floats:
    """The value, drawn back towards a safe one where it is past or near a boundary, which EM never leaves."""
    if parameter.kind is Kind.COEFFICIENT:
        return value if parameter.anchored is None else np.where(parameter.anchored, safe, value)
    if parameter.kind in (Kind.PROBABILITIES, Kind.CHANCE):
        rows = np.maximum(table_rows(parameter, value), _LEAST_SHARE * table_rows(parameter, safe))
        return shared_out(parameter, safe, rows)
    if len(parameter.own_axes) < 2:
        return np.asarray(np.maximum(value, _LEAST_SHARE * safe))
    cells, safe_cells = by_cell(parameter, value), by_cell(parameter, safe)
    units = np.sqrt(safe_cells.diagonal(axis1=1, axis2=2))
    units = np.where(units > 0, units, np.inf)
    for _ in range(8):
        margin = np.nan_to_num((cells - _LEAST_SHARE * safe_cells) / units[:, :, None] / units[:, None, :])
        if not (invalid := np.linalg.eigvalsh(margin)[:, :1, None] < -1e-15).any():
            return cells.reshape(value.shape)
        cells = np.where(invalid, (cells + safe_cells) / 2, cells)
    return np.where(invalid, safe_cells, cells).reshape(value.shape)
