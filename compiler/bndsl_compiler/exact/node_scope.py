"""Evaluates a node's conditional distribution as a dense table, a linear Gaussian or a likelihood.

Each function takes the `States` of the discrete parents: integer arrays that broadcast together into a *batch*, whose
last axis is the rows. `NodeScope.grid()` gives every combination; a column gives each row's own; they can be mixed.
A result's batch axes have length 1 wherever it does not vary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.distributions import NUMERIC, TABLES
from bndsl_compiler.exact.distributions.categorical import log_softmax
from bndsl_compiler.exact.distributions.mixture import CountMixture
from bndsl_compiler.exact.gaussian.matrices import covariance_sqrt
from bndsl_compiler.exact.reading import NO_INPUTS, Reader
from bndsl_compiler.ir.distributions import FAMILIES, LIKELIHOOD, LINEAR_GAUSSIAN, UNDECIDED
from bndsl_compiler.ir.network import Argument, Case, Network, Ref, Term, Variable, case_refs, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameters
from bndsl_grammar.diagnostics import Error, error

States = Mapping[Ref, Ints]

_LARGEST_ARGUMENT = 1e15  # floats cannot hold every whole number far above this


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
    """Return a discrete node's log probabilities, (*batch, states). A softmax reads its parents from the rows."""

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if case.distribution.role is not LIKELIHOOD:
            with np.errstate(divide="ignore"):
                return (np.log(_case_table(scope, case, parameters, states)),)
        return (log_softmax(linear_predictor(scope, case, parameters, states, reader, applies), -1),)

    return _by_case(scope, states, needed, of_case, (1,))[0]


def table(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader = NO_INPUTS, needed: Flags | bool = True
) -> Floats:
    """Return a discrete node's probabilities, (*batch, states). Unlike `log_table`, a softmax may underflow."""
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
            cov_sqrt = cov_sqrt * np.sqrt(reader.multiplier(noise.factor, case.span, applies))[:, None, None]
        return *linear_terms(network, mean, size, scope.continuous, parameters, states, reader, applies), cov_sqrt

    return LinearGaussian(*_by_case(scope, states, needed, of_case, (1, 2, 2)))


def log_likelihood(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool = True
) -> Floats:
    """Return log p(y | parents), (*batch), of a numeric node that is not Gaussian. It is 0 where not `needed`."""
    y = reader.cells(Ref(scope.variable.name, component=0))
    needed = needed & ~np.isnan(y)
    eta, _ = numeric_argument(scope, parameters, states, reader, needed)
    with np.errstate(all="ignore"):
        logs = NUMERIC[scope.cases[0].distribution.family].log_prob(eta, y)
    return np.where(needed, np.fmax(logs, -np.inf), 0.0)


def numeric_argument(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool = True
) -> tuple[Floats, ...]:
    """Return the linear predictor and the argument, each (*batch), of a numeric node that is not Gaussian."""
    return _by_case(scope, states, needed, partial(_case_argument, scope, parameters, states, reader), (0, 0))


def count_mixture(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, weights: Floats, missing: Flags
) -> CountMixture:
    """Return a count's marginal in the rows where it is `missing`, from the posterior `weights` of the `states`."""
    needed = (weights > 0) & missing
    arguments = np.where(needed, numeric_argument(scope, parameters, states, reader, needed)[1], 0.0)
    _require_moderate(scope, arguments, reader)
    weights, arguments = (np.broadcast_to(a, needed.shape).reshape(-1, reader.count) for a in (weights, arguments))
    return CountMixture(scope.cases[0].distribution.family, weights, arguments)


def sample_numeric(scope: NodeScope, parameters: Parameters, states: States, reader: Reader, uniform: Floats) -> Floats:
    """Sample a numeric node that is not Gaussian, (rows,), from one uniform variate for each row."""

    def of_case(case: Case, applies: Flags | bool) -> tuple[Floats]:
        if case.distribution.role is LINEAR_GAUSSIAN:  # `do` sets some steps by a copy without noise
            return (linear_predictor(scope, case, parameters, states, reader, applies)[..., 0],)
        argument = np.where(applies, _case_argument(scope, parameters, states, reader, case, applies)[1], 0.0)
        _require_moderate(scope, argument, reader)
        return (NUMERIC[case.distribution.family].sample(argument, uniform),)

    return _by_case(scope, states, True, of_case, (0,))[0]


def argument_multiplier(case: Case, reader: Reader, needed: Flags | bool) -> Floats:
    """Return the product of the numbers and inputs that multiply a case's first argument, (rows or 1,)."""
    argument, signature = case.distribution.arguments[0], FAMILIES[case.distribution.family].arguments[0]
    if argument.factor is None:
        return np.full(1, argument.scale)
    return argument.scale * reader.multiplier(argument.factor, case.span, needed, signature.name)


@np.errstate(all="ignore")
def _case_argument(
    scope: NodeScope, parameters: Parameters, states: States, reader: Reader, case: Case, needed: Flags | bool
) -> tuple[Floats, Floats]:
    argument, multiplier = case.distribution.arguments[0], argument_multiplier(case, reader, needed)
    if argument.parameter:
        value = multiplier * _indexed(parameters[argument.parameter], argument.indexes, states)
        return np.log(value), value
    eta = np.log(multiplier) + linear_predictor(scope, case, parameters, states, reader, needed)[..., 0]
    return eta, np.exp(eta)


def _require_moderate(scope: NodeScope, arguments: Floats, reader: Reader) -> None:
    if (large := ~(arguments < _LARGEST_ARGUMENT)).any():
        case, row = scope.cases[-1], int(large.reshape(-1, large.shape[-1]).any(axis=0).argmax())
        noun, name = FAMILIES[case.distribution.family].arguments[0].name, scope.variable.name
        place = reader.rows.place(int(reader.indexes()[row])) if reader.placed else ""
        hint = "Check the coefficients inside `exp`, and the units of the variables that they multiply."
        raise error(f"the {noun} of `{name}` overflows: it is above {_LARGEST_ARGUMENT:g}", case.span, hint, place)


def linear_predictor(
    scope: NodeScope, case: Case, parameters: Parameters, states: States, reader: Reader, needed: Flags | bool
) -> Floats:
    """Return the sum of a case's terms, (*batch, size), with its continuous parents read from the rows."""
    network, terms = scope.network, case.distribution.terms
    columns = term_columns(network, terms)
    total, weights = linear_terms(network, terms, scope.variable.size, columns, parameters, states, reader, needed)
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
            coefficient = coefficient * reader.evaluate(term.factor, term.span, needed)[:, None, None]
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
