"""Evaluates a node's conditional distribution as a dense table, a linear Gaussian or a likelihood.

Each function takes the `States` of the discrete parents: integer arrays that broadcast together into a *batch*, whose
last axis is the rows. `NodeScope.grid()` gives every combination; a column gives each row's own; they can be mixed.
A result's batch axes have length 1 wherever it does not vary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC, ORDINAL, TABLES, UNIVARIATE
from bndsl_compiler.exact.distributions.base import Eta
from bndsl_compiler.exact.distributions.categorical import log_softmax
from bndsl_compiler.exact.distributions.links import Scale, to_eta
from bndsl_compiler.exact.distributions.mixture import FamilyMixture, Part
from bndsl_compiler.exact.distributions.validity import require_moderate, require_trials, valid_eta
from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt, is_covariance
from bndsl_compiler.exact.reading import NO_INPUTS, Reader
from bndsl_compiler.ir.distributions import FAMILIES, GIVEN, LIKELIHOOD, LINEAR_GAUSSIAN, UNDECIDED, Link
from bndsl_compiler.ir.network import Argument, Case, Network, Ref, Term, Variable, case_refs, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameters
from bndsl_grammar.diagnostics import Error, error

States = Mapping[Ref, Ints]


class LinearGaussian(NamedTuple):
    """A linear Gaussian: node = offset + weights · continuous parents + cov_sqrt · standard normal noise."""

    offset: Floats  # (*batch, size)
    weights: Floats  # (*batch, size, len(scope.continuous))
    cov_sqrt: Floats  # (*batch, size, size), as from `covariance_sqrt`


@dataclass(frozen=True, slots=True, eq=False)
class NodeScope:
    """A node, with its discrete and continuous parents."""

    network: Network
    variable: Variable
    cases: tuple[Case, ...]
    discrete: tuple[Ref, ...]
    continuous: tuple[Ref, ...]  # one for each component that a term multiplies, inputs too; a scalar's is number 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.network.variables[ref.name].size for ref in self.discrete)

    @property
    def is_likelihood(self) -> bool:
        return any(case.distribution.role is LIKELIHOOD for case in self.cases)

    def grid(self) -> States:
        """Return every combination of the discrete parents' states, as a batch of shape (*shape, rows)."""
        return dict(zip(self.discrete, np.indices((*self.shape, 1), sparse=True), strict=False))


def node_scope_of(network: Network, name: str, cases: Sequence[Case] | None = None) -> NodeScope:
    """Return a node's scope. In a dynamic network, pass the `cases` that hold at a step."""
    cases = network.nodes[name] if cases is None else tuple(cases)
    discrete = (ref for case in cases for ref in case_refs(case) if network.variables[ref.name].states is not None)
    continuous = term_columns(network, (term for case in cases for term in case_terms(case)))
    return NodeScope(network, network.variables[name], cases, tuple(dict.fromkeys(discrete)), continuous)


def term_columns(network: Network, terms: Iterable[Term]) -> tuple[Ref, ...]:
    """Return the components that the terms multiply, each once."""
    return tuple(dict.fromkeys(ref for term in terms if term.parent for ref in component_refs(network, term.parent)))


def case_numbers(scope: NodeScope, states: States) -> Ints:
    """Return the number of the case that applies, of shape (*batch)."""
    numbers = np.full(1, len(scope.cases) - 1)
    for number in reversed(range(len(scope.cases) - 1)):
        holds = np.ones(1, dtype=bool)
        for condition in scope.cases[number].guard:
            holds = holds & np.isin(states[condition.ref], condition.states)
        numbers = np.where(holds, number, numbers)
    return numbers


def log_table(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader = NO_INPUTS, needed: Flags | bool = True
) -> Floats:
    """Return a discrete node's log probabilities, (*batch, states). A link reads its parents from the rows."""

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if case.distribution.role is not LIKELIHOOD:
            with np.errstate(divide="ignore"):
                return (np.log(_case_table(scope, case, parameters, states)),)
        return (case_log_table(case, case_eta(scope, case, parameters, states, reader, applies)),)

    return _by_case(scope, states, needed, of_case, (1,))[0]


def table(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader = NO_INPUTS, needed: Flags | bool = True
) -> Floats:
    """Return a discrete node's probabilities, (*batch, states). Unlike `log_table`, a link may underflow."""
    if scope.is_likelihood:
        return np.exp(log_table(scope, parameters, states, reader, needed))
    return _by_case(scope, states, needed, lambda case, _: (_case_table(scope, case, parameters, states),), (1,))[0]


