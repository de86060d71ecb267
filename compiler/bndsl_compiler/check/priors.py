"""Checks the prior of a parameter against its kind."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.check.constants import OF_ANGLES, PI
from bndsl_compiler.check.diagnostics import already_reported, quoted
from bndsl_compiler.check.naming import spread_named
from bndsl_compiler.check.ranges import covariance, positive
from bndsl_compiler.check.shapes import KIND_NAMES
from bndsl_compiler.check.signatures import gaussian_arguments, matched_arguments
from bndsl_compiler.check.spelling import SpellChecker
from bndsl_compiler.check.values import ValueReader, nested_sizes
from bndsl_compiler.ir.distributions import FAMILIES
from bndsl_compiler.ir.parameters import Floats, GeneralPrior, Kind, Parameter, Prior
from bndsl_compiler.ir.priors import (
    PRIOR_WORDS,
    bounds,
    has_correlations,
    is_covariance,
    is_full_covariance,
    is_unstructured,
)
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import counted, error

_FORMS = {
    "Dirichlet": ("alpha",),
    "InvGamma": ("a", "b"),
    "InvWishart": ("df", "scale"),
    "HalfNormal": ("sd",),
    "HalfCauchy": ("scale",),
    "Cauchy": ("location", "scale"),
    "LKJ": ("eta",),
    "Flat": (),
}
# The family that each is a case of, and the arguments that come before the written ones.
_CASES = {"HalfNormal": ("Normal", (0.0,)), "HalfCauchy": ("StudentT", (1.0, 0.0)), "Cauchy": ("StudentT", (1.0,))}
_KINDS = {"sd": Kind.STD, "location": Kind.COEFFICIENT}
_CONJUGATE = {
    "Normal": (Kind.COEFFICIENT,),
    "Beta": (Kind.PROBABILITY,),
    "Dirichlet": (Kind.PROBABILITIES,),
    "InvGamma": (Kind.VARIANCE, Kind.STD),
    "InvWishart": (Kind.VARIANCE,),
}


class Written(NamedTuple):
    """A prior's call, with the kind of each argument. One that is a `Kind.STD` is squared."""

    call: syntax.Call
    family: str
    arguments: list[tuple[syntax.Expression, Kind]]


def written_prior(node: syntax.Expression) -> Written:
    if not isinstance(node, syntax.Call) or node.function.text not in PRIOR_WORDS:
        name = node.function if isinstance(node, syntax.Call) else node
        hint = "Write a distribution of numbers, such as `N(0, sd = 5)`, `HalfCauchy(1)` or `Flat()`."
        if isinstance(name, syntax.Name) and name.text in PRIOR_WORDS:
            hint = f"Add its brackets: `{name.text}({'…' * (name.text != 'Flat')})`."
        elif isinstance(name, syntax.Name):
            hint = SpellChecker(PRIOR_WORDS).suggest(name.text, hint)
        raise error(f"{quoted(name.span)} is not a prior", name.span, hint)
    word = node.function.text
    if word in ("N", "Normal", "LogNormal"):
        mean, spread, is_std = gaussian_arguments(node)
        if not node.keywords and isinstance(spread, syntax.Name) and (meant := spread_named(spread.text)):
            message = f"the second argument of `N` is a variance, but `{spread.text}` is named like a {meant}"
            hint = f"Write `sd = {spread.text}` for a standard deviation, or `var = {spread.text}` for a variance."
            raise error(message, spread.span, hint)
        arguments = [(mean, Kind.COEFFICIENT), (spread, Kind.STD if is_std else Kind.VARIANCE)]
        return Written(node, "Normal" if word == "N" else word, arguments)
    if word not in _FORMS:
        family, nodes = matched_arguments(node)
        return Written(
            node, family, [(n, s.constraint) for n, s in zip(nodes, FAMILIES[family].arguments, strict=True)]
        )
    names = _FORMS[word]
    named = {item.left.span.text: item.right for item in node.keywords}
    rest = names[len(node.arguments) :]
    if len(node.arguments) + len(node.keywords) != len(names) or named.keys() != set(rest):
        hint = f"Write `{word}({', '.join(names)})`."
        raise error(f"`{word}` takes {counted(len(names), 'argument')}", node.span, hint)
    nodes = [*node.arguments, *(named[name] for name in rest)]
    return Written(node, word, [(n, _KINDS.get(name, Kind.POSITIVE)) for n, name in zip(nodes, names, strict=True)])


