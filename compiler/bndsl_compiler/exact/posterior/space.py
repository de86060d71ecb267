"""The unconstrained coordinates of all the parameters, and the map from many points to their sets of values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise

import numpy as np
from scipy.special import digamma, polygamma

from bndsl_compiler.exact.posterior.charts import chart_of
from bndsl_compiler.exact.posterior.likelihoods import count_of
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Ints, Kind, Parameter, Parameters, entry_label
from bndsl_compiler.ir.priors import hyperparameters, is_covariance, top_down

_FARTHEST = 200.0  # of a logarithm; beyond it a value is as good as 0 or infinite


def _of_logit(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    return digamma(a) - digamma(b), polygamma(1, a) + polygamma(1, b)


# The centre and the squared scale of a coordinate under each family.
_MOMENTS: Mapping[str, Callable[..., tuple[Floats, Floats]]] = {
    "Normal": lambda mean, variance: (mean, variance),
    "LogNormal": lambda location, variance: (location, variance),
    "StudentT": lambda _, location, scale: (location, scale**2),
    "Gamma": lambda shape, mean: (digamma(shape) + np.log(mean / shape), polygamma(1, shape)),
    "GammaByRate": lambda shape, rate: (digamma(shape) - np.log(rate), polygamma(1, shape)),
    "Beta": _of_logit,
    "BetaByMean": lambda mean, size: _of_logit(mean * size, (1 - mean) * size),
}


class Space:
    """A *point* holds the coordinates that are `active`. The rest stay at the `origin`.

    A parameter whose prior has a learned location or scale is standardised by a rough conditional posterior: that prior
    times a normal stand-in for the likelihood, its *pull*. So it is not centred where the data are weak, which removes
    the funnel, and is centred where they are strong (Papaspiliopoulos, Roberts and Sköld, 2007). A coordinate
    with a heavy tail is *stretched* by a hyperbolic sine, which makes the tail exponential.
    """

    def __init__(
        self, declared: Mapping[str, Parameter], values: Parameters, priors: Mapping[str, GeneralPrior]
    ) -> None:
        self.declared, self._values, self.priors = declared, values, priors
        self.charts = {
            name: chart_of(declared[name], values[name], priors[name]) for name in top_down(declared, priors)
        }
        ends = pairwise(accumulate((len(chart.logarithmic) for chart in self.charts.values()), initial=0))
        self.spans = {name: slice(*own) for name, own in zip(self.charts, ends, strict=True) if own[1] > own[0]}
        self._names = np.array([name for name, chart in self.charts.items() for _ in chart.logarithmic], dtype=str)
        self._logarithmic = np.concatenate([np.zeros(0, bool), *(chart.logarithmic for chart in self.charts.values())])
        self.hierarchical = [name for name in self.spans if _is_standardised(declared[name], priors[name])]
        self.pulls: Floats | None = None  # (2, coordinates): the precisions, and those times the means
        self.stretches: tuple[Ints, Floats, Floats] | None = None  # places in a point, centres and scales
        self.active = np.ones(len(self._names), dtype=bool)
        self._origin = self.point(values)

    @property
    def names(self) -> np.ndarray:
        """The parameter of each active coordinate."""
        return self._names[self.active]

    @property
    def logarithmic(self) -> Flags:
        flags = self._logarithmic[self.active]
        flags[self.stretches[0] if self.stretches else []] = True
        return flags

    def sets(self, points: Floats) -> tuple[Parameters, Floats]:
        """Return the values, and the log Jacobians, which are -inf where the values cannot be represented."""
        count, whole = len(points), np.tile(self._origin, (len(points), 1))
        whole[:, self.active], logs = points, np.zeros(count)
        if self.stretches:
            places, centres, scales = self.stretches
            whole[:, np.flatnonzero(self.active)[places]] = centres + scales * np.sinh(points[:, places])
            logs += np.log(scales * np.cosh(points[:, places])).sum(axis=1)
        sets = {name: np.broadcast_to(value, (count, *np.shape(value))) for name, value in self._values.items()}
        for name, span in self.spans.items():
            if name in self.hierarchical and self.pulls is not None:
                centre, scale = self._conditional(name, sets)
                whole[:, span], logs = centre + scale * whole[:, span], logs + np.log(scale).sum(axis=1)
            sets[name], own = self.charts[name].values(whole[:, span])
            logs = logs + own
        valid = (np.abs(whole) < np.where(self._logarithmic, _FARTHEST, 1e150)).all(axis=1) & np.isfinite(logs)
        return with_derived(self.declared, sets, count), np.where(valid, logs, -np.inf)

    def point(self, values: Parameters) -> Floats:
        point, sets = np.zeros(len(self._names)), {name: np.asarray(value)[None] for name, value in values.items()}
        for name, span in self.spans.items():
            point[span] = self.charts[name].point(values[name])
            if name in self.hierarchical and self.pulls is not None:
                centre, scale = self._conditional(name, sets)
                point[span] = (point[span] - centre[0]) / scale[0]
        point = point[self.active]
        if self.stretches:
            places, centres, scales = self.stretches
            point[places] = np.arcsinh((point[places] - centres) / scales)
        return point

    def values(self, point: Floats) -> Parameters:
        return {name: np.array(own[0]) for name, own in self.sets(point[None])[0].items()}

    def entries(self, flags: Flags) -> dict[str, Flags]:
        """Flag the entries of each parameter that has any of these coordinates, among all of them."""
        spans = ((name, flags[span]) for name, span in self.spans.items())
        return {name: np.append(own, False)[self.charts[name].ids] for name, own in spans if own.any()}

    def labels(self, flags: Flags) -> list[str]:
        """Name the entries of some active coordinates, or their parameter if it has no others."""
        whole, found = np.zeros(len(self._names), dtype=bool), []
        whole[self.active] = flags
        for name, own in self.entries(whole).items():
            every = whole[self.spans[name]].all()
            found += [name] if every else [entry_label(self.declared[name], tuple(at)) for at in np.argwhere(own)]
        return found

    def _conditional(self, name: str, sets: Parameters) -> tuple[Floats, Floats]:
        assert self.pulls is not None
        prior, count, (precision, pull) = self.priors[name], count_of(sets), self.pulls[:, self.spans[name]]
        sets, first = with_derived(self.declared, sets, count), self.charts[name].first
        arguments = (sets[a] if isinstance(a, str) else a[None] for a in prior.arguments)
        mean, variance = _MOMENTS[prior.family](*(own.reshape(len(own), -1)[:, first] for own in arguments))
        share = np.broadcast_to(1 / (1 + precision * variance), (count, len(first)))
        return share * (mean + variance * pull), np.sqrt(share * variance)


def _is_standardised(parameter: Parameter, prior: GeneralPrior) -> bool:
    if not hyperparameters(parameter) or parameter.ordered or is_covariance(parameter) or prior.power != 1:
        return False
    if prior.family in ("Normal", "StudentT"):
        return parameter.kind is Kind.COEFFICIENT and not prior.half
    return prior.family in _MOMENTS and (prior.family.startswith("Beta") or not parameter.kind.is_probability)
