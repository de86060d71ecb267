"""Maximises the objective directly from several starts, and says what is irregular about the best maximum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.canonical.invertibility import filters
from bndsl_compiler.exact.learning.canonical.label_switching import Labelling
from bndsl_compiler.exact.learning.canonical.relabelling import relabelled_into_order
from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.derivatives.surface import Regular, Surface, at_maximum
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Maximum
from bndsl_compiler.exact.learning.m_step.scales import scaled_parameters
from bndsl_compiler.exact.learning.nonlinear.ascent import Ascent
from bndsl_compiler.exact.learning.nonlinear.rays import unbounded
from bndsl_compiler.exact.learning.nonlinear.starts import NonlinearStarts, in_order
from bndsl_compiler.exact.learning.nonlinear.structure import (
    all_cases,
    expression_sources,
    inner_parameters,
    skeleton,
    without_order,
)
from bndsl_compiler.exact.learning.posterior.mode import check_has_mode, funnel_notes
from bndsl_compiler.exact.learning.posterior.priors import general_prior
from bndsl_compiler.exact.learning.source import LocalRows, RowSource
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.notes import WHOLE, Note
from bndsl_compiler.ir.parameters import Flags, Kind, Parameters
from bndsl_compiler.ir.priors import general_priors, is_narrowed
from bndsl_compiler.ir.results import Fit, Method
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import Error, error, listing

_LEAST_STARTS, _LEAST_WITH_STATES, _MOST_STARTS = 3, 5, 24
_MOST_FAILURES = 3  # with no success
_RUN_STEPS, _RUN_TOLERANCE = (50, 100, 200), 1e-4  # of a run during the search
_MOST_STEPS = 1000  # of all runs together
_SAME = 0.01  # objectives that are nearer belong to one maximum
_MOST_ROWS = 1e4  # as for EM's tolerance
_LARGE_SHAPE = 1e3  # a smaller one has not run off
_BARRIERS = (1e-1, 1e-3, 1e-5, 1e-7)


def by_direct_search(
    network: Network,
    supplied: Parameters,
    source: RowSource,
    options: LearnOptions,
    rng: np.random.Generator,
    starts: Sequence[Parameters],
    unordered: Parameters | None,
) -> tuple[Network, Statistics, Maximum, Fit]:
    """Return the `skeleton` at the maximum, its statistics, its diagnostics and the fit.

    At first `ordered` only names the hidden states. It is a constraint once `unordered`, that first maximum, is given.
    Any `starts` are in order, and take the place of the search's own.
    """
    for case in all_cases(network):
        read = with_sources(network.parameters, case_parameters(case))
        if case.distribution.family == "Uniform" and read & expression_sources(network):
            hint = "Write each bound as a plain parameter, and derive what you need from them with `:=`."
            raise error("a bound of a `Uniform` that is an expression cannot be learned", case.span, hint)
    search = _Search(network if unordered or starts else without_order(network), supplied, source, options, rng)
    search.run(unordered, starts)
    failures, failed = search.failures, math.inf
    for run, start in search.runs[:3]:
        if run.objective > failed - _SAME:  # it has the same fault, even if that is harder to see
            continue
        failed = run.objective
        try:
            return search.finished(run, start, network)
        except Error as failure:
            failures.insert(0, failure)
    raise failures[0]


class _Search:
    def __init__(
        self, network: Network, supplied: Parameters, source: RowSource, options: LearnOptions, rng: np.random.Generator
    ) -> None:
        self._network, self._supplied, self._source, self._options = network, supplied, source, options
        self._sample = source.sample(network)
        self._starts = NonlinearStarts(network, supplied, self._sample, rng)
        # A given start may lie on a plateau, or lead to the saddle of a product. With states, it also names them.
        self._has_states = any(variable.discrete for variable in self._starts.hidden)
        blanks, sources = blank(network, supplied), () if self._has_states else expression_sources(network)
        self._later = NonlinearStarts(network, {**supplied, **{n: blanks[n] for n in sources}}, self._sample, rng)
        ordered = {name for name, parameter in network.parameters.items() if parameter.ordered}
        self._prior = general_prior(network)
        self._constrained = expression_sources(network) | ordered  # which the M step does not understand
        self._filters = list(filters(network, {variable.name for variable in self._starts.hidden}))
        self._tolerance = options.tolerance * min(source.total_weight, _MOST_ROWS)
        self._made: Surface | None = None
        # The runs of the search see only the sample, and the best one goes on with all the rows.
        self._seen = LocalRows(self._sample) if self._sample.total_weight < source.total_weight else source
        self.runs: list[tuple[Ascent, Parameters]] = []  # each with its start, the best first
        self.failures: list[Error] = []

    @property
    def _surface(self) -> Surface:
        """It is planned at the first valid start."""
        assert self._made
        return self._made

    @property
    def _count(self) -> int:
        return len(self.runs) + len(self.failures)

    @property
    def _arrivals(self) -> int:
        return sum(abs(run.objective - self.runs[0][0].objective) < _SAME for run, _ in self.runs)

    def run(self, unordered: Parameters | None, starts: Sequence[Parameters]) -> None:
        while self._count < len(starts) if starts else not self._is_over():
            try:
                if starts:
                    start = starts[self._count]
                elif unordered and not self._count:
                    start = in_order(self._network, relabelled_into_order(self._network, unordered))
                    start = with_derived(self._network.parameters, start)
                else:
                    start = (self._later if self._count else self._starts).start(self._count)
                run = self._begun(start)
                for steps in _RUN_STEPS:
                    run.run(min(steps, self._options.iterations), _RUN_TOLERANCE)
                    if run.converged:
                        break
                    check_has_mode(self._network, start, run.values, self._surface.value)
                    # A run in which a variance collapses would go on for ever, and seem the best.
                    self._diagnosed(objective := self._objective(run.values), Point(objective, run.values))
            except Error as failure:
                self.failures.append(failure)
                continue
            # Among the runs to one maximum, the earliest comes first.
            self.runs.insert(sum(other.objective > run.objective - _SAME for other, _ in self.runs), (run, start))

    def finished(self, run: Ascent, start: Parameters, declared: Network) -> tuple[Network, Statistics, Maximum, Fit]:
        """Take a run to convergence, and put its maximum in canonical form."""
        if self._seen is not self._source:
            self._seen, self._made = self._source, None
        if run.surface is not self._made:
            run = self._begun(run.values)
        network, surface, options, notes = self._network, self._surface, self._options, list[Note]()
        run.run(options.iterations, self._tolerance, newton=True)
        if surface.fenced or (not run.converged and len(run.trace) < options.iterations and surface.walled):
            run = self._along_the_wall(run, start, notes)
        check_has_mode(network, start, run.values, surface.value if run.converged else None)
        notes += funnel_notes(network, run.values)
        run = self._invertible(run)
        self._stop_at_limits(run)
        values = self._with_usual_signs(run.values, run.objective)
        point = Point(objective := self._objective(values), values)
        if self._starts.hidden:
            labelling = Labelling(objective, self._sample, point, declared)
            notes += labelling.notes
            objective = self._objective(labelling.point.parameters)
            point = Point(objective, labelling.point.parameters)
        maximum = self._diagnosed(objective, point)
        notes += self._check_bounded(run)
        values = point.parameters
        if run.converged:
            coordinates = Coordinates(network.parameters, values)
            regular = at_maximum(surface, coordinates)
            notes += self._irregular_entries(coordinates, regular)
            values = self._on_the_boundary(coordinates, regular.boundary, run.objective) or values
            maximum = replace(maximum, parameters=dict(values))
        fit = Fit(
            values,
            self._source.loglik(network, values),
            len(run.trace),
            run.converged,
            tuple(run.trace),
            self._count,
            tuple(self._notes(run)),
            tuple(notes),
            surface.approximate,
            Method.QUASI_NEWTON,
            rivals=tuple(other.values for other, _ in self.runs[1:]),
        )
        return objective.maximiser.network, point.statistics, maximum, fit

    def _is_over(self) -> bool:
        """Stop when the best maximum has been reached again. Starts that disagree call for more."""
        if wanted := self._options.restarts if self._later.unset else 1:
            return self._count >= wanted
        if not self.runs:
            return self._count >= _MOST_FAILURES * (1 + 2 * bool(self._starts.hidden))
        if (best := self.runs[0][0]).rough and best.converged and not self._has_states:
            return True  # each step is a hundred times as dear
        least = _LEAST_WITH_STATES if self._has_states else _LEAST_STARTS
        unanimous = self._arrivals == len(self.runs)
        if self._count >= least and sum(len(run.trace) for run, _ in self.runs) > _MOST_STEPS:
            return True
        if self._count >= _MOST_STARTS or self._arrivals >= _LEAST_WITH_STATES:
            return True
        return self._count >= least * (2 - unanimous) and self._arrivals > 1

    def _begun(self, values: Parameters) -> Ascent:
        self._made = self._made or Surface(self._network, values, self._seen)
        run = Ascent(self._surface, self._network.parameters, values)
        if not math.isfinite(run.objective):
            self._seen.loglik(self._network, values)  # raises an error that names the row
            raise error("the values that `learn` starts from are not valid", hint="Change them, or leave them out.")
        return run

    def _along_the_wall(self, stalled: Ascent, start: Parameters, notes: list[Note]) -> Ascent:
        """Reach a maximum at the bound of a derived value from inside, by a vanishing log barrier."""
        surface, run = self._surface, self._begun(start)
        for surface.barrier in _BARRIERS:
            run.run(self._options.iterations, max(self._tolerance, 1e-10), newton=True)
        surface.barrier = 0.0
        run.objective = surface.value(run.values)
        if not run.converged or run.objective < stalled.objective - 1e-5:
            return stalled
        names = surface.at_fence(run.values)
        if names or not surface.fenced:
            what = listing(names) if names else "an expression"
            notes.append(Note(f"The maximum has {what} at the edge of its valid values; `learn` stops just short."))
        return run

    def _invertible(self, run: Ascent) -> Ascent:
        """Prefer the invertible moving average, if it fits as well."""
        for ma_filter in self._filters:
            with suppress(Error, np.linalg.LinAlgError):
                if values := ma_filter.invertible_equivalent(run.values, 0.0):
                    other = self._begun(with_derived(self._network.parameters, values))
                    other.run(self._options.iterations, self._tolerance, newton=True)
                    if other.objective > run.objective - 1e-6:
                        other.trace = [value for value in run.trace if value < other.objective] or other.trace
                        run = other
        return run

    def _stop_at_limits(self, run: Ascent) -> None:
        """Put a shape that runs off towards another family at its limit, where the M step would stop it."""
        declared = self._network.parameters
        for name, limits in scaled_parameters(self._network).items():
            if (parameter := declared[name]).kind is not Kind.POSITIVE or limits.high == math.inf:
                continue
            limit, large = math.exp(limits.high), parameter.free & (run.values[name] > _LARGE_SHAPE)
            entries = np.arange(large.size).reshape(large.shape)
            for moved in [large] if parameter.tied and large.any() else (entries == own for own in entries[large]):
                values = with_derived(declared, {**run.values, name: np.where(moved, limit, run.values[name])})
                beyond = name not in self._constrained and (run.values[name][moved] > limit).all()
                if (objective := self._surface.value(values)) > run.objective - 1e-6 or beyond:
                    run.values, run.objective = values, objective

    def _with_usual_signs(self, values: Parameters, objective: float) -> Parameters:
        """Where the sign of an entry makes no difference, as in `s^2`, make it that of its start or else positive."""
        for name in sorted(inner_parameters(self._network)):
            parameter, wanted = self._network.parameters[name], np.where(self._supplied[name] < 0, -1, 1)
            wrong = parameter.free & (wanted * values[name] < 0)
            entries = np.arange(wrong.size).reshape(wrong.shape)
            for flipped in [wrong] if parameter.tied else (entries == entry for entry in entries[wrong]):
                other = {**values, name: np.where(flipped, -values[name], values[name])}
                other = dict(with_derived(self._network.parameters, other))
                if abs(self._surface.value(other) - objective) <= 1e-12 * abs(objective):
                    values = other
        return values

    def _objective(self, values: Parameters) -> Objective:
        return Objective(Maximiser(skeleton(self._network, values), values), self._supplied, self._seen)

    def _diagnosed(self, objective: Objective, point: Point) -> Maximum:
        """Run the M step's checks on the parameters that it understands."""
        maximiser, plain = objective.maximiser, objective.maximiser.network
        maximum = maximiser.step(point.problem, point.parameters, expected=True)
        for name, cells in maximum.collapsed.items():
            raise diagnostics.collapse(plain.parameters[name], int(cells.argmax()), plain)
        if maximiser.needs_newton:  # only a fresh start shows whether Newton's method diverges
            maximum.diverging = maximiser.step(point.problem, blank(plain, point.parameters), expected=True).diverging
        for flagged in (maximum.uninformed, maximum.undetermined, maximum.diverging):
            for name in self._constrained:
                flagged.pop(name, None)
        # A hidden state whose mean is 0 leaves its shape open. That is no collinearity, and it gets a note.
        if not (self._has_states and maximum.undetermined.keys() <= maximiser.unknowns.scaled.keys()):
            diagnostics.check_determined(plain, point.problem, maximum)
        if maximum.diverging and not self._starts.hidden:
            raise diagnostics.separation(plain, list(maximum.diverging))
        return replace(maximum, parameters=dict(point.parameters))

    def _check_bounded(self, run: Ascent) -> Iterator[Note]:
        """Refuse parameters that run off. Under hidden states the rest of the fit stands, as it does in EM."""
        proper = general_priors(self._network.parameters).keys() - (self._prior.improper if self._prior else ())
        if not (names := [name for name in unbounded(run) if name not in proper]):
            return
        message = f"{listing(names)} would grow without bound, since going further always fits the data better"
        if not self._has_states:
            hint = f"Simplify the expression, or keep it finite with a prior: `prior {names[-1]} ~ …`."
            raise error(message, self._network.parameters[names[0]].span, hint)
        yield Note(f"{message}. `learn` stopped where the gain became negligible.", dict.fromkeys(names, WHOLE))

    def _on_the_boundary(self, coordinates: Coordinates, boundary: Flags, objective: float) -> Parameters | None:
        """Put what has all but reached its boundary on it, except a probability, which would rule an event out."""
        numbers = {name for name, parameter in coordinates.declared.items() if not parameter.kind.is_probability}
        numbers |= {name for name, parameter in coordinates.declared.items() if is_narrowed(parameter)}
        reached = boundary & coordinates.of(numbers) & ~self._surface.at_limit(coordinates)
        values = coordinates.values(np.where(reached, 0.0, coordinates.origin))
        return values if reached.any() and abs(self._surface.value(values) - objective) < 1e-6 else None

    def _irregular_entries(self, coordinates: Coordinates, regular: Regular) -> Iterator[Note]:
        _, units, boundary = regular
        limits = self._surface.at_limit(coordinates)  # which have notes of their own
        for name, chart in coordinates.charts.items():
            parameter, span = chart.parameter, coordinates.spans[name]
            bound, uninformed = (
                listing(chart.labels(flags[span])) if flags[span].any() else ""
                for flags in (boundary & ~limits, (units == 0) & ~boundary)
            )
            if bound and (parameter.ordered or is_narrowed(parameter) or not parameter.kind.is_probability):
                where = "equal to the entry before" if parameter.ordered else "at 0"
                where = "at an end of its prior's range" if is_narrowed(parameter) and not parameter.ordered else where
                yield Note(f"The maximum has {bound} {where}, on the boundary.", {name: WHOLE})
            if uninformed and name in self._constrained:
                yield Note(f"No row informs {uninformed}, so `learn` left it where it started.", {name: WHOLE})

    def _notes(self, run: Ascent) -> Iterator[str]:
        if (failures := self.failures) and not self._prior:
            yield f"{len(failures)} of {self._count} starts were discarded: {failures[0].diagnostics[0].message}."
        for name in dict.fromkeys(own.source for own in self._filters if not own.invertible(run.values)):
            yield f"The moving average of `{name}` is not invertible, since no invertible one fits as well."
        if not run.converged and len(run.trace) < self._options.iterations:
            yield "The search stalled at a kink in the likelihood, or at the edge of an expression's valid values."
        elif run.converged and len(self.runs) > 1 and self._arrivals == 1 and not self._prior:
            yield (
                f"Only one of {self._count} starts reached this maximum, so a higher one may exist. "
                "Try another seed, more `restarts`, or values to start from."
            )
