"""Writes the lines that sample a parameter which has no value, from its written prior or else from the default one.

Only the unknown numbers are sampled, since under a flat prior any other would drift without bound. Where they are
fewer than the parameter's entries, their site is `name.free`, and the site `name` is deterministic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import assert_never

import numpy as np
from numpy.typing import ArrayLike

from bndsl_compiler.ir.parameters import Flags, Floats, GeneralPrior, Kind, Parameter, Prior, Structure
from bndsl_compiler.ir.priors import is_covariance, is_full_covariance, support, variance_prior
from bndsl_compiler.sampling.generator.text import array, call, indented, numbers, string

_DISTRIBUTIONS = {"N": "Normal", "InvGamma": "InverseGamma", "InvWishart": "InverseWishart"}
# The other families, in terms of their arguments in order.
_FORMS = {
    "Normal": "Normal({0}, jnp.sqrt({1}))",
    "HalfNormal": "HalfNormal(jnp.sqrt({1}))",
    "StudentT": "StudentT({0}, {1}, {2})",
    "HalfStudentT": "FoldedDistribution(dist.StudentT({0}, 0.0, {2}))",
    "Cauchy": "Cauchy({1}, {2})",
    "HalfCauchy": "HalfCauchy({2})",
    "LogNormal": "LogNormal({0}, jnp.sqrt({1}))",
    "Gamma": "Gamma({0}, {0} / {1})",
    "GammaByRate": "Gamma({0}, {1})",
    "Exponential": "Exponential(1 / {0})",
    "ExponentialByRate": "Exponential({0})",
    "Weibull": "Weibull({1}, {0})",
    "Beta": "Beta({0}, {1})",
    "BetaByMean": "BetaProportion({0}, {1})",
    "Uniform": "Uniform({0}, {1})",
    "InvGamma": "InverseGamma({0}, {1})",
    "Dirichlet": "Dirichlet({0})",
    "InvWishart": "InverseWishart({0}, {1})",
}


def prior_lines(parameter: Parameter, value: Floats, new_site: Callable[[str], str]) -> list[str]:
    """Return lines that set `values[name]`, keeping its known entries. `new_site` makes a unique site name."""
    known = np.where(np.isnan(value) if np.isnan(value).any() else parameter.free, np.nan, value)
    if parameter.anchored is not None:
        known = np.where(parameter.anchored & np.isnan(known), 0, known)
    draw = _Draw(replace(parameter, free=np.isnan(known)), known, new_site)
    lines = draw.lines()
    if parameter.ordered and not draw.in_order:
        rising = f"(jnp.diff(values[{string(parameter.name)}]) >= 0).all()"
        lines.append(call("numpyro.factor", draw.site("order"), f"jnp.where({rising}, 0.0, -np.inf)"))
    return [f"if values.get({string(parameter.name)}) is None:", *indented(lines)]


@dataclass(frozen=True, eq=False)
class _Draw:
    parameter: Parameter  # free where it is unknown
    known: Floats  # NaN elsewhere
    new_site: Callable[[str], str]

    def lines(self) -> list[str]:
        name = self.parameter.name
        target = f"values[{string(name)}] = "
        if not self._unknown.any() and not self._correlated:
            return [target + array(np.nan_to_num(self.known))]
        if (prior := self.parameter.general_prior) and prior.eta is not None and self._whole_matrices:
            lines = [*self._by_correlations(prior), *self._completion()]
            return [*lines, f"{target}numpyro.deterministic({string(name)}, drawn)"]
        if not (steps := self._completion()):
            return [*self._prior(), f"{target}numpyro.sample({string(name)}, prior)"]
        lines = ["drawn = jnp.zeros(0)"]  # only entries off the diagonal are unknown
        if self._unknown.any():
            lines = [*self._prior(), f"drawn = numpyro.sample({self.site('free')}, prior)"]
        return [*lines, *steps, f"{target}numpyro.deterministic({string(name)}, drawn)"]

    def site(self, part: str) -> str:
        return string(self.new_site(f"{self.parameter.name}.{part}"))

    @property
    def in_order(self) -> bool:
        """Whether the site itself keeps the values in rising order. Otherwise a factor must."""
        kind = self.parameter.kind
        plain = not kind.is_probability and not (kind.is_variance and self.parameter.own_axes)
        if prior := self.parameter.general_prior:
            plain &= prior.family != "Uniform" and support(self.parameter, prior)[1] == np.inf
        return self.parameter.ordered and plain and bool(self._unknown.ndim and self._unknown.all())

    @cached_property
    def _whole_matrices(self) -> bool:
        return is_full_covariance(self.parameter)

    @property
    def _by_diagonal(self) -> bool:
        return self.parameter.kind is Kind.VARIANCE and len(self.parameter.own_axes) == 2 and not self._whole_matrices

    @property
    def _spherical(self) -> bool:
        return self.parameter.structure is Structure.SPHERICAL and bool(self.parameter.own_axes)

    @cached_property
    def _correlated(self) -> bool:
        """Whether it is a covariance that is partly known and need not be diagonal."""
        full = self._by_diagonal and self.parameter.structure is Structure.FULL
        return full and bool(self._one(self.known)[..., ~np.eye(self.known.shape[-1], dtype=bool)].any())

    def _one(self, values: ArrayLike) -> np.ndarray:
        """Return the values at the first index if the parameter is tied, and otherwise all of them."""
        return np.asarray(np.asarray(values)[(0,) * len(self.parameter.indexes) * self.parameter.tied])

    def _distinct(self, values: ArrayLike) -> np.ndarray:
        """Return the values without the entries that a tie or a structure determines."""
        one = self._one(values)
        one = one.diagonal(axis1=-2, axis2=-1) if self._by_diagonal else one
        return one[..., :1] if self._spherical else one

    @cached_property
    def _unknown(self) -> Flags:
        return self._distinct(self.parameter.free)

    def _sampled(self, values: ArrayLike) -> np.ndarray:
        """Return the part of an array, in the shape of the parameter or its indexes, that the site samples."""
        distinct, unknown = self._distinct(values), self._unknown
        if unknown.all() or self.parameter.kind is Kind.PROBABILITIES:
            return distinct
        return distinct[unknown.all(axis=(-2, -1)) if self._whole_matrices else unknown]

    def _prior(self) -> list[str]:
        """Return the lines that set `prior`. By default, everything but a variance has a flat prior."""
        parameter, ones = self.parameter, np.ones(self.parameter.shape)
        general, power = parameter.general_prior, 2.0 if parameter.kind is Kind.STD else 1.0
        if parameter.has_prior and self._correlated:
            lines = [f"prior = {self._improper('positive')}"]  # `_completion` adds the written density
        elif general:
            lines, power = [f"prior = {self._general(general, self._sampled)}"], general.power
        elif parameter.prior:
            lines = [f"prior = {self._written(parameter.prior)}"]
        else:
            lines = self._default_prior()
        if power != 1:
            lines.append(f"prior = dist.TransformedDistribution(prior, dist.transforms.PowerTransform({1 / power}))")
        if self.in_order:
            low = support(parameter, general or GeneralPrior("Flat", ()))[0]
            lines.append(f"prior = Ordered(prior{', positive=True' * (low == 0)})")
        if self._sampled(ones).ndim > self.in_order:
            lines.append("prior = prior.to_event()")
        return lines

    def _general(self, prior: GeneralPrior, chosen: Callable[[ArrayLike], np.ndarray]) -> str:
        """Return the distribution of the `chosen` part of an array in the parameter's shape."""
        parameter, family, (low, high) = self.parameter, prior.family, support(self.parameter, prior)
        if family in ("", "Flat"):
            if parameter.kind is Kind.PROBABILITY:
                return call("dist.Uniform", "0.0", _compact(chosen(np.ones(parameter.shape))))
            range_ = (
                "positive_definite" if self._whole_matrices and prior.eta is None else "real" if low else "positive"
            )
            return self._improper(range_, shape=chosen(self.known).shape)
        texts = []
        for own in prior.arguments:
            shape = parameter.shape[:-1] if is_covariance(parameter) and family != "InvWishart" else parameter.shape
            places = np.arange(np.prod(shape, dtype=int)).reshape(shape) if isinstance(own, str) else own
            places = chosen(places if shape == parameter.shape else places[..., None] + np.zeros(shape[-1], int))
            value = f"values[{string(own)}]" if isinstance(own, str) else _compact(places)
            whole = not isinstance(own, str) or places.shape == shape
            texts.append(value if whole else f"jnp.take({value}, np.array({places.tolist()}))")

        def is_always(place: int, number: float) -> bool:
            return not isinstance(own := prior.arguments[place], str) and bool((own == number).all())

        cut = low == 0 if family in ("Normal", "StudentT") else high == 1 and not family.startswith(("Beta", "Dir"))
        is_half = cut and high > 1 and is_always(-2, 0)
        if family == "Uniform" and low == 0:
            texts, cut = [f"jnp.clip({text}, 0, {numbers(high) if high == 1 else None})" for text in texts], False
        family = "Cauchy" if family == "StudentT" and is_always(0, 1) else family
        text = "dist." + _FORMS["Half" * is_half + family].format(*texts)
        return call("Truncated", text, *["1.0"] * (high == 1)) if cut and not is_half else text

    def _by_correlations(self, prior: GeneralPrior) -> list[str]:
        """Return the lines that sample whole covariances as standard deviations and correlations."""
        assert prior.eta is not None
        size = self.parameter.shape[-1]
        density = self._general(prior, lambda values: self._sampled(values).diagonal(axis1=-2, axis2=-1))
        eta = self._sampled(prior.eta[..., None, None] + np.zeros((size, size)))[..., 0, 0]
        site = self.site("deviations" if prior.power == 0.5 else "variances")
        return [
            f"prior = {density}.to_event()",
            f"deviations = numpyro.sample({site}, prior){' ** 0.5' * (prior.power == 1)}",
            f"prior = dist.LKJCholesky({size}, {_compact(eta)}).to_event()",
            f"drawn = deviations[..., None] * numpyro.sample({self.site('correlations')}, prior)",
            "drawn = drawn @ drawn.mT",
        ]

    def _default_prior(self) -> list[str]:
        ones = np.ones(self.parameter.shape)
        match kind := self.parameter.kind:
            case Kind.PROBABILITIES:
                return [f"prior = {self._written(Prior('Dirichlet', (ones,)))}"]
            case Kind.PROBABILITY:
                return [f"prior = {self._written(Prior('Beta', (ones, ones)))}"]
            case Kind.COEFFICIENT:
                return [f"prior = {self._improper('real')}"]
            case Kind.POSITIVE:
                return [f"prior = {self._improper('positive')}"]
            case Kind.VARIANCE | Kind.STD:
                return self._default_variance()
            case _:
                assert_never(kind)

    def _written(self, prior: Prior) -> str:
        if prior.family == "InvWishart" and self._by_diagonal:
            prior = self._on_diagonal(prior)
        texts = [_compact(self._sampled(argument)) for argument in prior.arguments]
        if prior.family == "N":
            texts[1] = f"jnp.sqrt({texts[1]})"
        return call(f"dist.{_DISTRIBUTIONS.get(prior.family, prior.family)}", *texts)

    def _on_diagonal(self, prior: Prior) -> Prior:
        """The density of an inverse Wishart over diagonal or spherical matrices is that of inverse gammas."""
        df, scale = prior.arguments
        power = np.broadcast_to((df[..., None, None] + scale.shape[-1] + 1) / 2, scale.shape)
        if self._spherical:
            power, scale = (np.trace(a, axis1=-2, axis2=-1)[..., None, None] + 0 * a for a in (power, scale))
        return Prior("InvGamma", (power - 1, scale / 2))

    def _default_variance(self) -> list[str]:
        """Return a prior that is worth one row at the learned value if the caller supplies it, and otherwise none."""
        name, shape = string(self.parameter.name), self.parameter.shape
        one_row, no_rows = (variance_prior(self.parameter, np.ones(shape), rows) for rows in (1, 0))
        places = self._sampled(np.arange(self.known.size).reshape(shape))
        learned = f"np.asarray(learned[{name}])"
        if places.shape != shape:
            learned = f"np.take(learned[{name}], {places.tolist()})"
        learned += " ** 2" if self.parameter.kind is Kind.STD else ""
        first, scale = (numbers(argument.flat[0]) for argument in one_row.arguments)
        if self._whole_matrices:
            improper = self._improper("positive_definite", -(no_rows.arguments[0].flat[0] + shape[-1] + 1) / 2)
        else:
            improper = self._improper("positive", -(no_rows.arguments[0].flat[0] + 1))
        proper = call(f"dist.{_DISTRIBUTIONS[one_row.family]}", first, f"{scale} * {learned}")
        return [f"if {name} in learned:", *indented([f"prior = {proper}"]), "else:", *indented([f"prior = {improper}"])]

    def _improper(self, constraint: str, power: float = 0, shape: tuple[int, ...] | None = None) -> str:
        shape = self._sampled(self.known).shape if shape is None else shape
        arguments = string(self.parameter.name), f"dist.constraints.{constraint}", str(shape)
        return call("Improper", *arguments, "given", *([f"power={numbers(power)}"] if power else []))

    def _completion(self) -> list[str]:
        """Return the lines that build the whole parameter from the sampled numbers."""
        parameter, lines = self.parameter, []
        if not self._unknown.all():
            fill = "fill_probs" if parameter.kind is Kind.PROBABILITIES else "fill"
            lines.append(call(f"drawn = {fill}", f"np.array({numbers(self._distinct(self.known))})", "drawn"))
        if self._correlated:
            known = f"np.array({numbers(self._one(self.known))})"
            lines.append(call("drawn = fill_covariances", self.site("correlations"), known, "drawn"))
            if parameter.prior:
                moving = self._one(parameter.free).any(axis=(-2, -1))
                density = call("dist.InverseWishart", *(array(self._one(a)[moving]) for a in parameter.prior.arguments))
                matrices = f"drawn[np.array({moving.tolist()})]"
                lines.append(call("numpyro.factor", self.site("prior"), f"{density}.log_prob({matrices}).sum()"))
        elif self._by_diagonal:
            lines.append(f"drawn = drawn[..., None] * jnp.eye({parameter.shape[-1]})")
        if parameter.tied or (self._spherical and not self._by_diagonal):
            lines.append(f"drawn = jnp.broadcast_to(drawn, {parameter.shape})")
        return lines


def _compact(values: Floats) -> str:
    if values.ndim and np.ptp(values) == 0:
        return f"jnp.full({values.shape}, {array(values.flat[0])})"
    return array(values)
