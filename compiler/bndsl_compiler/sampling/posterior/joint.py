"""The log of the likelihood times the priors, with all its constants, in unconstrained coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Kind, Parameter, Parameters
from bndsl_compiler.ir.priors import Arguments, hyperparameters, is_proper, top_down, with_hyperparameters
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.posterior.charts import Chart
from bndsl_compiler.sampling.posterior.density import ValuesAndGradients
from bndsl_compiler.sampling.posterior.priors import JointPrior
from bndsl_compiler.sampling.summands import LEAST_POSSIBLE

_DIFFERENCE = 1e-4  # in the prior's standard deviations


class _Shift(NamedTuple):
    """An entry is `centre + scale · coordinate`. The rest are the derivatives' ingredients."""

    centre: Floats
    scale: Floats
    shrinkage: Floats
    variance: Floats
    values: Parameters


class _Hierarchy:
    """Standardises entries whose prior reads parameters, by a normal approximation of them given those parameters.

    That is the non-centred parameterisation where the data says little, and the centred one where it says much.
    """

    def __init__(self, declared: Mapping[str, Parameter], name: str, prior: GeneralPrior, chart: Chart) -> None:
        self._arguments, self._given = Arguments(declared, {name: prior}), prior.arguments[-2:]
        self._free, self._power = chart.free, 2 if prior.family == "StudentT" else 1
        self.information = self.score = np.zeros(chart.size)  # the likelihood's, as natural parameters

    def at(self, values: Parameters) -> _Shift:
        values = self._arguments.completed(values)
        mean, spread = ((values[a] if isinstance(a, str) else a[None])[:, self._free] for a in self._given)
        variance = spread**self._power
        shrinkage = 1 / (1 + self.information * variance)
        centre = shrinkage * (mean + variance * self.score)
        return _Shift(centre, np.sqrt(variance * shrinkage) + 0 * centre, shrinkage, variance, values)

    def pulled(self, shift: _Shift, points: Floats, by_entry: Floats) -> dict[str, Floats]:
        """Return the gradient that reaches the prior's parameters through the entries and the Jacobian."""
        centre, scale, shrinkage, variance, values = shift
        by_variance = (
            by_entry * (self.score - self.information * centre) + (by_entry * scale * points + 1) / variance / 2
        )
        by_spread = shrinkage * by_variance * (2 * np.sqrt(variance) if self._power == 2 else 1)
        gradients = {}
        for argument, own in zip(self._given, (shrinkage * by_entry, by_spread), strict=True):
            if isinstance(argument, str):
                gradients[argument] = np.zeros((len(points), *self._free.shape))
                gradients[argument][:, self._free] = own
        return self._arguments.pulled(values, gradients)


