"""The M step for the coefficients, given the variances: generalised least squares, or Newton's method for a GLM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import Unknowns, by_cell, learned_entries
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.least_squares import LeastSquares, LeastSquaresSolution, connected
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.exact.learning.m_step.unconstrained import best_unconstrained, is_unconstrained
from bndsl_compiler.exact.learning.m_step.variances import is_diagonal
from bndsl_compiler.exact.learning.statistics.layout import Key, Layout
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Argument, Network, Term, case_terms
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameter, Parameters

_NEWTON_STEPS = 100


class NormalPrior:
    """A Gaussian prior, as one more least-squares equation for each unknown of a coefficient."""

    def __init__(self, parameter: Parameter, ids: Ints) -> None:
        assert parameter.prior
        numbers, first = np.unique(ids, return_index=True)
        self._name, self._ids, self._entries = parameter.name, numbers[numbers >= 0], first[numbers >= 0]
        self._mean, variance = (argument.ravel()[self._entries] for argument in parameter.prior.arguments)
        self._weights = variance**-0.5

    def block_ids(self) -> tuple[Ints, int]:
        return self._ids[:, None], 1

    def equations(self, parameters: Parameters) -> tuple[Floats, Floats]:
        return self._weights, self._weights * (self._mean - parameters[self._name].ravel()[self._entries])

    def loss(self, parameters: Parameters) -> float:
        return float((self.equations(parameters)[1] ** 2).sum() / 2)

    def gradient(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        return self._ids, self._weights * self.equations(parameters)[1], self._weights**2


Part = Regression | GLMRegression | NormalPrior


@dataclass(frozen=True, slots=True, eq=False)
class BestCoefficients:
    parameters: Parameters
    solution: LeastSquaresSolution  # of the first solve
    diverging: Flags  # the unknowns that would grow without end, since a GLM's states are separated
    solved: bool


class Coefficients:
    """Solves for the coefficients. It caches the plan of its last system, which the next EM step usually shares."""

    def __init__(self, unknowns: Unknowns) -> None:
        self._unknowns = unknowns
        self._planned: list[object] = []
        self._plan: LeastSquares | None = None
        self._is_unconstrained: bool | None = None

    def plan(self, parts: Sequence[Part]) -> LeastSquares:
        self._forget_other_plans(parts)
        if not self._plan:
            ids, heights = zip(*(part.block_ids() for part in parts), strict=True)
            self._plan = LeastSquares(ids, heights, self._unknowns.count)
        return self._plan

    def solution(self, parts: Sequence[Part], parameters: Parameters) -> LeastSquaresSolution:
        """Return the least-squares step from these values."""
        return self.plan(parts).solve(*zip(*(part.equations(parameters) for part in parts), strict=True))

    def unconstrained(self, parts: Sequence[Part], parameters: Parameters, rough: bool) -> dict[str, Floats] | None:
        """Return the best coefficients if they are those of ordinary regressions, and all are well determined."""
        self._forget_other_plans(parts)
        cases = [part for part in parts if not isinstance(part, NormalPrior)]
        if self._is_unconstrained is None:
            self._is_unconstrained = len(cases) == len(parts) and is_unconstrained(cases, self._unknowns)
        return best_unconstrained(cases, self._unknowns, parameters, rough) if self._is_unconstrained else None

    def best(self, parts: Sequence[Part], parameters: Parameters, rough: bool) -> BestCoefficients:
        """Return the coefficients that maximise the objective. With `rough`, stop after one Newton step."""
        glms = [part for part in parts if isinstance(part, GLMRegression)]
        diverging, stalled, solutions = np.zeros(self._unknowns.count, dtype=bool), 0, []
        rows = sum(glm.count.sum() for glm in glms)
        loss = sum(part.loss(parameters) for part in parts) if glms else 0.0
        for _ in range(1 if rough else _NEWTON_STEPS):
            solutions.append(self.solution(parts, parameters))
            moved = self._unknowns.moved(parameters, solutions[-1].values)
            moves = [np.abs(glm.standardised(parameters) - glm.standardised(moved)) for glm in glms]
            if solved := max((move.max() for move in moves), default=0) < 1e-7:
                parameters = moved
                break
            last_loss = loss
            parameters, loss = self._descended(parts, parameters, moved, solutions[-1].values, loss)
            # At a maximum the steps vanish with the gain. Separated states gain ever less from steps of one length.
            stalled = stalled + 1 if last_loss - loss < 1e-10 * rows else 0
            if stalled == 3:
                for glm, move in zip(glms, moves, strict=True):
                    # A coefficient that shares a cell with a diverging one may itself have settled.
                    parts_of_move = glm.contributions(solutions[-1].values)
                    moving = parts_of_move > 1e-3 * parts_of_move.max(axis=2, keepdims=True, initial=0)
                    unknown_ids = glm.design.unknown_ids[moving & (move.max(axis=2, keepdims=True) > 0.05)]
                    diverging[unknown_ids[unknown_ids >= 0]] = True
                break
        flattened = solutions[-1].undetermined & ~solutions[0].undetermined  # as probabilities reached 0 or 1
        return BestCoefficients(parameters, solutions[0], diverging | flattened, bool(solved))

    def _forget_other_plans(self, parts: Sequence[Part]) -> None:
        designs: list[object] = [part if isinstance(part, NormalPrior) else part.design for part in parts]
        if designs != self._planned:
            self._planned, self._plan, self._is_unconstrained = designs, None, None

    def _descended(
        self, parts: Sequence[Part], parameters: Parameters, moved: Parameters, step: Floats, loss: float
    ) -> tuple[Parameters, float]:
        """Return `moved`, or a step halved until it does not raise the loss."""
        for halvings in range(1, 61):
            if (trial := sum(part.loss(moved) for part in parts)) <= loss + 1e-14 * abs(loss):
                return moved, trial
            moved = self._unknowns.moved(parameters, step / 2**halvings)
        return parameters, loss


def weighted_cases(network: Network, parameters: Parameters, cases: Mapping[Key, Layout]) -> set[Key]:
    """Return the Gaussian cases whose best coefficients depend on the variances, so that the two must alternate.

    They do not where each coefficient meets one variance only, with no prior, and all components regress alike.
    """
    if not any(layout.case.distribution.role is LINEAR_GAUSSIAN for layout in cases.values()):
        return set()
    keys = list(cases)
    uses: dict[str, tuple[int, object]] = {}
    links, weighted = [], []
    for number, layout in enumerate(cases.values()):
        distribution = layout.case.distribution
        for term in case_terms(layout.case):
            if term.coefficient and (coefficient := network.parameters[term.coefficient]).any_free:
                pairing = None
                if distribution.role is LINEAR_GAUSSIAN:
                    pairing = _variance_pairing(network, parameters, term, distribution.noise, layout.size)
                first, paired = uses.setdefault(term.coefficient, (number, pairing))
                links.append((first, number))
                if pairing is None or pairing != paired or coefficient.prior:
                    weighted.append(number)
    if not weighted:
        return set()
    groups = connected(np.array(links)[:, 0], np.array(links)[:, 1], len(keys))
    chosen = (keys[number] for number in np.flatnonzero(np.isin(groups, groups[weighted])))
    return {key for key in chosen if cases[key].case.distribution.role is LINEAR_GAUSSIAN}


def _variance_pairing(network: Network, parameters: Parameters, term: Term, noise: Argument, size: int) -> object:
    """Return how a coefficient's entry determines its noise variance, or None if it does not."""
    coefficient, variance = network.parameters[str(term.coefficient)], network.parameters[noise.parameter]
    if size > 1:
        learned = by_cell(coefficient, learned_entries(coefficient))
        learned = learned.reshape(len(learned), size, -1)
        if (learned != learned[:, :1]).any() and not is_diagonal(variance, parameters[noise.parameter]):
            return None
    indexes = () if variance.tied else noise.indexes
    if indexes and (coefficient.tied or not set(indexes) <= set(term.indexes)):
        return None
    return noise.parameter, noise.scale == 0, [term.indexes.index(ref) for ref in indexes]