def linear_gaussian(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader = NO_INPUTS, needed: Flags | bool = True
) -> LinearGaussian:
    """Return a Gaussian node's distribution. Arithmetic on inputs is checked only where it is `needed`."""
    network, size = scope.network, scope.variable.size

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats, ...]:
        mean, noise = case.distribution.terms, case.distribution.noise
        cov_sqrt = _indexed(noise_cov_sqrts(network, noise, size, parameters), noise.indexes, states)
        if noise.factor is not None:
            root = noise_factor_sqrt(case, parameters, reader, applies)
            cov_sqrt = cov_sqrt * root if root.shape[-1] == 1 else root @ cov_sqrt
        return *linear_terms(network, mean, size, scope.continuous, parameters, states, reader, applies), cov_sqrt

    return LinearGaussian(*_by_case(scope, states, needed, of_case, (1, 2, 2)))


def noise_factor_sqrt(case: Case, parameters: Parameters, reader: Reader, needed: Flags | bool) -> Floats:
    """Return a square root of the factor of a Gaussian's covariance: (rows, 1, 1), or (rows, size, size)."""
    factor = case.distribution.noise.factor
    assert factor is not None
    values = reader.evaluate(factor, case.span, needed, parameters)
    if values.ndim == 1:
        return np.sqrt(reader.non_negative(values, factor, case.span, needed, "variance"))[:, None, None]
    matrices = np.moveaxis(values, -1, 0)
    proper = is_covariance(matrices)
    if (wrong := ~proper & needed).any():
        raise reader.diagnostic(factor, wrong, "this covariance is not symmetric and positive semidefinite", case.span)
    return covariance_sqrt(np.where(proper[:, None, None], matrices, 0.0))


def log_likelihood(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool = True
) -> Floats:
    """Return log p(y | parents), (*batch), of a numeric likelihood node. It is 0 where missing or not `needed`.

    For a censored value, or a range in the rows, it is the log of a probability. It is -inf where a link overflows.
    """
    name = scope.variable.name
    within, y = reader.rows.ranges.get((name, 0)), recorded(scope, reader)
    needed = needed if within else needed & ~np.isnan(y)

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats, Floats]:
        if case.distribution.role is GIVEN:
            return np.zeros(1), np.full(1, np.inf)
        eta, family = case_eta(scope, case, parameters, states, reader, applies), _family(case)
        logs = NUMERIC[family].log_within(eta, within) if within else case_log_likelihood(case, eta, y, states)
        return logs, eta[0] if family == "Binomial" else np.full(1, np.inf)

    logs, trials = _by_case(scope, states, needed, of_case, (0, 0))
    require_trials(name, y, trials, reader, needed, scope.cases[-1].span)
    return np.where(needed, np.fmax(logs, -np.inf), 0.0)


def require_moderate_arguments(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags
) -> None:
    """Raise an error where a link of a numeric likelihood node overflows."""
    numbers = case_numbers(scope, states)
    for number, case in enumerate(scope.cases):
        if (applies := needed & (numbers == number)).any():
            eta = case_eta(scope, case, parameters, states, reader, applies)
            require_moderate(scope.variable.name, _family(case), eta, reader, applies, case.span)


def density_counts(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool = True
) -> Floats | None:
    """Return 0 where `log_likelihood` is of a point mass and 1 elsewhere, or None if there is no point mass.

    A point mass outweighs any density. A censored value counts as a density, so that it never outweighs one.
    """
    if all(_family(case) != "Normal" for case in scope.cases):
        return None
    needed = needed & ~np.isnan(recorded(scope, reader))

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if _family(case) != "Normal":
            return (np.ones(1),)
        points = NUMERIC["Normal"].is_point(case_eta(scope, case, parameters, states, reader, applies))
        return (np.where(points & applies & ~np.logical_or(*censored(case, states)), 0.0, 1.0),)

    counts = _by_case(scope, states, needed, of_case, (0,))[0]
    return None if counts.all() else counts


