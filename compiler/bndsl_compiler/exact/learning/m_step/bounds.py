"""The M step of a uniform distribution: its likelihood is highest with the bounds at the data's extremes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import by_cell
from bndsl_compiler.exact.learning.m_step.scales import learned_bounds
from bndsl_compiler.exact.learning.m_step.univariate import UnivariateRegression
from bndsl_compiler.ir.distributions import Link
from bndsl_compiler.ir.network import Case, Network, Ref, case_parameters
from bndsl_compiler.ir.parameters import Floats, Parameter, Parameters
from bndsl_compiler.ir.rows import Rows, is_missing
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
    ones = {name: np.nan_to_num(value) for name, value in parameters.items()} | {
        parameter.name: np.ones(parameter.shape)
    }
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


def check_widths(network: Network, bounds: frozenset[str], parts: Iterable[object], parameters: Parameters) -> None:
    """Refuse bounds that have met."""
    for part in (part for part in parts if isinstance(part, UnivariateRegression)):
        if names := [name for name in part.design.names if name in bounds]:
            coefficients = part.standardised(parameters)
            if any(np.equal(*part.eta(batch, coefficients)).any() for batch in part.batches()):
                raise irregular(network.parameters[names[-1]], "from rows that leave its interval no width")


def check_observed(network: Network, rows: Rows) -> None:
    """Refuse a learned bound if it is not known which rows it must hold, since EM never moves it past a row."""
    for node, cases in network.nodes.items():
        names = sorted(learned_bounds(network) & {name for case in cases for name in case_parameters(case)})
        seen = ~is_missing(rows.columns[node])[0] if names and node in rows.columns else np.zeros(rows.count, bool)
        for parent in network.parents[node] if names else ():
            if parent not in rows.columns or (is_missing(rows.columns[parent]) & seen).any():
                raise irregular(network.parameters[names[0]], f"where `{parent}` is hidden or missing")


def _uses(case: Case, name: str) -> Iterator[tuple[int, tuple[Ref, ...]]]:
    for number, argument in enumerate(case.distribution.arguments):
        if argument.parameter == name:
            yield number, argument.indexes
        yield from ((number, term.indexes) for term in argument.terms if term.coefficient == name)
