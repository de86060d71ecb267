"""Checks the `groups` of `infer`: the posterior of each level, averaged over NumPyro's draws of the parameters."""

from __future__ import annotations

import numpy as np

from bndsl.verification.answer import Answer
from bndsl.verification.learning.groups import ListedLevels
from bndsl.verification.learning.whole_posterior import Sample
from bndsl.verification.posterior.allowance import LEAST_DRAWS, Differences, mean_error
from bndsl.verification.problem import Problem
from bndsl_compiler.ir.parameters import Floats

_MOST_DRAWS, _FEWEST_DRAWS, _WORK = 2048, 256, 2e7
_ANSWER_DRAWS, _ANSWER_ROWS = 700, 140_000  # the effective draws that are asked of an answer, and those times its rows
_APPROXIMATE = 0.01  # in standard deviations, or of the smaller of p and 1 - p


def compare_groups(problem: Problem, answer: Answer, sample: Sample, differences: Differences) -> None:
    assert problem.data
    likelihood, listed = (
        sample.sampler.likelihood,
        ListedLevels(problem.model.network, problem.data.rows, answer["groups"]),
    )
    sets = sample.run.thinned(int(np.clip(_WORK / likelihood.work, _FEWEST_DRAWS, _MOST_DRAWS)))
    each = [listed.marginals(posterior) for posterior in likelihood.level_posteriors(listed.at, sets)]
    others = np.clip(_ANSWER_ROWS / problem.data.count, 0.7 * LEAST_DRAWS, _ANSWER_DRAWS)

    def drawn(name: str, key: str, part: int = 0) -> Floats:
        return np.array([one[name, key][part] for one in each])

    for name, key in each[0]:
        terms, least = drawn(name, key), _APPROXIMATE * drawn(name, key, 1).mean(axis=0)
        if key == "cov":
            offsets = drawn(name, "mean") - drawn(name, "mean").mean(axis=0)
            terms = terms + offsets[..., None] * offsets[..., None, :]
        elif key == "probs":  # the mean of a small probability may come from a few rare draws
            least = least + 2 / others
        given, places = listed.claimed(name, key, terms.shape[1:])
        differences.compare(
            lambda at, *_, own=places: f"`{own[at]}`", given, terms.mean(axis=0), mean_error(terms, others), least
        )
    differences.parts.append("levels")
