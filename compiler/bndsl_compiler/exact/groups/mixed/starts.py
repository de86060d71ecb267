"""Starting values for a mixed model. They come from the same model without its effects, whose faults it shares."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import matvec
from bndsl_compiler.exact.groups.mixed.mode import find_mode
from bndsl_compiler.exact.groups.mixed.model import MixedModel
from bndsl_compiler.exact.groups.mixed.objective import Objective
from bndsl_compiler.exact.groups.mixed.responses import reads
from bndsl_compiler.exact.groups.mixed.space import Space
from bndsl_compiler.exact.learning.degenerate.uninformed import blank
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.exact.learning.m_step.tables import shared_out, table_rows
from bndsl_compiler.exact.learning.m_step.variances import covariances
from bndsl_compiler.exact.learning.nonlinear.structure import is_valid, read_parameters
from bndsl_compiler.ir.expressions import with_derived, with_sources
from bndsl_compiler.ir.network import Argument, Case, Network, Term
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Parameters, Structure
from bndsl_compiler.ir.steps import LearnOptions

_LEVEL = "level of {}\n"  # an intercept that stands in for the effects' means; no user's name holds a line break
_SPREAD = 1.5  # of the log of a standard deviation, between starts
_ROUGH = LearnOptions(tolerance=1e-6)


def starting_values(model: MixedModel, supplied: Parameters, seed: np.random.Generator) -> tuple[Parameters, set[str]]:
    """Return the values, and the names of those that were guessed rather than given or fitted."""
    declared, plain = model.network.parameters, _without_effects(model)
    given = {name: supplied.get(name, np.array(np.nan)) for name in plain.parameters}
    fitted = learn(plain, given, replace(model.rows, levels={}), _ROUGH, seed).parameters
    values, blanks = {**supplied, **{n: fitted[n] for n in declared if n in fitted}}, blank(model.network, supplied)
    guessed = set()
    for name, parameter in declared.items():
        if parameter.any_free and name not in fitted and not _is_usable(parameter, values[name]):
            guessed.add(name)
            start = blanks[name] if parameter.kind.is_variance else values[name]
            values[name] = _guess(parameter, start, name in model.fixed_effects)
    return with_usual_variances(model, values, guessed), guessed


def _without_effects(model: MixedModel) -> Network:
    network, effects = model.network, model.effects.places
    have_means = any(case.distribution.terms for name in effects for case in network.nodes[name])
    declared = dict(network.parameters)

    def stripped(name: str, case: Case) -> Case:
        def of_argument(argument: Argument) -> Argument:
            terms = tuple(term for term in argument.terms if not reads((term,), effects))
            constant = any(term.coefficient and not term.parent and term.factor is None for term in terms)
            if terms != argument.terms and (have_means or not terms) and not constant and not ordinal:
                declared[level] = Parameter(level, Kind.COEFFICIENT, (), (), np.array(True), span=case.span)
                terms += (Term(coefficient=level, span=case.span),)
            return replace(argument, terms=terms)

        level, ordinal = _LEVEL.format(name), case.distribution.family == "Ordinal"
        return replace(case, distribution=case.distribution.map_arguments(of_argument))

    shown = {response.scope.variable.name for _, response in model.spans}
    nodes = {name: tuple(stripped(name, case) for case in own) for name, own in network.nodes.items() if name in shown}
    variables = {n: replace(v, groups=()) for n, v in network.variables.items() if n in shown or n not in network.nodes}
    read = with_sources(declared, read_parameters(Network(variables, nodes, declared)))
    return Network(variables, nodes, {name: parameter for name, parameter in declared.items() if name in read})


def _is_usable(parameter: Parameter, value: Floats) -> bool:
    """The search could not leave a variance of 0."""
    if np.isnan(value).any():
        return False
    return not parameter.kind.is_variance or bool((np.linalg.eigvalsh(covariances(parameter, value)) > 0).all())


def _guess(parameter: Parameter, value: Floats, is_fixed_effect: bool) -> Floats:
    if parameter.kind.is_probability:
        return shared_out(parameter, value, np.isnan(table_rows(parameter, value)) * 1.0)
    usual: Floats | float = 0.0 if is_fixed_effect else 0.5
    if parameter.kind.is_variance:
        usual = np.eye(value.shape[-1]) if len(parameter.own_axes) == 2 else 1.0
    elif parameter.ordered:
        usual = np.arange(1.0, value.shape[-1] + 1)
    return np.where(np.isnan(value), usual if parameter.anchored is None else usual * ~parameter.anchored, value)


def with_usual_variances(model: MixedModel, values: Parameters, names: Collection[str]) -> Parameters:
    """Set these variances so that the effects together spread a predictor as much as its own noise does."""
    declared, found, effects = model.network.parameters, dict(values), model.effects
    shared = set().union(*(response.other_parameters for _, response in model.spans))
    chosen = [(effect, p) for effect, p in model.variances if p.name in names and p.name not in shared]
    for _, parameter in chosen:
        found[parameter.name] = _guess(parameter, np.where(parameter.free, np.nan, values[parameter.name]), False)
    found = dict(with_derived(declared, found))
    predictors = model.predictors(found)
    predictor, whitenings = predictors.offset, model.whitenings(predictors)
    if not model.gaussian:  # the curvature under a link depends on the level of the predictor
        objective = Objective(model, found)
        design = objective.design(objective.space.start)[0]
        design = replace(design, loadings=0 * design.loadings)
        with suppress(np.linalg.LinAlgError):
            predictor = find_mode(design, np.zeros(objective.space.rank), np.zeros(effects.size), True).predictor
    bends = len(effects.cliques) * np.abs(model.expansion(found, predictor)[2]) / model.weights.sum()
    for effect, parameter in chosen:
        sqrt = effects.by_row(effect, effects.conditional(effect, found).cov_sqrt.mT)
        basis = whitenings.get(name := parameter.name, np.eye(len(sqrt)))
        shares = (basis.T @ matvec(sqrt, predictors.departures[effects.places[effect]])) ** 2 @ bends
        shares = np.where(shares > 0, shares, shares.max() or 1.0)
        if not parameter.own_axes or parameter.structure is Structure.SPHERICAL:
            shares[:] = shares.max()
        if len(parameter.own_axes) == 2:
            usual = basis / shares @ basis.T
        else:
            usual = (shares if parameter.own_axes else shares[0]) ** (-0.5 if parameter.kind is Kind.STD else -1.0)
        if is_valid(parameter, value := np.where(parameter.free, usual, values[name])):
            found[name] = value
    return with_derived(declared, found)


def scattered(model: MixedModel, values: Parameters, rng: np.random.Generator) -> Parameters:
    """Return another start, with the effects' variances of other sizes and shapes."""
    space = Space(model, values)
    chosen = space.coordinates.of({parameter.name for _, parameter in model.variances})
    places, position = space.rank + np.flatnonzero(chosen[space.others]), space.start.copy()
    position[places] *= np.exp(rng.normal(0, _SPREAD, len(places)))
    return space.values(position)
