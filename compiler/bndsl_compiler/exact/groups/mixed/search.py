"""Fits a mixed model from one or more starts, and says what is irregular about the maximum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.groups.mixed.ascent import Ascent
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective, Point
from bndsl_compiler.exact.groups.mixed.starts import scattered, starting_values
from bndsl_compiler.exact.groups.sparse import sums
from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.m_step.maximiser import Maximum
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.learning.notes import fit_caveats, fit_notes
from bndsl_compiler.exact.learning.posterior.mode import check_has_mode, funnel_notes
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Flags, Parameters
from bndsl_compiler.ir.priors import in_priors
from bndsl_compiler.ir.results import Fit, Method
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import error

_LARGE_EFFECT, _EXTREME = 5, 100  # on the scale of a link
_STEEP = "The effects are too large for quadrature to be accurate: few levels have more than one outcome."
_SAME = 1e-6  # a later start must gain more to be preferred


def fit_mixed(
    model: MixedModel,
    supplied: Parameters,
    options: LearnOptions,
    rng: np.random.Generator,
    starts: Sequence[Parameters],
) -> Fit:
    """Under priors that no M step understands, the `starts` take the place of its own."""
    network, (start, guessed) = model.network, (starts[0], set()) if starts else starting_values(model, supplied, rng)
    best, count = _climbed(model, start, options), len(starts) or options.restarts or 1
    for number in range(1, count):
        other = _climbed(model, starts[number] if starts else scattered(model, start, rng), options)
        best = other if other.point.value > best.point.value + _SAME else best
    objective, point = best.objective, best.point
    _check_bounded(model, point)
    values, loglik = objective.space.values(point.position), objective.loglik(point)
    maximum, boundary = Maximum(dict(values), uninformed=dict(_uninformed(best))), list(_boundary_notes(model, values))
    if lacking := sorted(guessed & maximum.uninformed.keys()):
        raise diagnostics.no_rows(network, lacking)
    boundary += funnel_notes(network, values)
    if best.too_rough:
        boundary.append(Note(_STEEP))
    return Fit(
        values,
        loglik,
        len(best.trace),
        best.converged,
        tuple(best.trace),
        count,
        notes=(*(note.text for note in boundary), *fit_notes(network, supplied, maximum)),
        caveats=(*boundary, *fit_caveats(network, supplied, maximum)),
        approximate=objective.method,
        method=Method.SCORING,
        error=best.error,
        restricted_loglik=loglik + objective.restriction(point) if options.reml else None,
    )


def _climbed(model: MixedModel, start: Parameters, options: LearnOptions) -> Ascent:
    try:
        ascent = Ascent(Objective(model, start, options.reml), options)
    except np.linalg.LinAlgError:
        hint = "Give other values to start from, or leave out those that are given."
        raise error("the values that `learn` starts from are not valid", hint=hint) from None
    try:
        ascent.run()
    finally:  # a funnel also looks like a variance that collapses
        if not ascent.converged:
            check_has_mode(model.network, start, ascent.objective.space.values(ascent.point.position), None)
    return ascent


def _check_bounded(model: MixedModel, point: Point) -> None:
    """Refuse a variance that runs off because one extreme of its effect would make each level's rows certain."""
    mode, effects = point.integral.mode, model.effects
    for effect, parameter in () if model.gaussian else model.variances:
        place, grouping = effects.places[effect], effects.groupings[effect]
        if parameter.prior or parameter.name in in_priors(model.network.parameters):
            continue
        if np.abs(mode.design.loadings[place]).max() < _LARGE_EFFECT:
            continue
        for weights in point.predictors.departures[place]:
            doubts = np.zeros((2, model.rows.count))
            for span, response in model.spans:
                extremes = np.outer([-_EXTREME, _EXTREME], np.sign(weights[span]))
                doubts[:, span] = ~(response.logliks(mode.design.values, extremes) > -1e-9) & (weights[span] != 0)
            if not np.minimum(*(sums(grouping.codes, own, grouping.size) for own in doubts)).any():
                unit, name = ", ".join(model.network.variables[effect].groups), parameter.name
                message = f"the outcome never varies within a level of `{unit}`, so `{name}` would grow without bound"
                hint = f"Use one row for each `{unit}`, with no effect, or give `{name}` a `prior`."
                raise error(message, parameter.span, hint)


def _uninformed(ascent: Ascent) -> Iterator[tuple[str, Flags]]:
    space = ascent.objective.space
    flags = np.zeros(len(space.names), dtype=bool)
    flags[space.linear] = ~space.basis.any(axis=1) & ~space.raw_columns.any(axis=1)
    flags[space.others] = ((ascent.point.position == space.start) & (space.start != 0) & (ascent.information == 0))[
        space.rank :
    ]
    for name, span in space.coordinates.spans.items():
        if flags[span].any():
            yield name, space.coordinates.charts[name].entries(flags[span])


def _boundary_notes(model: MixedModel, values: Parameters) -> Iterator[Note]:
    for effect, parameter in model.variances:
        sqrts = covariance_sqrt(covariances(parameter, values[parameter.name]))
        if (cells := np.count_nonzero(sqrts.any(axis=1), axis=1) < sqrts.shape[1]).any():
            label, groups = (
                diagnostics.cell_name(parameter, int(cells.argmax())),
                model.network.variables[effect].groups,
            )
            state, where = ("singular", " in some direction") if sqrts[cells].any() else ("at 0", "")
            text = (
                f"The maximum has `{label}` {state}, on the boundary: the data shows no variation of `{effect}` "
                f"between levels of `{', '.join(groups)}`{where}."
            )
            yield Note(text, {parameter.name: cells.reshape(parameter.shape[: len(parameter.indexes)])})
