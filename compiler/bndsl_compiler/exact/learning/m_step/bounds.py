"""The M step of a uniform distribution: its likelihood is highest with the bounds at the data's extremes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import by_cell
from bndsl_compiler.exact.learning.m_step.scales import learned_bounds
from bndsl_compiler.exact.learning.m_step.univariate import UnivariateRegression
from bndsl_compiler.ir.distributions import Link
from bndsl_compiler.ir.network import Argument, Case, Network, Ref, case_parameters
from bndsl_compiler.ir.parameters import Floats, Parameter, Parameters
from bndsl_grammar.diagnostics import Error, error


def irregular(parameter: Parameter, cause: str) -> Error:
    hint = f"Its likelihood has no slope at the maximum. Give it a value and `clamp {parameter.name}`."
    return error(f"`{parameter.name}` is a bound of a `Uniform`, and cannot be learned {cause}", parameter.span, hint)


def check_bounds(network: Network) -> None:
    """Refuse a learned bound whose maximum is not simply an extreme of the data."""
    bounds = learned_bounds(network)
    for case in (case for cases in network.nodes.values() for case in cases) if bounds else ():
        for name in bounds.intersection(case_parameters(case)):
            parameter, distribution = network.parameters[name], case.distribution
            if distribution.family != "Uniform":
                raise irregular(parameter, "while another family uses it too")
            if distribution.censoring or parameter.prior:
                raise irregular(parameter, "with a prior" if parameter.prior else "from censored rows")
            for argument in distribution.arguments:
                in_terms = any(term.coefficient == name for term in argument.terms)
                if in_terms and (len(argument.terms) > 1 or argument.link is not Link.IDENTITY):
                    raise irregular(parameter, "within a sum or a link")


def best_bound(parameter: Parameter, parts: Iterable[UnivariateRegression], parameters: Parameters) -> Floats:
    """Return the tightest values that keep every row within the bounds, with NaN where no row bears on one."""
    at_least, at_most = np.full((2, len(by_cell(parameter, parameter.free))), np.nan)
    ones = {name: np.nan_to_num(value) for name, value in parameters.items()} | {parameter.name: np.ones(parameter.shape)}
    for part in parts:
        for number, indexes in _uses(part.design.layout.case, parameter.name):
            places, coefficients = part.design.places(() if parameter.tied else indexes), part.standardised(ones)
            for batch in part.batches():
                weights = part.eta(batch, coefficients)[number]
                ratios, widens = batch.response[:, 0] / weights, weights if number else -weights
                # A product may round to the wrong side of the row that it came from.
                margin = np.where(np.abs(weights) == 1, 0.0, 4e-16 * np.abs(ratios))
                for extremes, sign, reduce in ((at_least, 1, np.fmax), (at_most, -1, np.fmin)):
                    own = np.where(sign * widens > 0, ratios + sign * margin, np.nan)
                    reduce.at(extremes, places[batch.places], reduce.reduce(own, axis=1))
    if not (np.isnan(at_least) | np.isnan(at_most)).all():
        raise irregular(parameter, "where it widens some intervals and narrows others")
    best = np.fmax(at_least, at_most)
    return np.resize(best[:1] if parameter.tied else best, parameter.shape)


def _uses(case: Case, name: str) -> Iterator[tuple[int, tuple[Ref, ...]]]:
    arguments: Iterable[Argument] = case.distribution.arguments
    for number, argument in enumerate(arguments):
        if argument.parameter == name:
            yield number, argument.indexes
        yield from ((number, term.indexes) for term in argument.terms if term.coefficient == name)
