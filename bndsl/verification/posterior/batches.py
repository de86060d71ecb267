"""A later step's inputs, with NumPyro's draws in place of the answer's, and the errors of averages over them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from bndsl.verification.answer import Answer
from bndsl.verification.learning.whole_posterior import Run
from bndsl.verification.problem import Problem
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.transforms.averaging import reads_any

_BATCHES = 32
_MOST_DRAWS, _FEWEST_DRAWS = 4096, 512
_FEWEST_STATED, _MOST_STATED, _EFFICIENCY = 100, 2000, 0.6  # of an answer's draws


def answer_draws(answer: Answer) -> float:
    """Return the effective number of draws that is asked of an answer, whose `method` says how many it used."""
    stated = re.search(r"averaged over ([\d,]{1,20}) draws", str(answer["method"].value))
    count = int("0" + stated[1].replace(",", "")) if stated else _MOST_STATED
    return _EFFICIENCY * min(max(count, _FEWEST_STATED), _MOST_STATED)


class Batches:
    """The problem over all of NumPyro's draws, and over `parts` of them, which are nearly independent."""

    def __init__(self, problem: Problem, answer: Answer, run: Run) -> None:
        network, self.others = problem.model.network, answer_draws(answer)
        factors = (factor for cases in network.nodes.values() for case in cases for factor in case.distribution.factors)
        costly = any(reads_any(factor, run.values) for factor in factors)
        self._drawn = run.thinned(
            int(np.clip(4 * self.others, _FEWEST_DRAWS, _FEWEST_DRAWS if costly else _MOST_DRAWS))
        )
        self._problem, self.size = problem, len(next(iter(self._drawn.values())))
        self.whole = self._over(np.arange(self.size))

    @cached_property
    def parts(self) -> list[Problem]:
        return [self._over(places) for places in np.array_split(np.arange(self.size), _BATCHES)]

    def error(self, by_part: Floats) -> Floats:
        """Return the standard error of the difference between NumPyro's figures and the answer's."""
        return np.asarray(by_part.std(axis=0, ddof=1) * math.sqrt((1 + self.size / self.others) / _BATCHES))

    def estimate(self, figures: Callable[[Problem], Floats]) -> tuple[Floats, Floats]:
        return figures(self.whole), self.error(np.array([figures(part) for part in self.parts]))

    def _over(self, places: np.ndarray) -> Problem:
        drawn = {name: own[places] for name, own in self._drawn.items()}
        return replace(self._problem, draws=(drawn, np.full(len(places), 1 / len(places))))
