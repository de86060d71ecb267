"""Iterates over the sums of a network: its linear predictors and its utilities."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bndsl_compiler.ir.distributions import Link
from bndsl_compiler.ir.network import Network, Term


class Sum(NamedTuple):
    owner: str
    terms: tuple[Term, ...]
    softmax: bool = False
    cuts: str = ""  # of an `Ordinal`, which are its intercept


def sums_of(network: Network) -> Iterator[Sum]:
    for name, cases in network.nodes.items():
        for case in cases:
            arguments = case.distribution.arguments
            cuts = arguments[1].parameter if case.distribution.family == "Ordinal" else ""
            yield from (Sum(name, a.terms, a.link is Link.SOFTMAX, cuts) for a in arguments if a.terms)
    for utility in network.utilities:
        yield Sum(utility.name, utility.terms)
