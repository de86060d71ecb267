"""Learning from incomplete data: EM, with the degenerate cases that it cannot reach handled before and after it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning import notes
from bndsl_compiler.exact.learning.canonical.label_switching import Labelling
from bndsl_compiler.exact.learning.degenerate import diagnostics
from bndsl_compiler.exact.learning.degenerate.boundary import boundary_notes, with_zero_effects
from bndsl_compiler.exact.learning.degenerate.initial_variance import fixed_at_zero, single_sample_variances
from bndsl_compiler.exact.learning.degenerate.parameter_expansion import Scale, expanded, free_scales
from bndsl_compiler.exact.learning.degenerate.uninformed import filled, restore_uninformed, unset
from bndsl_compiler.exact.learning.em.objective import Objective, Point
from bndsl_compiler.exact.learning.em.restarts import best_of_restarts
from bndsl_compiler.exact.learning.initialise.starts import never_observed
from bndsl_compiler.exact.learning.m_step.bounds import check_observed
from bndsl_compiler.exact.learning.m_step.maximiser import Maximiser, Maximum
from bndsl_compiler.exact.learning.source import check_decisions_observed
from bndsl_compiler.exact.learning.statistics.informed import informed_statistics, without_negligible
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts
from bndsl_compiler.ir.network import Network, case_terms
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions


def from_incomplete_rows(
    declared: Network, objective: Objective, options: LearnOptions, rng: np.random.Generator
) -> tuple[Statistics, Maximum, Fit]:
    """Return the expected statistics if they may be needed, the maximum and the fit. `declared` has its decisions."""
    network, source = objective.maximiser.network, objective.source
    check_decisions_observed(declared, source)
    sample = source.sample(network)
    if objective.maximiser.bounds:
        check_observed(network, sample)
        objective = _with_bounds(objective)
    if options.tolerance:
        point, fit = _with_expansion(objective, sample, options, rng)
    else:  # plain EM steps on the model as written
        point, fit = best_of_restarts(objective, options, rng)
    hidden = {variable.name for variable in never_observed(network, sample)}
    continuous = {name for name in hidden if not network.variables[name].discrete}
    boundary = list(boundary_notes(objective, point)) if fit.converged and continuous else []
    if point.sign_notes is not None:
        fit = replace(fit, caveats=(*point.sign_notes, *fit.caveats))
    elif hidden > continuous or _has_learned_weight(objective.maximiser, continuous):
        point, fit = _canonical(objective, sample, point, fit)
    informed, maximum, caveats = Statistics(), point.maximum, list(fit.caveats)
    if not maximum.regular or any(variable.discrete for variable in network.variables.values()):
        informed, maximum = _without_uninformed(objective, sample, point)
        if options.tolerance and (pruned := without_negligible(informed, sample)) is not informed:
            marked = _marked(objective, pruned, maximum)
            if _keeps_likelihood(objective, pruned, marked, 1e-8):
                informed, maximum, fit = pruned, marked, replace(fit, loglik=math.nan)
    if boundary and network.grouped:
        point, zeros = with_zero_effects(objective, Point(objective, maximum.parameters, maximum))
        maximum, fit = point.maximum, replace(fit, loglik=math.nan)
        boundary = zeros + [note for note in boundary if note.subjects.keys() - {n for z in zeros for n in z.subjects}]
    if fit.converged:
        caveats += notes.empty_states(network, informed, hidden - continuous)
    indexes = {ref.name for layout in learned_layouts(network).values() for ref in layout.case.distribution.indexes}
    if indexes - hidden:
        caveats += notes.incomplete_only(network, _marked(objective, source.available(network), maximum), maximum)
    return informed, maximum, replace(fit, parameters=maximum.parameters, caveats=(*caveats, *boundary))


def _with_bounds(objective: Objective) -> Objective:
    """Start the bounds of uniform distributions at the extremes of all the rows, where they will stay."""
    maximiser, supplied = objective.maximiser, objective.supplied
    found = maximiser.step(maximiser.problem(objective.source.available(maximiser.network)), supplied, rough=True)
    return replace(objective, supplied={**supplied, **{name: found.parameters[name] for name in maximiser.bounds}})


def _has_learned_weight(maximiser: Maximiser, parents: Collection[str]) -> bool:
    """Return whether another node has a learned weight on one of these, without which none can change its sign."""
    return any(
        term.parent and term.parent.name != node and term.parent.name in parents
        for (node, _), layout in learned_layouts(maximiser.network).items()
        for term in case_terms(layout.case)
        if term.coefficient in maximiser.learned
    )


def _canonical(objective: Objective, sample: Rows, point: Point, fit: Fit) -> tuple[Point, Fit]:
    """Put exchangeable hidden states in order, and choose the signs of hidden Gaussians."""
    maximum, labelling = point.maximum, Labelling(objective, sample, point)
    if labelling.point is not point:
        point = labelling.point
        flagged = point.maximum if maximum.uninformed or maximum.undetermined else maximum
        point.maximum = replace(
            maximum, parameters=dict(point.parameters), uninformed=flagged.uninformed, undetermined=flagged.undetermined
        )
    return point, replace(fit, caveats=(*labelling.notes, *fit.caveats))


def _with_expansion(
    objective: Objective, sample: Rows, options: LearnOptions, rng: np.random.Generator
) -> tuple[Point, Fit]:
    """Maximise with the scales of hidden series set free, and the variances whose maximum is 0 fixed there."""
    written, supplied = objective.maximiser.network, objective.supplied
    scales = free_scales(written, supplied)
    network, values = expanded(written, supplied, scales) if scales else (written, supplied)
    if not (single := single_sample_variances(network, values, sample)) and not scales:
        return best_of_restarts(objective, options, rng)
    network, values = fixed_at_zero(network, values, single)
    named = [name for name in single if not network.parameters[name].literal]
    try:
        found, fit = best_of_restarts(Objective(Maximiser(network, values), values, objective.source), options, rng)
    except diagnostics.Collapse as collapse:
        raise (diagnostics.one_sequence(network, named, collapse) if named else collapse) from None
    fit = replace(fit, caveats=fit.caveats + tuple(map(notes.single_sample_variance, named)))
    if not scales:
        return found, fit
    maximum, fit = _on_original_scales(written, supplied, scales, found.maximum, fit)
    return Point(objective, maximum.parameters, maximum), fit


def _on_original_scales(
    network: Network, supplied: Parameters, scales: list[Scale], maximum: Maximum, fit: Fit
) -> tuple[Maximum, Fit]:
    """Undo the parameter expansion. The fit's `loglik` is NaN, since it must be computed for the mapped values."""
    values = maximum.parameters
    restored = {notes.single_sample_variance(scale.first).text for scale in scales}
    caveats = [note for note in fit.caveats if note.text not in restored]
    for scale in scales:
        values, unbounded = scale.restored(network, supplied, values)
        if unbounded:
            caveats.append(notes.unbounded_scale(scale.node, scale.noises[0]))
    return replace(maximum, parameters=values), replace(fit, parameters=values, loglik=math.nan, caveats=tuple(caveats))