def reads_parameters(node: syntax.Expression) -> bool:
    parts = list(syntax.walk(node))
    labels = {id(part.parts[0]) for part in parts if isinstance(part, syntax.Call | syntax.Entry)}
    angles = any(isinstance(part, syntax.Call) and part.function.text in OF_ANGLES for part in parts)
    names = (part for part in parts if isinstance(part, syntax.Name) and id(part) not in labels)
    return any(not (angles and name.text in PI) for name in names)


def with_prior(
    statement: syntax.Prior,
    parameter: Parameter,
    unordered: Container[str],
    derived: Mapping[tuple[str, int], str],
    is_hyperparameter: bool,
) -> Parameter:
    """Return the parameter with this prior. `derived` holds the arguments that read parameters, by their place."""
    written = written_prior(statement.value)
    _check_fits(written, parameter)
    family, what = written.family, f"the prior of `{parameter.name}`"
    by_name = any(reads_parameters(node) for node, _ in written.arguments)
    conjugate = parameter.kind in _CONJUGATE.get(family, ()) and not (by_name or is_hyperparameter)
    conjugate |= family == "InvWishart" and bool(parameter.own_axes) and not is_full_covariance(parameter)
    conjugate &= family != "InvGamma" or not (parameter.general_prior or is_unstructured(parameter))
    own_axes = parameter.own_axes
    if family == "LKJ" or (is_covariance(parameter) and family != "InvWishart" and not conjugate):
        own_axes = own_axes[: int(family != "LKJ")]
    reader = ValueReader(what, parameter.indexes, own_axes, positive, unordered, entrywise=True)
    arguments: list[Floats | str] = []
    for place, (node, kind) in enumerate(written.arguments):
        if not reads_parameters(node):
            arguments.append(_numbers(reader, node, kind, family, place))
        elif name := derived.get((parameter.name, node.span.start)):
            arguments.append(name)
        else:
            raise already_reported()
    if family == "InvWishart" and not own_axes:  # in one dimension it is an inverse gamma
        family, arguments = "InvGamma", [a if isinstance(a, str) else np.asarray(a / 2) for a in arguments]
    numbers = [argument for argument in arguments if not isinstance(argument, str)]
    if family == "InvWishart" and (numbers[0] <= (least := parameter.shape[-1] - 1)).any():
        message = f"`df` must be above {least} for a covariance of {least + 1} components"
        raise error(message, written.call.arguments[0].span, f"Write {least + 3} for a weak prior.")
    if conjugate:
        return replace(parameter, prior=Prior("N" if family == "Normal" else family, tuple(numbers), statement.span))
    text, earlier = written.call.span.text, parameter.general_prior
    if family == "LKJ":
        prior = replace(earlier or GeneralPrior("", (), 0.5, span=statement.span), eta=numbers[0])
    else:
        family, first = _CASES.get(family, (family, ()))
        if family == "Flat" and parameter.kind is Kind.PROBABILITIES:
            family, first = "Dirichlet", (1.0,)
        shape = tuple(len(axis.labels) for axis in parameter.indexes + own_axes)
        on_deviations = bool(earlier) or (has_correlations(parameter) and family not in ("InvWishart", "Flat"))
        power = 0.5 if on_deviations else 1.0
        prior = GeneralPrior(
            family,
            (*(np.full(shape, number) for number in first), *arguments),
            power=(2.0 if parameter.kind is Kind.STD else 1.0) if family == "InvGamma" else power,
            half=written.family.startswith("Half"),
            eta=earlier.eta if earlier else None,
            span=statement.span,
        )
        if on_deviations and not earlier:
            prior = replace(prior, eta=np.ones(shape[:-1]))
        _check_support(parameter, prior, written.call)
    return replace(parameter, general_prior=replace(prior, text=f"{earlier.text} and {text}" if earlier else text))


