"""The coefficient table of a fit: estimates, standard errors, 95% intervals, and ratios under a link."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bndsl.render.blocks import Cell, Grid, Text
from bndsl.render.numbers import number
from bndsl.verification.learning.summaries import distinct_entries
from bndsl.verification.record import Estimate
from bndsl_compiler.ir.distributions import FAMILIES, Link
from bndsl_compiler.ir.network import Distribution, Network, Operation
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Parameters, Structure, entry_label
from bndsl_compiler.ir.unread import unread_entries

Z_95 = 1.959963984540054  # the normal distribution's 97.5% quantile
_LINKED = {"exp": Kind.POSITIVE, "logistic": Kind.PROBABILITY}
_RATIOS = {
    ("NegBinomial", "mean"): "rate ratio",
    ("Weibull", "scale"): "time ratio",
    ("Exponential", "rate"): "hazard ratio",
}


class Ends(NamedTuple):
    """The ends of a parameter's 95% intervals, in its shape, with NaN where it has none."""

    lower: Floats
    upper: Floats


@np.errstate(all="ignore")
def wald_interval(parameter: Parameter, value: Floats, error: Floats) -> Ends:
    """Return Wald's interval on the logit scale for a probability, and on the log scale for a positive number.

    A derived parameter counts as one of those if it is `logistic` or `exp` of something.
    """
    steps, formula = np.multiply.outer([-Z_95, Z_95], error), parameter.formula
    kind = parameter.kind if formula is None else Kind.COEFFICIENT
    kind = _LINKED.get(formula.operator, kind) if isinstance(formula, Operation) else kind
    if kind is Kind.COEFFICIENT:
        return Ends(*(value + steps))
    if kind.is_probability:
        return Ends(*(value / (value + (1 - value) * np.exp(-steps / (value * (1 - value))))))
    is_matrix = kind is Kind.VARIANCE and len(parameter.own_axes) == 2
    positive = np.eye(value.shape[-1], dtype=bool) if is_matrix else True
    return Ends(*np.where(positive, value * np.exp(steps / value), value + steps))


def shown_entries(network: Network, parameter: Parameter) -> Flags:
    """Flag the entries that have a row: the free ones that some case reads and that repeat no other.

    A named derived parameter has a row for every entry.
    """
    if parameter.formula is not None:
        return distinct_entries(parameter) & (not parameter.literal)
    shown = parameter.free & distinct_entries(parameter)
    if parameter.name in unread_entries(network) and not parameter.tied:
        shown = shown & ~unread_entries(network)[parameter.name]
    if parameter.structure is Structure.DIAGONAL and len(parameter.own_axes) == 2:
        return shown & np.eye(parameter.shape[-1], dtype=bool)
    return shown


def ratio_names(network: Network) -> dict[str, str]:
    """Return what exp(coefficient) is called, for each coefficient that measures a contrast under one kind of link."""
    names: dict[str, set[str]] = {}
    for distribution in (case.distribution for cases in network.nodes.values() for case in cases):
        for position, argument in enumerate(distribution.arguments):
            for term in (term for term in argument.terms if term.coefficient):
                anchored = network.parameters[str(term.coefficient)].anchored is not None
                is_intercept = term.parent is None and term.factor is None and not (term.indexes and anchored)
                name = "" if is_intercept or term.scale != 1 else _ratio_name(distribution, position)
                names.setdefault(str(term.coefficient), set()).add(name)
    return {coefficient: name for coefficient, (name, *others) in names.items() if name and not others}


def _ratio_name(distribution: Distribution, position: int) -> str:
    link, family = distribution.arguments[position].link, FAMILIES[distribution.family]
    if link in (Link.LOGIT, Link.SOFTMAX) or distribution.family == "Ordinal":
        return "odds ratio"
    if link is not Link.LOG:
        return ""
    noun = family.arguments[position].name
    return _RATIOS.get((family.word, noun), "risk ratio" if noun == "probability" else f"{noun} ratio")


@dataclass(frozen=True, eq=False)
class CoefficientTable:
    network: Network
    values: Parameters
    errors: Parameters
    intervals: Mapping[str, Ends]
    truth: Parameters | None  # of simulated data
    sampled: Mapping[tuple[str, str], Estimate]  # the sampler's ends of the intervals, if it has drawn any

    def grid(self, names: Collection[str], most: int) -> Grid:
        """Return a row for each entry of these parameters, up to `most`. A column with nothing in it is left out."""
        ratios = {name: title for name, title in ratio_names(self.network).items() if name in names}
        titles = set(ratios.values())
        entries = zip(range(most), self._entries(names), strict=False)
        rows = [self._row(parameter, index, parameter.name in ratios) for _, (parameter, index) in entries]
        header = ["", "estimate", "true", "se", "2.5%", "97.5%", "MCMC 2.5%", "97.5%"]
        header += [titles.pop() if len(titles) == 1 else "ratio", "2.5%", "97.5%"]
        kept = [column for column in range(len(header)) if any(row[column] for row in rows)]
        return Grid("l" + "r" * (len(kept) - 1), [header[c] for c in kept], [[row[c] for c in kept] for row in rows])

    def _entries(self, names: Collection[str]) -> Iterator[tuple[Parameter, tuple[int, ...]]]:
        declared = [parameter for name, parameter in self.network.parameters.items() if name in names]
        for parameter in sorted(declared, key=lambda parameter: parameter.formula is not None):
            shown = shown_entries(self.network, parameter)
            yield from ((parameter, tuple(index)) for index in np.argwhere(shown).tolist())

    def _row(self, parameter: Parameter, index: tuple[int, ...], has_ratio: bool) -> list[Cell]:
        name, label = parameter.name, entry_label(parameter, index)
        value, error = self.values[name][index], self.errors[name][index] if name in self.errors else math.nan
        ends = [end[index] for end in self.intervals[name]] if name in self.intervals else [math.nan] * 2
        sampled = [found.value if (found := self.sampled.get((label, end))) else math.nan for end in ("2.5%", "97.5%")]

        def cells(*values: float, spread: float = error) -> list[Cell]:
            return ["" if math.isnan(x) else number(float(x), spread, digits=4) for x in values]

        row = [label, *cells(value, self.truth[name][index] if self.truth else math.nan)]
        if parameter.anchored is not None and parameter.anchored[index]:
            return [*row, Text("reference", "quiet"), *[""] * 7]
        row += ["" if math.isnan(error) else number(float(error), digits=3), *cells(*ends, *sampled)]
        with np.errstate(over="ignore"):
            ratios = np.exp([value, *ends]) if has_ratio else np.full(3, math.nan)
        return row + cells(*ratios, spread=ratios[0] * error if error < 0.1 else 0.0)
