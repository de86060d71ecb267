"""Maximises a mixed model's objective by Fisher scoring, corrected by limited-memory BFGS."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective, Point, Slopes
from bndsl_compiler.exact.groups.mixed.starts import starting_values
from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.em.quasi_newton import Secants
from bndsl_compiler.exact.learning.m_step.maximiser import Maximum
from bndsl_compiler.exact.learning.m_step.scales import scaled_parameters
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.learning.notes import fit_caveats, fit_notes
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import Fit, Method
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import error

_MEMORY, _MOST_TRIALS = 50, 30
_FAR = 0.5  # a larger promised gain means that the objective is not yet quadratic
_MOST_ROWS = 100  # the tolerance is for each row, up to so many
_ROUNDING = 1e-6  # a run that can go no further has converged if its next step promises less
NEAR_BOUNDARY = 1e-2  # in standard errors
_SHRUNK = 1e-6  # a response's standard deviation, as a share of its start, that may be collapsing


class Run:
    def __init__(self, objective: Objective, start: Floats, options: LearnOptions) -> None:
        self.objective, self._options, self.trace, self.converged = objective, options, list[float](), False
        self._tolerance = options.tolerance * min(objective.model.weights.sum(), _MOST_ROWS)
        self._bounded = np.append(np.zeros(objective.rank, dtype=bool), objective.coordinates.bounded[objective.others])
        limits, declared = scaled_parameters(objective.model.network), objective.model.network.parameters
        names = [objective.names[place] for place in objective.others]
        shapes = [n in limits and declared[n].kind is Kind.POSITIVE for n in names]
        ceilings = [math.exp(limits[n].high / 2) if shape else math.inf for n, shape in zip(names, shapes, strict=True)]
        self._ceilings = np.append(np.full(objective.rank, np.inf), ceilings)
        self.point, self.error = objective.evaluated(start, with_fixed=True), None
        self.slopes = self._slopes(self.point)

    def finish(self) -> None:
        """Climb by Laplace's method, then by as fine a rule as that maximum needs, and settle on any boundary."""
        objective = self.objective
        self.climb(max(self._tolerance, 1e-3 * bool(objective.method)))
        order = -1
        while objective.method and objective.order > order:
            order, (self.point, self.error) = objective.order, objective.refined(self.point)
            if objective.order != order:
                self.slopes, self.trace = self._slopes(self.point), [v for v in self.trace if v < self.point.value]
            self.climb(self._tolerance)
        near = self._bounded & (self.point.position**2 * self.slopes.information.diagonal() < NEAR_BOUNDARY**2)
        near &= (self.slopes.information.diagonal() > 0) & (np.abs(self.point.position) < self._ceilings)
        for place in np.flatnonzero(near) if self.converged else ():
            found = objective.at(self.point.position * (np.arange(len(near)) != place))
            if found and found.value > self.point.value - max(self._tolerance, 1e-13 * abs(found.value)):
                self.point = found

    def climb(self, tolerance: float) -> None:
        secants, self.converged = Secants(_MEMORY), False
        while len(self.trace) < self._options.iterations:
            report_progress(f"step {len(self.trace) + 1}, objective {self.point.value:.8g}")
            gradient = self.slopes.gradient
            weights = secants.weights(gradient) if len(secants) else None
            direction = _solved(
                self.slopes.information, gradient if weights is None else gradient - weights @ secants.changes[:, 1]
            )
            direction = direction if weights is None else secants.corrected(direction, weights)
            promised = float(direction @ gradient) / 2
            is_last = promised < tolerance
            found = self._line_search(direction, promised, 1 if is_last else _MOST_TRIALS)
            if not found and not is_last and len(secants):
                secants = Secants(_MEMORY)
                continue
            if found:
                self.trace.append(self.point.value)
                before, self.point = self.point, found
            if is_last or not found:
                rounding = _ROUNDING + 1e-12 * abs(self.point.value)
                self.converged = bool(promised < max(tolerance, rounding, self.error or 0.0))
                return
            self.slopes = self._slopes(found)
            if promised > _FAR and len(self.trace) < 10:
                secants = Secants(_MEMORY)
            else:
                secants.add(np.array([found.position - before.position, gradient - self.slopes.gradient]))
            self._check_collapse()

    def _slopes(self, point: Point) -> Slopes:
        """Hold each shape that has reached its ceiling and would go on."""
        gradient, information = map(np.nan_to_num, self.objective.slopes(point))
        free = (np.abs(point.position) < self._ceilings) | (gradient * point.position < 0)
        return Slopes(gradient * free, information * free * free[:, None])

    def _line_search(self, direction: Floats, promised: float, trials: int) -> Point | None:
        here, length = self.point, 1.0
        for _ in range(trials):
            position = here.position + length * direction
            if promised > _FAR:  # scoring is exact in a variance rather than its root, if the design is balanced
                growth = np.sqrt(np.maximum(1 + 2 * length * direction / here.position, 0.01))
                position = np.where(self._bounded & (here.position != 0), here.position * growth, position)
            found = self.objective.at(np.clip(position, -self._ceilings, self._ceilings), self.objective.model.gaussian)
            if found and found.value > here.value:
                return found
            if length * promised < 1e-15 * abs(here.value):
                break
            length *= max(0.1, 0.5 / (1 - (found.value - here.value) / (2 * length * promised))) if found else 0.1
        return None

    def _check_collapse(self) -> None:
        """Refuse a response's variance whose every fall still raises the likelihood."""
        objective, position = self.objective, self.point.position
        for place in np.flatnonzero(self._bounded & (np.abs(position) < _SHRUNK * np.abs(objective.start))):
            if self.slopes.gradient[place] * position[place] < -0.5:
                name = objective.names[objective.others[place - objective.rank]]
                raise diagnostics.collapse(objective.model.network.parameters[name], 0, objective.model.network)


