"""The rough size that the data gives to each standard deviation, by which a default prior is made free of units."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.distributions import Link
from bndsl_compiler.ir.expressions import evaluate, with_sources
from bndsl_compiler.ir.network import Case, Expression, Network, Ref, StepNumber, Term, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters
from bndsl_compiler.ir.priors import hyperparameters
from bndsl_compiler.ir.rows import Rows

_UNDER_A_LINK = 2.5
_IN_UNITS_OF_DATA = ("N", "Normal", "StudentT", "LogNormal", "Uniform")


@np.errstate(all="ignore")
def data_scales(network: Network, values: Parameters, rows: Rows) -> dict[str, Floats]:
    """Return a scale for each free variance that has one: a number, or one for each component.

    An observed variable's is the standard deviation of its column. A hidden variable's, or a coefficient's, is the
    change in it that moves what it acts on by that much, or by 2.5 under a link.
    """
    declared, scales, found = network.parameters, _Scales(network, values, rows), dict[str, Floats]()
    for node, case in scales.cases:
        if case.distribution.family in ("N", "Normal", "LogNormal"):
            noise = case.distribution.arguments[1]
            scale = scales.of_variable(node) / np.sqrt(abs(noise.scale) * scales.of_factor(noise.factor, False))
            for name in with_sources(declared, [noise.parameter, *expression_parameters(noise.factor)]):
                found[name] = _larger(found.get(name), scale)
        for term in case.distribution.terms:
            if term.coefficient and (read := hyperparameters(declared[term.coefficient])):
                parent = scales.of_ref(term.parent).mean() if term.parent else 1.0
                scale = scales.of_sum(node, case, term) / parent
                for name in with_sources(declared, read) if declared[term.coefficient].kind is Kind.COEFFICIENT else ():
                    found[name] = _larger(found.get(name), scale)
    return {
        name: scale if p.own_axes and scale.size == p.shape[-1] else np.asarray(scale.max())
        for name, scale in found.items()
        if (p := declared.get(name)) and p.kind.is_variance and (np.isfinite(scale) & (scale > 0)).all()
    }


def _larger(one: Floats | None, other: Floats) -> Floats:
    return other if one is None else np.fmax(one, other if other.size == one.size else other.max())


class _Scales:
    """Each scale is NaN where the data gives none."""

    def __init__(self, network: Network, values: Parameters, rows: Rows) -> None:
        self._network, self._rows = network, rows
        self._values = {name: np.where(np.isnan(value), 1.0, value) for name, value in values.items()}
        self.cases = [(node, case) for node, cases in network.nodes.items() for case in cases]
        self._uses: dict[str, list[tuple[str, Case, Term]]] = {}
        for node, case in self.cases:
            for term in case.distribution.terms:
                if term.parent and term.parent.name != node:
                    self._uses.setdefault(term.parent.name, []).append((node, case, term))
        self._found: dict[str, Floats] = {}
        for node in reversed(list(network.nodes)):  # children first, so that a long chain needs no deep recursion
            self.of_variable(node)

    def of_variable(self, name: str) -> Floats:
        if name in self._found:
            return self._found[name]
        variable = self._network.variables[name]
        scale = self._found[name] = np.full(variable.size, np.nan)
        if not variable.discrete and name in self._rows.columns:
            is_logged = any(case.distribution.family == "LogNormal" for case in self._network.nodes.get(name, ()))
            column = self._column(name)
            scale[:] = [_spread(own) for own in (np.log(column) if is_logged else column)]
        for node, case, term in self._uses.get(name, ()) if np.isnan(scale).all() else ():
            assert term.parent
            own = self.of_sum(node, case, term)
            if term.coefficient and (weights := self._values[term.coefficient]).size:
                own = own.max() / np.sqrt(np.mean(weights**2))
            part = scale if (at := term.parent.component) is None else scale[at : at + 1]
            part[:] = _larger(part, np.atleast_1d(np.where(np.isfinite(own), own, np.nan)))
        scale[np.isnan(scale)] = np.fmax.reduce(scale, initial=np.nan)
        return scale

    def of_ref(self, ref: Ref) -> Floats:
        return self.of_variable(ref.name)[slice(None) if ref.component is None else [ref.component]]

    def of_sum(self, node: str, case: Case, term: Term) -> Floats:
        """Return the scale of the sum that a term is in, over that of the term's known multipliers."""
        link = next(argument.link for argument in case.distribution.arguments if term in argument.terms)
        plain = link is Link.IDENTITY and case.distribution.family in _IN_UNITS_OF_DATA
        scale = self.of_variable(node) if plain else np.array([_UNDER_A_LINK])
        return scale / abs(term.scale) / self.of_factor(term.factor, True)

    def of_factor(self, factor: Expression | None, by_spread: bool) -> float:
        if factor is None:
            return 1.0
        numbers = np.ravel(evaluate(factor, self._values, self._leaf))
        numbers = numbers[np.isfinite(numbers)]
        return (_spread(numbers) if by_spread else float(np.abs(numbers).mean())) if numbers.any() else 1.0

    def _column(self, name: str) -> Floats:
        return np.asarray(self._rows.columns[name], float).reshape(-1, self._rows.count)

    def _leaf(self, leaf: Ref | StepNumber) -> Floats:
        if isinstance(leaf, StepNumber):
            return np.arange(1.0, self._rows.count + 1)
        return self._column(leaf.name)[leaf.component or 0] if leaf.name in self._rows.columns else np.ones(1)


def _spread(numbers: Floats) -> float:
    """Return the standard deviation, or the size of numbers that are all alike."""
    numbers = numbers[np.isfinite(numbers)]
    return float(numbers.std() if np.ptp(numbers) else abs(numbers[0]) or np.nan) if numbers.size else np.nan
