"""What each prior means, in terms that both back ends share: its entries, its bounds, and whether it is proper.

`effective_priors` gives a prior for every free parameter, written or default.
The defaults are weak and free of units. They shape the posterior alone, and never touch the learned values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bndsl_compiler.ir.expressions import entries, with_derived, with_sources
from bndsl_compiler.ir.network import Along, Expression, Network, Operation, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Kind, Parameter, Parameters, Prior, Structure
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows

PRIOR_WORDS = (
    *("N", "Normal", "StudentT", "LogNormal", "Gamma", "Exponential", "Weibull", "Beta", "Uniform", "Dirichlet"),
    *("InvGamma", "InvWishart", "HalfNormal", "HalfCauchy", "Cauchy", "LKJ", "Flat"),
)
_REAL_LINE = ("", "Flat", "Normal", "StudentT", "Uniform")
_COMPLEX_STEP = 1e-100
_LIMITLESS = {"StudentT": 0, "NegBinomial": 1}  # the argument's position
_CONCENTRATIONS = {"StudentT": (0,), "Dirichlet": (0,), "Beta": (0, 1), "BetaByMean": (1,), "Gamma": (0,)}
_VANISHED = 1e-4  # below this share of the data's variance, or this eigenvalue of its correlations, a variance is 0

Declared = Mapping[str, Parameter]


def is_covariance(parameter: Parameter) -> bool:
    return parameter.kind is Kind.VARIANCE and len(parameter.own_axes) == 2


def is_unstructured(parameter: Parameter) -> bool:
    """Return whether it is a covariance that is neither diagonal nor spherical."""
    return is_covariance(parameter) and parameter.structure is Structure.FULL


def is_full_covariance(parameter: Parameter) -> bool:
    """Return whether each of its matrices is either learned in every entry, or not at all."""
    if not is_unstructured(parameter):
        return False
    return bool((parameter.free.all(axis=(-2, -1)) == parameter.free.any(axis=(-2, -1))).all())


def has_correlations(parameter: Parameter) -> bool:
    """Return whether it is a covariance with a free entry off the diagonal."""
    return is_unstructured(parameter) and bool(np.tril(parameter.free, -1).any())


def distinct_entries(parameter: Parameter) -> Flags:
    """Flag the entries that a prior counts: those learned, once if tied or spherical. Of a covariance, the diagonal."""
    flags = parameter.unanchored
    flags = np.array(flags.diagonal(axis1=-2, axis2=-1) if is_covariance(parameter) else flags)
    for axis in range(len(parameter.indexes) * parameter.tied):
        np.moveaxis(flags, axis, 0)[1:] = False
    if parameter.structure is Structure.SPHERICAL and parameter.own_axes:
        flags[..., 1:] = False
    return flags


def generalised(parameter: Parameter, prior: Prior) -> GeneralPrior:
    """Return a conjugate prior in the general form."""
    family, arguments = prior.family, prior.arguments
    text = prior.span.text.partition("~")[2].strip() if prior.span else family
    if family == "InvWishart" and not has_correlations(parameter):  # over diagonal matrices, it is inverse gammas
        scale = arguments[1].diagonal(axis1=-2, axis2=-1) / 2
        half = (arguments[0][..., None] + scale.shape[-1] + 1) / 2 + 0 * scale
        if parameter.structure is Structure.SPHERICAL:
            half, scale = (own.sum(axis=-1, keepdims=True) + 0 * own for own in (half, scale))
        family, arguments = "InvGamma", (half - 1, scale)
    elif family == "InvGamma" and is_covariance(parameter):
        arguments = tuple(argument.diagonal(axis1=-2, axis2=-1) for argument in arguments)
    power = 2.0 if parameter.kind is Kind.STD else 1.0
    return GeneralPrior("Normal" if family == "N" else family, arguments, power, text=text, span=prior.span)


def general_priors(declared: Declared, with_flat: bool = False) -> dict[str, GeneralPrior]:
    """Return the written priors of the free parameters that no M step understands. A flat one moves no mode."""
    priors = {name: p.general_prior for name, p in declared.items() if p.general_prior and p.any_free}
    kept = {name: p for name, p in priors.items() if with_flat or p.family != "Flat" or p.eta is not None}
    return {name: prior if prior.family else replace(prior, family="Flat") for name, prior in kept.items()}


def in_likelihood(network: Network) -> set[str]:
    """Return the parameters that the nodes read, directly or through formulas."""
    read = (name for cases in network.nodes.values() for case in cases for name in case_parameters(case))
    return with_sources(network.parameters, read)


def without_priors(network: Network) -> dict[str, Parameter]:
    """Return the parameters of the likelihood alone, in which those that only priors read are fixed."""
    declared = network.parameters
    read = in_likelihood(network)
    hyper = with_sources(declared, (name for p in declared.values() for name in hyperparameters(p))) - read
    plain = {name: p.without_prior() for name, p in declared.items()}
    return plain | {name: replace(plain[name], free=np.zeros_like(plain[name].free)) for name in hyper}


def hyperparameters(parameter: Parameter) -> list[str]:
    """Return the derived parameters that hold the arguments of its prior."""
    arguments = parameter.general_prior.arguments if parameter.general_prior else ()
    return [argument for argument in arguments if isinstance(argument, str)]


def with_hyperparameters(declared: Declared, names: Iterable[str]) -> set[str]:
    """Return these parameters, and all that their formulas and the priors of the free ones read, at any remove."""
    found, pending = set[str](), set(names)
    while pending:
        found |= (pending := with_sources(declared, pending) - found)
        known = (declared[name] for name in pending if name in declared)
        free = (p for p in known if p.any_free or not p.free.size)  # it has no entries while its states wait for data
        pending = {name for parameter in free for name in hyperparameters(parameter)} - found
    return found


def in_priors(declared: Declared) -> set[str]:
    """Return the parameters on which `general_priors` depend."""
    return with_hyperparameters(declared, general_priors(declared))


def top_down(declared: Declared, names: Iterable[str]) -> list[str]:
    """Order parameters so that each comes after those that its prior reads."""
    return sorted(names, key=lambda name: len(with_hyperparameters(declared, [name])))


def support(parameter: Parameter, prior: GeneralPrior) -> tuple[float, float]:
    """Return the range to which the family is truncated, in terms of the entries raised to the prior's `power`."""
    low = -np.inf if parameter.kind is Kind.COEFFICIENT and prior.family in _REAL_LINE and not prior.half else 0.0
    return low, 1.0 if parameter.kind.is_probability or prior.family.startswith("Beta") else np.inf


