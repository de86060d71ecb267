"""Fits a mixed model from one or more starts, and says what is irregular about the maximum."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.groups.mixed.ascent import Ascent
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective
from bndsl_compiler.exact.groups.mixed.starts import scattered, starting_values
from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.m_step.maximiser import Maximum
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.learning.notes import fit_caveats, fit_notes
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Flags, Parameters
from bndsl_compiler.ir.results import Fit, Method
from bndsl_compiler.ir.steps import LearnOptions
from bndsl_grammar.diagnostics import error

_SAME = 1e-6  # a later start must gain more to be preferred


def fit_mixed(model: MixedModel, supplied: Parameters, options: LearnOptions, rng: np.random.Generator) -> Fit:
    network, (start, guessed) = model.network, starting_values(model, supplied, rng)
    best, count = _climbed(model, start, options), options.restarts or 1
    for _ in range(1, count):
        other = _climbed(model, scattered(model, start, rng), options)
        best = other if other.point.value > best.point.value + _SAME else best
    objective, point = best.objective, best.point
    values, loglik = objective.space.values(point.position), objective.loglik(point)
    maximum, boundary = Maximum(dict(values), uninformed=dict(_uninformed(best))), list(_boundary_notes(model, values))
    if lacking := sorted(guessed & maximum.uninformed.keys()):
        raise diagnostics.no_rows(network, lacking)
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
    ascent.run()
    return ascent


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
        if (cells := ~sqrts.any(axis=1).all(axis=1)).any():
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