def _without_uninformed(objective: Objective, sample: Rows, point: Point) -> tuple[Statistics, Maximum]:
    """Mark as uninformed the combinations of states that occur only in rows whose child is missing."""
    statistics, maximum = point.statistics, point.maximum
    if (informed := informed_statistics(objective.maximiser.network, statistics, sample)) is statistics:
        return statistics, maximum
    marked = _marked(objective, informed, maximum)
    is_part = sample.total_weight < objective.source.total_weight  # a row outside the sample may then inform them
    if is_part and not _keeps_likelihood(objective, informed, marked, 1e-12):
        return statistics, maximum
    return informed, marked


def _marked(objective: Objective, statistics: Statistics, maximum: Maximum) -> Maximum:
    """Return the maximum, with the entries that these statistics do not inform marked."""
    maximiser = objective.maximiser
    found = maximiser.step(maximiser.problem(statistics), maximum.parameters, expected=True, rough=True)
    return replace(maximum, uninformed=found.uninformed)


def _keeps_likelihood(objective: Objective, informed: Statistics, marked: Maximum, tolerance: float) -> bool:
    """Return whether the likelihood stays the same when the uninformed entries take their default values."""
    network, source = objective.maximiser.network, objective.source
    values = filled(network, restore_uninformed(network, objective.supplied, marked), informed, source)
    before = source.loglik(network, marked.parameters)
    return not unset(network, values) and math.isclose(source.loglik(network, values), before, rel_tol=tolerance)