def numeric_mixture(
    scope: NodeScope,
    parameters: Parameters,
    states: States,
    reader: Reader,
    weights: Floats,
    missing: Flags,
    checked: Flags | bool = True,
) -> FamilyMixture:
    """Return a numeric likelihood node's marginal, from the posterior `weights` of the `states`.

    It has weight in the rows that are `missing`. Any other row has its recorded value, or what censoring says of it.
    A link that overflows is an error where it is `checked`.
    """
    shape = np.broadcast_shapes(weights.shape, (reader.count,))
    y, numbers, parts = np.where(missing, np.nan, recorded(scope, reader)), case_numbers(scope, states), []
    known = np.zeros(shape)

    def flat(array: Floats) -> Floats:
        return np.broadcast_to(array, shape).reshape(-1, reader.count)

    for number, case in enumerate(scope.cases):
        above, below = (flags & ~np.isnan(y) for flags in censored(case, states))
        own, uncertain = weights * (numbers == number), missing | above | below
        known += np.where(uncertain | np.isnan(y), 0.0, own)
        if (needed := (own > 0) & uncertain).any():
            eta, name = case_eta(scope, case, parameters, states, reader, needed), _family(case)
            require_moderate(scope.variable.name, name, eta, reader, needed & checked, case.span)
            bounds = None
            if (above | below).any():
                bounds = flat(np.where(above, NUMERIC[name].before(eta, y), -np.inf)), flat(np.where(below, y, np.inf))
            parts.append(Part(name, flat(own * uncertain), [*map(flat, eta)], bounds))
    if known.any() or not parts:
        parts.append(Part("Normal", flat(known), (y[None], np.full((1, 1), -np.inf))))
    mixture, within = FamilyMixture(tuple(parts)), reader.rows.ranges.get((scope.variable.name, 0))
    return mixture.truncated(within) if within else mixture


def sample_numeric(scope: NodeScope, parameters: Parameters, states: States, reader: Reader, uniform: Floats) -> Floats:
    """Sample a numeric likelihood node, (rows,), as its quantile at a level for each row. Nothing is censored."""

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if case.distribution.role is GIVEN:
            return (recorded(scope, reader),)
        if case.distribution.role is LINEAR_GAUSSIAN:  # `do` sets some steps by a copy without noise
            return (linear_predictor(scope, case, parameters, states, reader, applies)[..., 0],)
        eta, name = case_eta(scope, case, parameters, states, reader, applies), _family(case)
        require_moderate(scope.variable.name, name, eta, reader, applies, case.span)
        return (NUMERIC[name].quantile(eta, uniform),)

    return _by_case(scope, states, True, of_case, (0,))[0]


def recorded(scope: NodeScope, reader: Reader) -> Floats:
    """Return a scalar node's own column, which is NaN where it is missing."""
    name = scope.variable.name
    return reader.cells(Ref(name, component=0)) if name in reader.rows.columns else np.full(reader.count, np.nan)


def censored(case: Case, states: States) -> tuple[Flags, Flags]:
    """Flag where the variable is at least its recorded value, and where it is at most that. The first clause counts."""
    above = below = np.zeros(1, dtype=bool)
    for censoring in case.distribution.censoring:
        holds = np.isin(states[censoring.condition.ref], censoring.condition.states) & ~above & ~below
        above, below = (above, below | holds) if censoring.below else (above | holds, below)
    return above, below


def case_log_likelihood(case: Case, eta: Eta, y: Floats, states: States) -> Floats:
    """Return the log density of a numeric case, or the log probability of a tail where it is censored."""
    family = NUMERIC[_family(case)]
    logs = family.log_prob(eta, y)
    for below, holds in enumerate(censored(case, states) if case.distribution.censoring else ()):
        if holds.any():
            logs = np.where(holds, family.log_tail(eta, y, bool(below)), logs)
    return logs


def case_log_table(case: Case, eta: Eta) -> Floats:
    """Return the log probabilities, (*batch, states), of a discrete case in the likelihood role."""
    distribution = case.distribution
    if distribution.family == "Cat":
        return log_softmax(eta[0], -1)
    if distribution.family == "Ordinal":
        return ORDINAL.log_table(*eta)
    logit = np.where(distribution.range.contains(eta[0]), np.inf, -np.inf) if distribution.range else eta[0]
    return UNIVARIATE["Bernoulli"].log_prob((logit[..., None],), 1.0 * (np.arange(2) == distribution.success))


