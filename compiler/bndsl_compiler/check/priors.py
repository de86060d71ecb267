"""Checks the prior of a parameter against its kind."""

from __future__ import annotations

from collections.abc import Container
from typing import assert_never

import numpy as np

from bndsl_compiler.check.diagnostics import quoted
from bndsl_compiler.check.ranges import covariance, positive
from bndsl_compiler.check.shapes import KIND_NAMES
from bndsl_compiler.check.signatures import gaussian_arguments
from bndsl_compiler.check.values import ValueReader, nested_sizes
from bndsl_compiler.ir.parameters import Floats, Kind, Parameter, Prior, Structure
from bndsl_grammar import syntax
from bndsl_grammar.diagnostics import counted, error

_FORMS = {
    "Dirichlet": ("alpha",),
    "Beta": ("a", "b"),
    "N": ("mean", "variance"),
    "InvGamma": ("a", "b"),
    "InvWishart": ("df", "scale"),
}


def check_prior(statement: syntax.Prior, parameter: Parameter, unordered: Container[str]) -> Prior:
    call, family = _call(statement.value, parameter)
    what = f"the prior of `{parameter.name}`"
    reader = ValueReader(what, parameter.indexes, parameter.own_axes, positive, unordered, entrywise=True)
    if family == "N":
        mean, spread, is_std = gaussian_arguments(call)
        with np.errstate(over="ignore"):
            variance = reader.read(spread) ** (2 if is_std else 1)
        if not np.isfinite(variance).all() or not variance.all():
            raise error(f"the variance of {what} is out of range", spread.span, "Write a less extreme number.")
        return Prior(family, (reader._replace(rule=None).read(mean), np.asarray(variance)), statement.span)
    if call.keywords or len(call.arguments) != len(_FORMS[family]):
        message = f"`{family}` takes {counted(len(_FORMS[family]), 'argument')}, without names"
        raise error(message, call.span, f"Write {_form(family)}.")
    if family == "Dirichlet":
        return Prior(family, (_read_for_every_index(reader, call.arguments[0]),), statement.span)
    if family != "InvWishart":
        return Prior(family, tuple(map(reader.read, call.arguments)), statement.span)
    df = reader._replace(own_axes=()).read(call.arguments[0])
    if not parameter.own_axes:  # in one dimension it is an inverse gamma
        return Prior("InvGamma", (np.asarray(df / 2), np.asarray(reader.read(call.arguments[1]) / 2)), statement.span)
    if (df <= (least := parameter.shape[-1] - 1)).any():
        message = f"`df` must be above {least} for a covariance of {least + 1} components"
        raise error(message, call.arguments[0].span, f"Write {least + 3} for a weak prior.")
    scale = _read_for_every_index(reader._replace(rule=_scale_matrix, entrywise=False), call.arguments[1])
    return Prior(family, (df, scale), statement.span)


def _call(node: syntax.Expression, parameter: Parameter) -> tuple[syntax.Call, str]:
    families = _families(parameter)
    if isinstance(node, syntax.Call):
        family = "N" if node.function.text == "Normal" else node.function.text
        if family in families:
            return node, family
        node = node.function
    kind = "a full covariance" if families == ("InvWishart",) else KIND_NAMES[parameter.kind]
    hint = f"Write {' or '.join(map(_form, families))}."
    if not families:
        hint = _on_the_log(parameter)
    raise error(f"{quoted(node.span)} is not a prior for `{parameter.name}`, which is {kind}", node.span, hint)


def _on_the_log(parameter: Parameter) -> str:
    name, variables = parameter.name, ", ".join(axis.variable for axis in parameter.indexes)
    index = f"[{variables}]" if variables else ""
    line = f"{name}{index} := exp(log_{name}{index})"
    return f"Put the prior on its log: add `{line}`, and write `prior log_{name} ~ N(0, 1)`."


def _families(parameter: Parameter) -> tuple[str, ...]:
    match parameter.kind:
        case Kind.PROBABILITIES:
            return ("Dirichlet",)
        case Kind.PROBABILITY:
            return ("Beta",)
        case Kind.COEFFICIENT:
            return ("N",)
        case Kind.STD:
            return ("InvGamma",)
        case Kind.VARIANCE:
            full = parameter.own_axes and parameter.structure is Structure.FULL
            return ("InvWishart",) if full else ("InvGamma", "InvWishart")
        case Kind.POSITIVE:
            return ()
        case _:
            assert_never(parameter.kind)


def _form(family: str) -> str:
    return f"`{family}({', '.join(_FORMS[family])})`"


def _read_for_every_index(reader: ValueReader, node: syntax.Expression) -> Floats:
    """Read a value, repeating a single row or matrix for every state of the indexes."""
    if len(nested_sizes(node)) != len(reader.own_axes):
        return reader.read(node)
    shape = [len(axis.labels) for axis in reader.indexes + reader.own_axes]
    return np.broadcast_to(reader._replace(indexes=()).read(node), shape).copy()


def _scale_matrix(matrix: Floats, node: syntax.Expression, what: str) -> Floats:
    positive(matrix.diagonal(), node, f"the diagonal of {what}")
    return covariance(matrix, node, what)
