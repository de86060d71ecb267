"""One run of the optimiser: Fisher scoring if `scoring.choice` says so, and else EM with quasi-Newton acceleration.

In expectation-maximisation (Dempster, Laird and Rubin, 1977), `Point.statistics` is the E step and `Run._m_step` is the
M step. A quasi-Newton step replaces an EM step only if it raises the objective. Where scoring finds no regular maximum,
EM starts afresh, since it can say what is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.degenerate.variance_collapse import CollapseMonitor
from bndsl_compiler.exact.learning.em.gradient import PositionTransform, gradient, transforms_of
from bndsl_compiler.exact.learning.em.noiseless import Noiseless
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.em.quasi_newton import Iterate, QuasiNewton
from bndsl_compiler.exact.learning.m_step.maximiser import Maximum, settled
from bndsl_compiler.exact.learning.scoring.search import Scoring, Stalled
from bndsl_compiler.ir.network import case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.results import Fit, Method
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error, error

_INITIAL_EM_STEPS = 3  # far from a maximum, EM steps gain the most
_COLLAPSE_INTERVAL = 3  # steps between two checks for a collapsing variance
_MAX_ALTERNATIONS = 200
_FAR = 0.5  # a larger predicted gain means that the objective is not yet quadratic
_TRUST = 4  # the factor by which a step may then promise more than the last one gained, or than EM's
_MOST_TRIALS = 8  # in one line search
_LINEAR_GAIN = 0.85  # a step that gains a larger share of what its slope predicts is lengthened
_MOST_ROWS = 1e4  # gains are divided by no more rows than this, so that a large table stops as near its maximum
_ROUNDING = 1e-14  # relative to the objective; a smaller gain is lost to rounding
_ACCURATE = 1e-11  # the relative rounding error up to which scoring's log likelihood is reported


class Run:
    """A search from one start. A `plain` run takes only EM steps and never stops early. A failure raises `Error`."""

    point: Point
    trace: list[float]  # the objective before each step
    gains: list[float]  # each step's rise in the objective, per row
    _scoring: Scoring | None

    def __init__(self, objective: Objective, start: Parameters, plain: bool) -> None:
        self._objective, self._maximiser, self._start, self._plain = objective, objective.maximiser, start, plain
        self._rows = min(objective.source.total_weight, _MOST_ROWS)
        self._begin_em(start)
        if not plain and objective.likelihood:
            with suppress(Stalled):
                self._scoring = Scoring(objective.likelihood, start)
                self.point.objective = self._scoring.score.loglik

    def iterate(self, steps: int, tolerance: float, report: Callable[[Run], None]) -> None:
        """Take steps until the gain per row is below `tolerance`, or the run has taken `steps` in total."""
        while len(self.trace) < steps and not self.has_converged(tolerance):
            report(self)
            if self._scoring:
                self._scoring_step(self._scoring)
            else:
                self._em_iteration(tolerance)

    def finish(self, options: LearnOptions) -> tuple[Point, Fit]:
        """Return the last point and the fit, whose `loglik` is NaN if it must be computed apart."""
        if self._scoring and self._is_regular(self._scoring):
            self.point.maximum = Maximum(dict(self.point.parameters), regular=True)
        elif self._scoring:
            self._confirm_by_em(options)
        maximiser, point, scoring = self._maximiser, self.point, self._scoring
        if scoring:
            point.vanishing = scoring.coordinates.parts(scoring.numbers, scoring.vanishing)
            point.sign_notes = factors.sign_notes(scoring.numbers) if (factors := self._objective.factors) else None
            loglik = point.objective if scoring.rounding < _ACCURATE * abs(point.objective) else math.nan
            approximate = ""
        else:
            regularized = any(parameter.regularizer for parameter in maximiser.network.parameters.values())
            loglik = math.nan if regularized else point.statistics.objective
            approximate = point.statistics.approximate
        if maximiser.needs_newton:  # only a fresh start shows whether Newton's method diverges
            start = blank(maximiser.network, self._objective.supplied)
            point.maximum.diverging = maximiser.step(point.problem, start, expected=True).diverging
        converged, trace = self.has_converged(options.tolerance), tuple(self.trace)
        fit = Fit(point.parameters, loglik, len(trace), converged, trace, approximate=approximate)
        return point, replace(fit, method=Method.SCORING if scoring else Method.EM)

    def branch(self, values: Parameters, tolerance: float) -> Run:
        """Start a run from other values. If they fit at least as well, it inherits this run's history."""
        run = Run(self._objective, values, self._plain)
        if (gain := run.point.objective - self.point.objective) >= -tolerance:
            if not self._scoring:
                run.point.maximum = replace(self.point.maximum, parameters=dict(values))
            run.trace, run.gains, run._accelerated = list(self.trace), list(self.gains), self._accelerated
            if gain > tolerance:
                run.gains.append(gain / self._rows)
        return run

    def has_converged(self, tolerance: float) -> bool:
        """EM needs three small gains, the last from a plain step, since one proves little where it is slow."""
        if self._scoring:
            return bool(self.trace) and self._scoring.settled(tolerance * self._rows)
        return not self._plain and not self._accelerated and max(self.gains[-3:]) < tolerance

    @property
    def contested(self) -> bool:
        """Whether scoring has taken a variance to 0, or the number of factors is in doubt."""
        if not (scoring := self._scoring):
            return False
        factors = self._objective.factors
        return bool(scoring.vanishing.any() or (factors and factors.in_doubt(scoring.numbers)))

    def _begin_em(self, start: Parameters) -> None:
        self._scoring = None
        self.point = Point(self._objective, start, Maximum(dict(start)))
        self.trace, self.gains = [], [math.inf]
        self._newton = QuasiNewton()
        self._accelerated = False  # whether the last step was a quasi-Newton step
        self._collapse_monitor = CollapseMonitor()

    @cached_property
    def _transforms(self) -> dict[str, PositionTransform]:
        return transforms_of(self._maximiser, self._start)

    @cached_property
    def _movable(self) -> Flags:
        """Flags for the entries of all positions, of which those of a diagonal covariance are mostly fixed."""
        return np.concatenate([np.zeros(0, bool), *(own.movable() for own in self._transforms.values())], axis=None)

    @cached_property
    def _noiseless(self) -> Noiseless:
        return Noiseless(self._maximiser, self._start)

    def _is_regular(self, scoring: Scoring) -> bool:
        """Return whether the rows inform every coordinate, and leave open at most weights on hidden variables."""
        network, flags = self._maximiser.network, scoring.open_coordinates()
        if flags.any() and not self._objective.factors:
            terms = (term for cases in network.nodes.values() for case in cases for term in case_terms(case))
            elsewhere = {t.coefficient for t in terms if not (t.parent and network.variables[t.parent.name].hidden)}
            for name, ids in self._maximiser.unknowns.ids.items():
                if name not in elsewhere:
                    flags[ids[ids >= 0]] = False
        return scoring.informed and not flags.any()

    def _confirm_by_em(self, options: LearnOptions) -> None:
        """Go on with EM if an M step would still move the coefficients from where scoring has converged.

        The M step tells collinear parents from a ridge, and resolves directions that the information loses.
        """
        maximiser, point = self._maximiser, self.point
        diagnostics.check_determined(maximiser.network, point.problem, point.maximum)
        stepped = {name: point.m_step.parameters[name] for name in maximiser.unknowns.ids if point.m_step}
        gap = point.maximum.distance({**point.parameters, **stepped})
        if self.has_converged(options.tolerance) and gap**2 > 1e-3 + 1e3 * options.tolerance * self._rows:
            self._scoring = None
            self.gains = [*self.gains, math.inf]
            self.iterate(options.iterations, options.tolerance, lambda _: None)

    def _scoring_step(self, scoring: Scoring) -> None:
        try:
            scoring.step()
        except Stalled:
            self._begin_em(self._start)
            return
        self.trace.append(self.point.objective)
        self.gains.append((scoring.score.loglik - self.point.objective) / self._rows)
        factors = self._objective.factors
        values = factors.values if factors else partial(scoring.coordinates.values, fixed=self._start)
        self.point = Point(self._objective, partial(values, scoring.numbers))
        self.point.objective = scoring.score.loglik

    def _em_iteration(self, tolerance: float) -> None:
        """Take a quasi-Newton step if one is due and gains, and otherwise a step of EM."""
        accelerate = not self._plain and len(self.trace) >= _INITIAL_EM_STEPS and max(self.gains[-2:]) >= tolerance
        if accelerate and len(self.trace) % _COLLAPSE_INTERVAL == 0:
            self._check_collapse()
        accelerated = self._quasi_newton_step() if accelerate else None
        point = accelerated or self._em_step()
        self._accelerated = accelerated is not None
        self.gains.append((point.objective - self.point.objective) / self._rows)
        # An approximate E step may lower the objective. A fall within rounding stands, since its sign is chance.
        fell = point.objective < self.point.objective - _ROUNDING * abs(point.objective)
        if self._plain or not fell or not self.trace:
            self.trace.append(self.point.objective)
            self.point = point

    def _check_collapse(self) -> None:
        for name, cell in self._collapse_monitor.collapsed(self._m_step(self.point).shrinkages):
            raise diagnostics.collapse(self._maximiser.network.parameters[name], cell)

    def _evaluate(self, maximum: Maximum) -> Point:
        return Point(self._objective, maximum.parameters, maximum)

    def _trial(self, maximum: Maximum, values: Parameters) -> Point | None:
        with suppress(Error, np.linalg.LinAlgError):
            point = self._evaluate(replace(maximum, parameters={**maximum.parameters, **values}))
            return point if math.isfinite(point.objective) else None
        return None

    def _em_step(self) -> Point:
        point = self._evaluate(self._m_step(self.point))
        if not math.isfinite(point.objective):
            hint = "A variance may have shrunk to 0: `regularize` keeps it above 0."
            raise error("EM reached values under which the data has no finite likelihood", hint=hint)
        return self._noiseless_step(point) if self._noiseless.groups else point

    def _noiseless_step(self, point: Point) -> Point:
        noiseless, problem = self._noiseless, point.problem
        gradients = noiseless.gradients(self._objective.e_step, problem, point.parameters)
        step = noiseless.step(problem, point.parameters, gradients)
        for name, group in list(noiseless.groups.items()):
            point = self._line_search(point, name, step * group.unknowns, gradients[0])
        self._newton = QuasiNewton()  # the line search rescaled the steps in its memory
        return point

    def _line_search(self, point: Point, group: str, step: Floats, grad: Floats) -> Point:
        @cache
        def along(length: float) -> Point | None:
            return self._trial(point.maximum, self._maximiser.unknowns.moved(point.parameters, length * step))

        def gain(length: float) -> float:
            return found.objective - point.objective if (found := along(length)) else -math.inf

        length = self._noiseless.line_search(group, float(step @ grad), gain)
        return (along(length) if length else None) or point

    def _m_step(self, point: Point) -> Maximum:
        if point.m_step:
            return point.m_step
        maximiser, problem, distance = self._maximiser, point.problem, math.inf
        # The first step may move a softmax's anchored row to 0, and only a full solve is sure to compensate.
        maximum = maximiser.step(problem, point.parameters, expected=True, rough=bool(self.trace) and not self._plain)
        if not self.trace:
            diagnostics.check_determined(maximiser.network, problem, maximum)
        for _ in range(_MAX_ALTERNATIONS if self._plain and maximiser.alternates else 0):
            before, maximum = maximum, maximiser.step(problem, maximum.parameters, expected=True)
            if maximum.collapsed or settled(distance, distance := maximum.distance(before.parameters)):
                break
        for name, cells in maximum.collapsed.items():
            raise diagnostics.collapse(maximiser.network.parameters[name], int(cells.argmax()), maximiser.network)
        point.m_step = maximum
        return point.m_step

    def _quasi_newton_step(self) -> Point | None:
        """Search along the quasi-Newton direction: backtrack until it gains, or extend while the gain is linear."""
        current, maximum = self.point, self._m_step(self.point)
        best, length = None, 1.0
        with suppress(Error, np.linalg.LinAlgError):
            iterate = self._as_iterate(current)
            direction = self._newton.direction(iterate)
            promised = float(direction @ iterate.gradient)
            known = max(float(iterate.em_step @ iterate.gradient), self.gains[-1] * self._rows)
            predicted = min(promised, max(_TRUST * known, _FAR))
            direction = direction * (predicted / promised if promised else 0.0)
            for _ in range(_MOST_TRIALS):
                if not length * predicted > _ROUNDING * abs(current.objective):
                    break
                trial = self._trial(maximum, self._moved(current.parameters, length * direction))
                ratio = (trial.objective - current.objective) / (length * predicted) if trial else -math.inf
                if trial and trial.objective > (best or current).objective:
                    self._m_step(trial)  # raises if a variance collapses there
                    best = trial
                if best and (best is not trial or length < 1 or ratio < _LINEAR_GAIN or predicted * length > 4 * _FAR):
                    break
                length *= 4 if best else max(0.1, 0.5 / (1 - ratio))
        if not best:
            self._newton.reset()
        return best

    def _as_iterate(self, point: Point) -> Iterate:
        problem, maximum, transforms, values = point.problem, self._m_step(point), self._transforms, point.parameters
        coefficients = self._noiseless.gradients(self._objective.e_step, problem, values)
        stepped: Parameters = maximum.parameters
        if self._noiseless.groups:
            stepped = self._maximiser.unknowns.moved(stepped, self._noiseless.step(problem, values, coefficients))
        gradients = gradient(self._maximiser, transforms, problem, values, coefficients)
        parts = [transform.position(values[name]) for name, transform in transforms.items()]
        parts += [gradients[name][0] for name in transforms]
        parts += [transform.position(stepped[name]) for name, transform in transforms.items()]
        vectors = np.concatenate([np.zeros(0), *parts], axis=None).reshape(3, -1).compress(self._movable, axis=1)
        vectors[2] -= vectors[0]  # the rows are now the position, the gradient and EM's step
        return Iterate(*(vectors if math.isfinite(vectors.sum()) else np.nan_to_num(vectors)))

    def _moved(self, parameters: Parameters, direction: Floats) -> Parameters:
        move = np.zeros(len(self._movable))
        move[self._movable] = direction
        values, start = {}, 0
        for name, transform in self._transforms.items():
            stop = start + math.prod(transform.shape)
            values[name] = transform.moved(parameters[name], move[start:stop].reshape(transform.shape))
            start = stop
        return values


def after_two_em_steps(objective: Objective, start: Parameters) -> Maximum:
    run = Run(objective, start, plain=True)
    run.iterate(2, 0, lambda _: None)
    return run.point.maximum