def bounds(parameter: Parameter, prior: GeneralPrior | None = None) -> tuple[Floats, Floats]:
    """Return the least and the greatest value of each entry, in the parameter's shape. The ends may be infinite.

    A bound of a `Uniform` that reads a parameter is left out: beyond it the density is 0.
    """
    prior = prior or parameter.general_prior or GeneralPrior("Flat", ())
    shape = parameter.shape[:-1] if is_covariance(parameter) else parameter.shape
    ends = [np.full(shape, end) for end in support(parameter, prior)]
    for side, argument in enumerate(prior.arguments if prior.family == "Uniform" else ()):
        if not isinstance(argument, str):
            ends[side] = np.clip(argument, *support(parameter, prior))
    low, high = (np.asarray(end if prior.power == 1 else end ** (1 / prior.power)) for end in ends)
    if not is_covariance(parameter):
        return low, high
    diagonal = np.eye(parameter.shape[-1], dtype=bool)
    return np.where(diagonal, low[..., None], -np.inf), np.where(diagonal, high[..., None], np.inf)


def is_narrowed(parameter: Parameter) -> bool:
    """Return whether its prior allows less than its kind does."""
    if not parameter.general_prior:
        return False
    return not np.array_equal(bounds(parameter), bounds(parameter, GeneralPrior("Flat", ())))


def is_proper(parameter: Parameter, prior: GeneralPrior) -> bool:
    """All priors are proper but `Flat()` on an unbounded range, and an inverse gamma or Wishart with a scale of 0."""
    if prior.family in ("", "Flat"):
        return parameter.kind.is_probability
    scale = prior.arguments[-1]
    return not prior.family.startswith("Inv") or isinstance(scale, str) or bool(scale.any())


def is_normalised(declared: Declared, name: str, prior: GeneralPrior) -> bool:
    """Return whether the back ends' density integrates to 1, as the marginal likelihood needs.

    A proper one does, but for a covariance that is partly known, and an order whose probability is not a constant that
    they know: one with fixed entries, or with hyperparameters that differ along it.
    """
    parameter = declared[name]
    if has_correlations(parameter) and not is_full_covariance(parameter):
        return False
    return is_proper(parameter, prior) and (not parameter.ordered or has_known_order(declared, name, prior))