def fit_mixed(model: MixedModel, supplied: Parameters, options: LearnOptions, rng: np.random.Generator) -> Fit:
    network = model.network
    start, guessed = starting_values(model, supplied, rng)
    objective, runs = Objective(model, start, options.reml), list[Run]()
    for number in range(options.restarts or 1):
        scales = np.exp(rng.normal(0, 1.5, len(objective.start))) if number else 1.0
        objective.order, spreads = (
            0,
            np.append(np.zeros(objective.rank), objective.coordinates.bounded[objective.others]),
        )
        try:
            runs.append(run := Run(objective, objective.start * scales**spreads, options))
        except np.linalg.LinAlgError:
            raise error(
                "the values that `learn` starts from are not valid", hint="Change them, or leave them out."
            ) from None
        run.finish()
    run = max(runs, key=lambda run: run.point.value)
    values, coordinates = objective.values(run.point.position), objective.coordinates
    unused = np.zeros(len(coordinates.origin), dtype=bool)
    unused[objective.linear] = ~objective.basis.any(axis=1) & ~objective.raw_columns.any(axis=1)
    unused[objective.others] = ((run.point.position == objective.start) & ~run.slopes.information.any(axis=0))[
        objective.rank :
    ]
    entries = {name: chart.entries(unused[coordinates.spans[name]]) for name, chart in coordinates.charts.items()}
    maximum = Maximum(dict(values), uninformed={name: flags for name, flags in entries.items() if flags.any()})
    if lacking := sorted(guessed & maximum.uninformed.keys()):
        raise diagnostics.no_rows(network, lacking)
    boundary = _boundary_notes(model, values)
    fit = Fit(values, objective.loglik(run.point), len(run.trace), run.converged, tuple(run.trace), len(runs))
    return replace(
        fit,
        notes=(*(note.text for note in boundary), *fit_notes(network, supplied, maximum)),
        caveats=(*boundary, *fit_caveats(network, supplied, maximum)),
        approximate=objective.method,
        method=Method.SCORING,
        error=run.error,
        restricted_loglik=fit.loglik + objective.restriction(run.point) if options.reml else None,
    )


def _solved(information: Floats, gradient: Floats) -> Floats:
    """Solve in the directions that have information, whatever their units."""
    scales = np.where((diagonal := information.diagonal()) > 0, diagonal, np.inf) ** -0.5
    eigenvalues, vectors = np.linalg.eigh(information * scales * scales[:, None])
    return scales * (vectors @ ((gradient * scales) @ vectors / np.where(eigenvalues > 1e-13, eigenvalues, np.inf)))


def _boundary_notes(model: MixedModel, values: Parameters) -> list[Note]:
    notes = []
    for effect, read in model.noise_parameters.items():
        for parameter in (p for name, p in model.network.parameters.items() if name in read and p.any_free):
            if (
                parameter.kind.is_variance
                and (cells := _singular(covariances(parameter, values[parameter.name]))).any()
            ):
                label, groups = (
                    diagnostics.cell_name(parameter, int(cells.argmax())),
                    model.network.variables[effect].groups,
                )
                what = "singular" if values[parameter.name].any() and parameter.own_axes else "at 0"
                text = f"The maximum has `{label}` {what}, on the boundary: the data shows no variation of `{effect}` "
                text += f"between levels of `{', '.join(groups)}`{' in some direction' * (what == 'singular')}."
                notes.append(Note(text, {parameter.name: cells.reshape(parameter.shape[: len(parameter.indexes)])}))
    return notes


def _singular(matrices: Floats) -> Flags:
    sds = np.sqrt(matrices.diagonal(axis1=1, axis2=2))
    units = np.where(sds > 0, sds, 1.0)
    return np.linalg.eigvalsh(matrices / units[:, None] / units[..., None])[:, 0] < 1e-14