class JointDensity:
    """It covers the parameters that the likelihood or a proper prior informs. `origin` is a value for every one."""

    def __init__(
        self, network: Network, origin: Parameters, likelihood: Likelihood, priors: Mapping[str, GeneralPrior]
    ) -> None:
        self.network, self.origin, self.likelihood, declared = network, origin, likelihood, network.parameters
        proper = (name for name, prior in priors.items() if is_proper(declared[name], prior))
        names = top_down(declared, with_hyperparameters(declared, [*likelihood.learned, *proper]) & priors.keys())
        with np.errstate(all="ignore"):
            charts = {name: Chart(declared[name], priors[name], np.asarray(origin[name], float)) for name in names}
        self.charts = {name: chart for name, chart in charts.items() if chart.size}
        self.priors = {name: priors[name] for name in self.charts}
        self._prior = JointPrior(declared, self.priors)
        ends = np.cumsum([0, *(chart.size for chart in self.charts.values())]).tolist()
        self.slices = {name: slice(*ends[k : k + 2]) for k, name in enumerate(self.charts)}
        self.size: int = ends[-1]
        self._hierarchies = {
            name: _Hierarchy(declared, name, prior, self.charts[name])
            for name, prior in self.priors.items()
            if _has_location_and_scale(declared[name], prior)
        }
        for name in self._hierarchies.keys() & likelihood.learned:
            self._measure(name)

    @np.errstate(all="ignore")
    def at(self, points: Floats) -> ValuesAndGradients:
        """Evaluate points of shape (points, size), as a single block."""
        values, inner, shifts, total = self._forward(points)
        found = self.likelihood.evaluate(self._repeated(values, self.likelihood.learned, len(points)))
        logs, by_value = self._prior.at(values)
        total = total + logs + found.logliks.sum(axis=1)
        gradients = np.empty_like(points)
        for name, place in reversed(self.slices.items()):
            own = by_value[name] + found.gradients.get(name, 0.0)
            gradients[:, place] = self.charts[name].gradient(inner[name], values[name], own)
            if shift := shifts.get(name):
                for other, pull in self._hierarchies[name].pulled(shift, points[:, place], gradients[:, place]).items():
                    by_value[other] = by_value.get(other, 0.0) + pull
                gradients[:, place] *= shift.scale
        return ValuesAndGradients(np.where(total < LEAST_POSSIBLE, -np.inf, total)[:, None], gradients)

    @np.errstate(all="ignore")
    def values(self, points: Floats) -> dict[str, Floats]:
        """Map points of shape (..., size) to the values of the parameters that vary."""
        found = self._forward(points.reshape(-1, self.size))[0]
        return {name: found[name].reshape(points.shape[:-1] + found[name].shape[1:]) for name in self.charts}

    @np.errstate(all="ignore")
    def points(self, values: Parameters) -> Floats:
        """Map values with a leading axis to points. Those that are left out are the origin's."""
        count = max((len(own) for own in values.values()), default=1)
        values, parts = {**self.origin, **self._repeated({**self.origin, **values}, list(self.charts), count)}, []
        for name, chart in self.charts.items():
            parts.append(chart.point(values[name]))
            if name in self._hierarchies:
                shift = self._hierarchies[name].at(values)
                parts[-1] = (parts[-1] - shift.centre) / shift.scale
        return np.hstack(parts)

    @np.errstate(all="ignore")
    def completed(self, values: Parameters) -> Parameters:
        """Return every parameter, derived ones too, for values with a leading axis."""
        count, declared = len(next(iter(values.values()))), self.network.parameters
        return with_derived(declared, self._repeated({**self.origin, **values}, list(declared), count), count)

    def _forward(self, points: Floats) -> tuple[dict[str, Floats], dict[str, Floats], dict[str, _Shift], Floats]:
        """Return the values, the charts' own points, the shifts that led to those, and the log Jacobian."""
        values, inner, shifts, total = dict(self.origin), {}, {}, np.zeros(len(points))
        for name, place in self.slices.items():
            inner[name] = points[:, place]
            if name in self._hierarchies:
                sets = {name: np.broadcast_to(values[name], (len(points), *np.shape(values[name])))}
                shift = shifts[name] = self._hierarchies[name].at(values | sets)
                inner[name], total = shift.centre + shift.scale * inner[name], total + np.log(shift.scale).sum(axis=1)
            values[name], log_jacobian = self.charts[name].value(inner[name])
            total = total + log_jacobian
        return values, inner, shifts, total

    def _repeated(self, values: Parameters, names: list[str], count: int) -> dict[str, Floats]:
        return {name: np.broadcast_to(values[name], (count, *self.network.parameters[name].shape)) for name in names}

    @np.errstate(all="ignore")
    def _measure(self, name: str) -> None:
        """Take the likelihood's slope and curvature in each entry, at the origin."""
        chart, hierarchy = self.charts[name], self._hierarchies[name]
        start, steps = (
            chart.point(np.asarray(self.origin[name])[None]),
            _DIFFERENCE * hierarchy.at(self.origin).scale[0],
        )
        values = chart.value(points := np.vstack([start, start + np.diag(steps)]))[0]
        slopes = chart.gradient(points, values, self.likelihood.evaluate({name: values}).gradients[name], False)
        information = np.nan_to_num((slopes[0] - slopes[1:].diagonal()) / steps, posinf=0).clip(min=0)
        hierarchy.information = information
        hierarchy.score = np.where(information > 0, slopes[0] + information * start[0], 0)


def _has_location_and_scale(parameter: Parameter, prior: GeneralPrior) -> bool:
    """Return whether the last two arguments of its prior read parameters, and place and scale its coordinates."""
    if parameter.tied or parameter.ordered or prior.power != 1 or prior.half or not hyperparameters(parameter):
        return False
    if prior.family == "LogNormal":
        return not parameter.kind.is_probability and not (parameter.kind.is_variance and parameter.own_axes)
    return prior.family in ("Normal", "StudentT") and parameter.kind is Kind.COEFFICIENT