def has_known_order(declared: Declared, name: str, prior: GeneralPrior) -> bool:
    """Return whether the probability that its draws are in order is a constant, which the back ends divide by."""
    parameter = declared[name]
    counted, last = distinct_entries(parameter), Along(len(parameter.shape) - 1)
    if not (parameter.ordered and is_proper(parameter, prior) and (counted == counted[..., :1]).all()):
        return False

    def is_level(argument: Floats | str) -> bool:
        if not isinstance(argument, str):
            return bool((argument == argument[..., :1]).all())
        formula = declared[argument].formula
        assert formula is not None
        scalars = (len(e.index) == len(declared[e.parameter].axes) and last not in e.index for e in entries(formula))
        return all(scalars) and not _has_list(formula)

    return not any(isinstance(a, str) for a in prior.arguments) or all(map(is_level, prior.arguments))


def _has_list(expression: Expression) -> bool:
    return isinstance(expression, Operation) and (
        expression.operator == "list" or any(map(_has_list, expression.operands))
    )


class Arguments:
    """The arguments of some priors, as functions of the parameters that they read. Values have a first axis of sets."""

    def __init__(self, declared: Declared, priors: Mapping[str, GeneralPrior]) -> None:
        read = with_sources(declared, (a for prior in priors.values() for a in prior.arguments if isinstance(a, str)))
        self._declared = {name: parameter for name, parameter in declared.items() if name in read}
        self._given = {name: declared[name] for name in (*priors, *self._declared) if declared[name].formula is None}
        self.free = [name for name, parameter in self._declared.items() if parameter.any_free]
        self._readers: dict[str, dict[str, Parameter]] = {name: {} for name in self.free}  # the derived ones
        for name, parameter in self._declared.items():
            for source in (with_sources(declared, [name]) - {name}) & self._readers.keys():
                self._readers[source][name] = parameter

    def completed(self, values: Parameters) -> Parameters:
        """Return the values that the priors need, with their arguments. A value that has no first axis is repeated."""
        sets = max((len(value) for n, value in values.items() if self._has_sets(n, value)), default=1)
        own = {name: np.broadcast_to(values[name], (sets, *p.shape)) for name, p in self._given.items()}
        return with_derived(self._declared, own, sets)

    def pulled(self, values: Parameters, gradients: Parameters) -> dict[str, Floats]:
        """Turn the gradients in the arguments into gradients in the free parameters that they read."""
        found = {name: own for name, own in gradients.items() if name in self._given}
        for name, readers in self._readers.items():
            sets, slopes, derived = (
                len(values[name]),
                np.zeros(values[name].shape),
                [n for n in readers if n in gradients],
            )
            for index in map(tuple, np.argwhere(self._declared[name].free)):
                moved = values[name].astype(complex)
                moved[:, *index] += 1j * _COMPLEX_STEP
                rates = with_derived(readers, {**values, name: moved}, sets)
                terms = ((rates[own].imag * gradients[own]).reshape(sets, -1).sum(axis=1) for own in derived)
                slopes[:, *index] = sum(terms) / _COMPLEX_STEP
            found[name] = found.get(name, 0.0) + slopes
        return found

    def _has_sets(self, name: str, value: Floats) -> bool:
        return name in self._given and np.ndim(value) > len(self._given[name].shape)


def effective_priors(
    network: Network, parameters: Parameters, rows: Rows, fit: Fit | None = None
) -> dict[str, GeneralPrior]:
    """Return the prior of every free parameter. `fit` is the result of `learn`, where there is a mode.

    `rows` give the defaults their scale, and a sample will do.
    """
    from bndsl_compiler.ir.scales import data_scales

    declared, shapes = network.parameters, shape_priors(network)
    weak = weak_priors(network, fit) if fit else {}
    scales = data_scales(network, fit.parameters if fit else parameters, rows)
    grouped = (cases for name, cases in network.nodes.items() if network.variables[name].groups)
    of_groups = with_sources(declared, (name for cases in grouped for case in cases for name in case_parameters(case)))
    read = in_likelihood(network)
    priors = {}
    for name, parameter in declared.items():
        if not parameter.any_free:
            continue
        written, scale = parameter.general_prior, scales.get(name)
        if parameter.prior:
            priors[name] = generalised(parameter, parameter.prior)
        elif written and written.family:
            priors[name] = written
        elif written:
            default = on_deviations(parameter, scale)
            priors[name] = replace(default, eta=written.eta, text=f"{written.text}, with {default.text}")
        elif name in shapes:
            priors[name] = replace(generalised(parameter, shapes[name]), text="InvGamma(1/2, 1/2)", default=True)
        elif not parameter.kind.is_variance:
            family, count = ("Dirichlet", 1) if parameter.kind is Kind.PROBABILITIES else ("Flat", 0)
            text = "Dirichlet(1)" if count else "flat"
            priors[name] = GeneralPrior(family, (np.ones(parameter.shape),) * count, text=text, default=True)
        elif not fit or name not in read or _needs_scale(parameter, fit, scale, name in of_groups):
            priors[name] = on_deviations(parameter, scale)
        else:
            text = "the weight of one row at the learned value" if weak[name].arguments[1].any() else "1/variance"
            priors[name] = replace(generalised(parameter, weak[name]), text=text, default=True)
    return priors


