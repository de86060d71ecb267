"""Log priors, and the penalties of `regularize`, with their gradients. Values have a leading axis."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Kind, Parameter, Parameters, Prior, Structure
from bndsl_compiler.ir.priors import Arguments, has_known_order
from bndsl_compiler.sampling.matrices import logdet_and_inverse
from bndsl_compiler.sampling.posterior.prior_families import log_order, log_terms


class Differentiated(NamedTuple):
    value: Floats
    gradient: Floats  # in the shape of the parameter's values


class JointPrior:
    """The product of some priors, such as those of `ir.priors.effective_priors`, with all their constants.

    A value may lack the leading axis, and derived parameters are not needed. The density is that of the values as they
    are: of `s` for a standard deviation, and of a covariance's lower triangle. Tied and spherical entries count once.
    Without `jacobian`, each factor is the density of what its family is on, which is what `learn` maximises.
    """

    def __init__(
        self, declared: Mapping[str, Parameter], priors: Mapping[str, GeneralPrior], jacobian: bool = True
    ) -> None:
        self._declared, self._priors, self._jacobian = declared, priors, jacobian
        self._arguments = Arguments(declared, priors)
        self.names = {*priors, *self._arguments.free}  # the free parameters on which it depends
        ordered = (name for name, prior in priors.items() if jacobian and has_known_order(declared, name, prior))
        with np.errstate(all="ignore"):
            self._log_order = sum(log_order(declared[name], priors[name]) for name in ordered)

    @np.errstate(all="ignore")
    def at(self, values: Parameters) -> tuple[Floats, dict[str, Floats]]:
        """Return the log density, which is -inf outside the support, and its gradient in each of `names`."""
        values, total, gradients = self._arguments.completed(values), np.full(1, -self._log_order), dict[str, Floats]()
        for name, prior in self._priors.items():
            parameter, value = self._declared[name], values[name]
            arguments = [values[a] if isinstance(a, str) else a[None] for a in prior.arguments]
            terms, gradients[name], by_argument = log_terms(parameter, prior, value, arguments, self._jacobian)
            gradients |= {str(prior.arguments[place]): own for place, own in by_argument.items()}
            total = total + terms.reshape(len(value), -1).sum(axis=1)
            if parameter.ordered and self._jacobian:
                total = np.where((np.diff(value) < 0).reshape(len(value), -1).any(axis=1), -np.inf, total)
        return np.where(np.isnan(total), -np.inf, total), self._arguments.pulled(values, gradients)


def log_prior(parameter: Parameter, prior: Prior, values: Floats, free: Flags) -> Differentiated:
    """Return a conjugate log prior, up to a constant. If tied, `values` and `free` hold only the first index.

    It is a density of probabilities, coefficients or variances.
    """
    first = (0,) * len(parameter.indexes) if parameter.tied else ()
    a, b = (np.asarray(prior.arguments[place][first]) for place in (0, -1))
    if prior.family == "InvWishart":
        free, size = np.asarray(free.any(axis=(-2, -1))), values.shape[-1]
        logdet, inverse = logdet_and_inverse(np.where(free[..., None, None], values, np.eye(size)))
        terms = -(free * ((a + size + 1) * logdet + (inverse * b).sum(axis=(-2, -1)))) / 2
        gradient = (inverse @ b @ inverse - (a + size + 1)[..., None, None] * inverse) / 2
    elif prior.family == "InvGamma":
        free = free & np.eye(values.shape[-1], dtype=bool) if len(parameter.own_axes) == 2 else free
        repeats = values.shape[-1] if parameter.structure is Structure.SPHERICAL and parameter.own_axes else 1
        power, values = _power(parameter), np.where(free, values, 1)
        ratios = b / values**power
        terms = np.where(free, -(a + 1) * power * np.log(values) - ratios, 0) / repeats
        gradient = np.where(free, power * (ratios - a - 1) / values, 0) / repeats
    elif prior.family == "N":
        gradient = np.where(free, (a - values) / b, 0)
        terms = gradient * np.where(free, values - a, 0) / 2
    else:
        probs = np.where(free & (a != 1), values, 1)
        terms, gradient = (a - 1) * np.log(probs), free * (a - 1) / probs
        if prior.family == "Beta":
            rest = np.where(free & (b != 1), 1 - values, 1)
            terms, gradient = terms + (b - 1) * np.log(rest), gradient - free * (b - 1) / rest
    return Differentiated(terms.reshape(len(values), -1).sum(axis=1), gradient)


def penalties(parameter: Parameter, values: Floats) -> tuple[Differentiated, Differentiated]:
    """Return the penalty for each row and the one-off `entropic` penalty, both in the shape of the indexes."""
    assert parameter.regularizer
    weight = parameter.regularizer.weight
    if len(parameter.own_axes) == 2:
        logdet, by_logdet = logdet_and_inverse(values)
        trace, by_trace = by_logdet.trace(axis1=-2, axis2=-1), -by_logdet @ by_logdet
    else:
        power, axes = _power(parameter), tuple(range(-len(parameter.own_axes), 0))
        logdet, by_logdet = power * np.log(values).sum(axis=axes), power / values
        trace, by_trace = (values**-power).sum(axis=axes), -power * values ** (-power - 1)
    each_row = Differentiated(weight * trace / 2, weight * by_trace / 2)
    return each_row, Differentiated(logdet / 2 + each_row.value, by_logdet / 2 + each_row.gradient)


def _power(parameter: Parameter) -> int:
    return 2 if parameter.kind is Kind.STD else 1