@np.errstate(all="ignore")
def case_eta(
    scope: NodeScope,
    case: Case,
    parameters: Parameters,
    states: States,
    reader: Reader,
    needed: Flags | bool = True,
    predictors: Mapping[int, Floats] | None = None,
) -> Eta:
    """Return the arguments of a likelihood on their unconstrained scales, each (*batch), and check them.

    A softmax's logits and an `Ordinal`'s cuts have one more axis. `predictors`, by the number of the argument, stand in
    for its sum of terms, and then nothing is checked.
    """
    name, eta, unknown = _family(case), [], np.zeros(1, dtype=bool)
    for number, argument in enumerate(case.distribution.arguments):
        multiplier = argument_multiplier(case, reader, needed, parameters, number)
        value = (predictors or {}).get(number)
        value = argument_value(scope, case, parameters, states, reader, needed, number) if value is None else value
        if argument.link is Link.SOFTMAX or (name, number) == ("Ordinal", 1):
            eta.append(value * multiplier[:, None] if argument.scale != 1 or argument.factor is not None else value)
        else:
            eta.append(to_eta(_scale(name, number), argument.link, value, multiplier))
            unknown = unknown | np.isnan(value)
    if predictors or name not in UNIVARIATE or name == "Ordinal":
        return eta
    return valid_eta(scope.variable.name, name, eta, reader, needed & ~unknown, case.span)


def argument_value(
    scope: NodeScope,
    case: Case,
    parameters: Parameters,
    states: States,
    reader: Reader,
    needed: Flags | bool,
    number: int,
) -> Floats:
    """Return an argument before its link and its multiplier: a sum of terms, or a parameter, squared if it is a std."""
    argument = case.distribution.arguments[number]
    if argument.parameter:
        value = _indexed(parameters[argument.parameter], argument.indexes, states)
        return value**2 if scope.network.parameters[argument.parameter].kind is Kind.STD else value
    total = linear_predictor(scope, case, parameters, states, reader, needed, number)
    return total if argument.link is Link.SOFTMAX else total[..., 0]


def argument_multiplier(
    case: Case, reader: Reader, needed: Flags | bool, parameters: Parameters | None = None, number: int = 0
) -> Floats:
    """Return the scale times the factor of one of a case's arguments, (rows or 1,)."""
    argument, name = case.distribution.arguments[number], _family(case)
    if argument.factor is None:
        return np.full(1, argument.scale)
    values = argument.scale * reader.evaluate(argument.factor, case.span, needed, parameters)
    if _scale(name, number) is Scale.REAL:
        return values
    return reader.non_negative(values, argument.factor, case.span, needed, FAMILIES[name].arguments[number].name)


def _family(case: Case) -> str:
    """Return the key of a case's numerics. A linear Gaussian case of a likelihood node has those of "Normal"."""
    return "Normal" if case.distribution.role is LINEAR_GAUSSIAN else case.distribution.family


def _scale(family: str, number: int) -> Scale:
    return UNIVARIATE[family].scales[number] if family in UNIVARIATE else Scale.REAL


def linear_predictor(
    scope: NodeScope,
    case: Case,
    parameters: Parameters,
    states: States,
    reader: Reader,
    needed: Flags | bool,
    number: int = 0,
) -> Floats:
    """Return the sum of an argument's terms, (*batch, size), with its continuous parents read from the rows."""
    network, argument = scope.network, case.distribution.arguments[number]
    terms, size = (
        argument.terms,
        1 if scope.variable.discrete and argument.link is not Link.SOFTMAX else scope.variable.size,
    )
    columns = term_columns(network, terms)
    total, weights = linear_terms(network, terms, size, columns, parameters, states, reader, needed)
    for column, ref in enumerate(columns):
        total = total + weights[..., column] * reader.cells(ref)[:, None]
    return total


def linear_terms(
    network: Network,
    terms: Sequence[Term],
    size: int,
    columns: Sequence[Ref],
    parameters: Parameters,
    states: States,
    reader: Reader = NO_INPUTS,
    needed: Flags | bool = True,
) -> tuple[Floats, Floats]:
    """Return a sum of terms as an offset (*batch, size) and weights on the columns (*batch, size, columns)."""
    offset, weights = np.zeros((1, size)), np.zeros((1, size, len(columns)))
    places = {ref: place for place, ref in enumerate(columns)}
    for term in terms:
        own = [places[ref] for ref in component_refs(network, term.parent)] if term.parent else []
        coefficient = term_coefficient(term, size, len(own) or 1, parameters, states)
        if term.factor is not None:
            coefficient = coefficient * reader.evaluate(term.factor, term.span, needed, parameters)[:, None, None]
        if not own:
            offset = offset + coefficient[..., 0]
            continue
        if coefficient.shape[:-2] != weights.shape[:-2]:
            weights = weights + np.zeros((*coefficient.shape[:-1], 1))
        weights[..., own] += coefficient
    return offset, weights