def _needs_scale(parameter: Parameter, fit: Fit, scale: Floats | None, of_group: bool) -> bool:
    """Return whether one row at the learned value would be a poor prior: too tight for few levels, or improper."""
    if not (fit.iterations or parameter.regularizer):
        return False
    value, counted = fit.parameters[parameter.name], distinct_entries(parameter)
    variances = value.diagonal(axis1=-2, axis2=-1) if is_covariance(parameter) else value
    variances = variances**2 if parameter.kind is Kind.STD else variances
    if of_group or not (variances > _VANISHED * (0.0 if scale is None else scale**2))[counted].all():
        return True
    if not has_correlations(parameter):
        return False
    deviations = np.sqrt(np.where(variances > 0, variances, 1.0))
    least = np.linalg.eigvalsh(value / deviations[..., None] / deviations[..., None, :])[..., 0]
    return bool((least < _VANISHED)[counted.any(axis=-1)].any())


def on_deviations(parameter: Parameter, scale: Floats | None) -> GeneralPrior:
    """Return a half Student's t on the standard deviations (Gelman, 2006), or with no scale a flat prior on them."""
    ones, power = np.ones(distinct_entries(parameter).shape), 1.0 if parameter.kind is Kind.STD else 0.5
    prior = GeneralPrior("Flat", (), power, text="flat on the standard deviation", default=True)
    if scale is not None:
        sizes = ", ".join(f"{size:.3g}" for size in np.ravel(scale))
        text = (
            f"half StudentT(3, 0, scale = {sizes if np.size(scale) == 1 else f'[{sizes}]'}) on the standard deviation"
        )
        prior = replace(prior, family="StudentT", arguments=(3 * ones, 0 * ones, scale * ones), text=text)
    if has_correlations(parameter) and is_full_covariance(parameter):
        text = prior.text if parameter.general_prior else f"{prior.text}, with LKJ(1)"
        return replace(prior, eta=ones[..., 0], text=text)
    return prior


def weak_priors(network: Network, fit: Fit) -> dict[str, Prior]:
    """Return a prior for each learned variance or limitless shape that has none. All other default priors are flat.

    In closed form a variance's prior is worth no rows, which makes credible intervals the classical ones. Elsewhere
    the likelihood may not rule out a variance of 0, so the prior is worth one row at the learned value.
    """
    return shape_priors(network) | {
        name: variance_prior(parameter, fit.parameters[name], float(fit.iterations > 0 or bool(parameter.regularizer)))
        for name, parameter in network.parameters.items()
        if parameter.kind.is_variance and parameter.free.any() and not parameter.has_prior
    }


def limitless_shapes(network: Network) -> set[str]:
    """Return Student's degrees of freedom and negative binomial shapes, whose likelihood levels off as they grow."""
    distributions = (case.distribution for cases in network.nodes.values() for case in cases)
    found = {one.arguments[_LIMITLESS[one.family]].parameter for one in distributions if one.family in _LIMITLESS}
    declared = network.parameters
    for prior in general_priors(declared).values():  # so does that of a prior's shape or concentration
        arguments = (prior.arguments[place] for place in _CONCENTRATIONS.get(prior.family.removesuffix("ByRate"), ()))
        sources = with_sources(declared, (argument for argument in arguments if isinstance(argument, str)))
        found.update(name for name in sources if declared[name].kind is Kind.POSITIVE)
    return found


def shape_priors(network: Network) -> dict[str, Prior]:
    """Make one over the square root of each limitless shape half normal, since a flat prior gives no posterior."""
    shapes = limitless_shapes(network)
    return {
        name: Prior("InvGamma", (np.full(parameter.shape, 0.5),) * 2)
        for name, parameter in network.parameters.items()
        if name in shapes and parameter.free.any() and not parameter.has_prior
    }


def variance_prior(parameter: Parameter, value: Floats, rows: float) -> Prior:
    """Return the conjugate prior that is worth this many rows at `value`. With no rows it is improper."""
    if is_full_covariance(parameter):
        return Prior("InvWishart", (np.full(value.shape[:-2], value.shape[-1] - 1 + rows), rows * value))
    variance = value**2 if parameter.kind is Kind.STD else value
    return Prior("InvGamma", (np.full(value.shape, rows / 2), rows * variance / 2))