def completes(one: syntax.Prior, other: syntax.Prior) -> bool:
    """Return whether one is on a covariance's correlations, and the other on its standard deviations."""
    words = [line.value.function.text if isinstance(line.value, syntax.Call) else "" for line in (one, other)]
    return words.count("LKJ") == 1 and "InvWishart" not in words


def _check_fits(written: Written, parameter: Parameter) -> None:
    family, kind, name = written.family, KIND_NAMES[parameter.kind], parameter.name
    whole = is_full_covariance(parameter) or (is_unstructured(parameter) and not parameter.any_free)
    hint = ""
    if parameter.kind is Kind.PROBABILITIES:
        hint = "" if family in ("Dirichlet", "Flat") else "Write `Dirichlet(alpha)`."
    elif family == "InvWishart" and parameter.kind is Kind.VARIANCE:
        if parameter.own_axes and not whole and any(reads_parameters(node) for node, _ in written.arguments):
            kind, hint = "not learned in every entry", "Write its scale in numbers."
    elif family == "InvGamma" and is_unstructured(parameter) and not parameter.general_prior:
        kind, hint = "a full covariance", f"Write `InvWishart(df, scale)`, or add `prior {name} ~ LKJ(1)`."
    elif family == "LKJ" and is_covariance(parameter):
        kind, hint = "not learned in every entry", "" if whole else "Remove its constraint, or this prior."
    elif family in ("Dirichlet", "InvWishart", "LKJ"):
        hint = "Write a distribution of single numbers, such as `N(mean, variance)` or `Gamma(shape = 2, rate = 1)`."
    elif has_correlations(parameter) and not whole and family != "Flat":
        kind, hint = "a covariance that is partly known", "Write `InvWishart(df, scale)`."
    if hint:
        span = written.call.function.span
        raise error(f"{quoted(span)} is not a prior for `{name}`, which is {kind}", span, hint)


def _check_support(parameter: Parameter, prior: GeneralPrior, call: syntax.Call) -> None:
    low, high = bounds(parameter, prior)
    if (low >= high).any():
        message = f"the prior of `{parameter.name}` leaves it no range of values"
        hint = f"`low` must be below `high`, and they must allow {KIND_NAMES[parameter.kind]}."
        raise error(message, call.span, hint)


def _numbers(reader: ValueReader, node: syntax.Expression, kind: Kind, family: str, place: int) -> Floats:
    if family == "InvWishart" and reader.own_axes:
        if not place:
            return reader._replace(own_axes=()).read(node)
        return _read_for_every_index(reader._replace(rule=_scale_matrix, entrywise=False), node)
    if family == "Dirichlet":
        return _read_for_every_index(reader, node)
    values = reader._replace(rule=None if kind is Kind.COEFFICIENT else positive).read(node)
    if kind is Kind.PROBABILITY and (values >= 1).any():
        raise error(f"the mean of {reader.what} must be below 1", node.span, "Write a number between 0 and 1.")
    if kind is Kind.STD:
        with np.errstate(over="ignore"):
            values = np.asarray(values**2)
        if not np.isfinite(values).all() or not values.all():
            raise error(f"the variance of {reader.what} is out of range", node.span, "Write a less extreme number.")
    return values


def _read_for_every_index(reader: ValueReader, node: syntax.Expression) -> Floats:
    """Read a value, repeating a single row or matrix for every state of the indexes."""
    if len(nested_sizes(node)) != len(reader.own_axes):
        return reader.read(node)
    shape = [len(axis.labels) for axis in reader.indexes + reader.own_axes]
    return np.broadcast_to(reader._replace(indexes=()).read(node), shape).copy()


def _scale_matrix(matrix: Floats, node: syntax.Expression, what: str) -> Floats:
    positive(matrix.diagonal(), node, f"the diagonal of {what}")
    return covariance(matrix, node, what)