def term_coefficient(term: Term, size: int, width: int, parameters: Parameters, states: States) -> Floats:
    """Return a term's matrix, (*batch, size, width), with its scale but without its factor. It must not be changed."""
    if term.coefficient is None:
        coefficient = (_identity(size) if width == size else np.ones((size, width)))[None]
    else:
        values = parameters[term.coefficient]
        coefficient = _indexed(values.reshape(*values.shape[: len(term.indexes)], size, width), term.indexes, states)
    return coefficient if term.scale == 1 else term.scale * coefficient


def noise_cov_sqrts(network: Network, noise: Argument, size: int, parameters: Parameters) -> Floats:
    """Return a square root of the covariance, (*indexes, size, size), with its scale but without its factor."""
    values = parameters[noise.parameter]
    indexes = values.shape[: len(noise.indexes)]
    if values.ndim == len(indexes) + 2:
        sqrts = covariance_sqrt(values)
    else:
        stds = np.abs(values) if network.parameters[noise.parameter].kind is Kind.STD else np.sqrt(values)
        sqrts = stds.reshape(*indexes, 1, 1) if size == 1 else stds.reshape(*indexes, -1, 1) * _identity(size)
    return sqrts if noise.scale == 1 else noise.scale**0.5 * sqrts


@lru_cache(maxsize=16)
def _identity(size: int) -> Floats:
    return np.broadcast_to(np.eye(size), (size, size))  # which is read-only


def _case_table(scope: NodeScope, case: Case, parameters: Parameters, states: States) -> Floats:
    distribution = case.distribution
    if distribution.role is UNDECIDED:
        raise no_policy(scope.variable.name)
    if distribution.role is GIVEN:
        return np.ones((1, scope.variable.size))
    values = _indexed(parameters[distribution.table.parameter], distribution.table.indexes, states)
    return TABLES[distribution.family].probs(values, distribution.success)


def no_policy(decision: str) -> Error:
    hint = (
        f"Put `solve` before this step, or write `do({decision} = …)`. In a series, the policy ends at the `horizon`."
    )
    return error(f"this step depends on the decision `{decision}`, which has no policy yet", hint=hint)


def _by_case(
    scope: NodeScope,
    states: States,
    needed: Flags | bool,
    of_case: Callable[[Case, Flags | bool], tuple[Floats, ...]],
    own_axes: tuple[int, ...],
) -> tuple[Floats, ...]:
    """Return arrays from the case that applies in each part of the batch, all with as many batch axes as the states."""
    if len(scope.cases) == 1:
        chosen = of_case(scope.cases[0], needed)
    else:
        numbers, chosen = case_numbers(scope, states), ()
        for number, case in enumerate(scope.cases):
            if (applies := numbers == number).any():
                found = of_case(case, applies & needed)
                chosen = tuple(
                    np.where(applies.reshape(applies.shape + (1,) * axes), new, old)
                    for axes, new, old in zip(own_axes, found, chosen or found, strict=True)
                )
    rank = max((np.ndim(states[ref]) for ref in scope.discrete), default=1)
    return tuple(array[(None,) * (rank + axes - array.ndim)] for axes, array in zip(own_axes, chosen, strict=True))


def _indexed(values: Floats, indexes: Sequence[Ref], states: States) -> Floats:
    return values[tuple(states[ref] for ref in indexes)] if indexes else values[None]


def component_refs(network: Network, ref: Ref) -> tuple[Ref, ...]:
    if ref.component is not None:
        return (ref,)
    return _components(ref.name, ref.lag, ref.step, network.variables[ref.name].size)


@lru_cache(maxsize=1024)
def _components(name: str, lag: int, step: int | None, size: int) -> tuple[Ref, ...]:
    """Plans look these up often, which is quickest where equal references are the same object."""
    return tuple(Ref(name, lag, step, component) for component in range(size))
