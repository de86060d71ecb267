"""The lines that draw a parameter which has no value."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Prior, Structure
from bndsl_compiler.sampling.generator.text import array, call, indented, string


def prior_lines(parameter: Parameter, value: Floats) -> list[str]:
    """Sets `values[name]` from the written prior or a vague one, and keeps the entries that are known."""
    name = string(parameter.name)
    own = parameter.shape[len(parameter.indexes) :]
    shape = own if parameter.tied else parameter.shape
    covariance = parameter.kind is Kind.VARIANCE and len(own) == 2
    known = np.where(np.isnan(value) if np.isnan(value).any() else parameter.free, np.nan, value)
    if parameter.anchored is not None:
        known = np.where(parameter.anchored & np.isnan(known), 0, known)

    # With any entry known, only unknown variances can be drawn freely and leave a covariance.
    full = covariance and parameter.structure is Structure.FULL and bool(np.isnan(known).all())
    prior = parameter.prior or _vague_prior(parameter, full)
    arguments = [values[(0,) * len(parameter.indexes)] if parameter.tied else values for values in prior.arguments]
    separate = covariance and prior.family != "InvWishart"
    if separate:
        count = 1 if parameter.structure is Structure.SPHERICAL else own[0]
        arguments, shape = [np.diagonal(a, axis1=-2, axis2=-1)[..., :count] for a in arguments], (*shape[:-2], count)

    lines = [call("drawn = numpyro.sample", name, _distribution(prior.family, arguments, shape))]
    if separate:
        lines.append(f"drawn = drawn[..., None] * jnp.eye({own[0]})")
    elif covariance and parameter.structure is not Structure.FULL:
        kept = "drawn[..., :1, :1]" if parameter.structure is Structure.SPHERICAL else "drawn"
        lines.append(f"drawn = {kept} * jnp.eye({own[0]})")
    if prior.family == "InvGamma" and parameter.kind is Kind.DEVIATION:
        lines.append("drawn = jnp.sqrt(drawn)")
    if parameter.tied:
        lines.append(f"drawn = jnp.broadcast_to(drawn, {parameter.shape})")
    if not np.isnan(known).all():
        lines.append(f"known = {array(known)}")
        chances = parameter.kind is Kind.PROBABILITIES
        lines.append(
            "drawn = " + ("fill_chances(known, drawn)" if chances else "jnp.where(jnp.isnan(known), drawn, known)")
        )
    return [f"if values.get({name}) is None:", *indented([*lines, f"values[{name}] = drawn"])]


def _vague_prior(parameter: Parameter, full: bool) -> Prior:
    ones = np.ones(parameter.shape)
    if full:
        size = parameter.shape[-1]
        return Prior("InvWishart", ((size + 1) * ones[..., 0, 0], ones * np.eye(size)))
    match parameter.kind:
        case Kind.PROBABILITIES:
            return Prior("Dirichlet", (ones,))
        case Kind.CHANCE:
            return Prior("Beta", (ones, ones))
        case Kind.COEFFICIENT:
            return Prior("Cauchy", (0 * ones, 10 * ones))
    return Prior("LogNormal", (0 * ones, 5 * ones))


def _distribution(family: str, arguments: list[Floats], shape: tuple[int, ...]) -> str:
    texts = [f"jnp.full({a.shape}, {array(a.flat[0])})" if a.ndim and np.ptp(a) == 0 else array(a) for a in arguments]
    if family == "N":
        texts[1] = f"jnp.sqrt({texts[1]})"
    function = {"N": "Normal", "InvGamma": "InverseGamma", "InvWishart": "InverseWishart"}.get(family, family)
    return call(f"dist.{function}", *texts) + (".to_event()" if shape else "")
