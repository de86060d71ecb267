"""Checks `groups`, the posterior of each level's variables, which `learn` and `score` give for a grouped table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from bndsl.verification.agreement import difference, stated_error
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.record import Status, Verdict
from bndsl_compiler.ir.groups import Grouping, latent_variables, level_names
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.results import LevelPosterior
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import counted

_CLOSED_FORM, _APPROXIMATE = 1e-6, 1e-3  # in standard deviations, or of the smaller of p and 1 - p
_ROUNDING = 1e-9  # relative
_TRIALS, _MARGIN = 4, 4  # of other grids and roundings; the multiple of their largest effect that is allowed


class ListedLevels:
    """The levels that an answer lists. `at` holds a row of each."""

    def __init__(self, network: Network, rows: Rows, given: Answer) -> None:
        self._network, self._given, self.rows = network, given, dict[str, list[int]]()
        latent = latent_variables(network, rows)
        for name, part in given.items():
            if name not in latent:
                raise part.malformed("a variable of a group that some level does not show")
            first = Grouping.of(rows, groups := network.variables[name].groups).first
            known = dict(zip(level_names(rows, groups, first), first.tolist(), strict=True))
            if unknown := [own for level, own in part.items() if level not in known]:
                raise unknown[0].malformed("a level of the table")
            self.rows[name] = [known[level] for level in part.value or ()]
        self.at = np.unique(np.concatenate([np.zeros(0, int), *self.rows.values()]).astype(int))

    def marginals(self, posterior: LevelPosterior) -> dict[tuple[str, str], tuple[Floats, Floats]]:
        """Return the numbers and their scales, by variable and key, from the posterior of the rows `at`."""
        return {
            (name, key): (values[self.at.searchsorted(own)], scales[self.at.searchsorted(own)])
            for name, own in self.rows.items()
            for key, values, scales in _marginal(self._network.variables[name], posterior)
        }

    def claimed(self, name: str, key: str, shape: tuple[int, ...]) -> tuple[Floats, list[str]]:
        """Return the answer's numbers, and the place of each level's."""
        parts, states = [own[key] for _, own in self._given[name].items()], self._network.variables[name].states
        numbers = [[own[s].number() for s in states] if states else own.numbers(shape[1:]) for own in parts]
        return np.array(numbers, float).reshape(shape), [own.place for own in parts]


def check_groups(analysis: FitAnalysis, answer: Answer) -> Verdict:
    """Compare the marginals of the levels that the answer lists."""
    network, rows, given = analysis.network, analysis.rows, answer["groups"]
    if not (len(given) and analysis.likelihood.groups and isinstance(rows, Rows)):
        return Verdict(None, "")
    listed = ListedLevels(network, rows, given)
    at, marginals = listed.at, listed.marginals
    posterior, others = analysis.likelihood.level_posterior(at), list[Any]()
    tolerance = max(
        _APPROXIMATE if answer["approximate"] or posterior.approximate else _CLOSED_FORM, stated_error(answer)
    )
    for (name, key), (found, scales) in marginals(posterior).items():
        claimed, places = listed.claimed(name, key, found.shape)
        excess = np.abs(claimed - found) - rounding(claimed) - tolerance * scales - _ROUNDING * np.abs(found) - 1e-14
        if (excess > 0).any():
            others = others or list(map(marginals, analysis.nearby_posteriors(at, _TRIALS)))
            excess -= _MARGIN * np.max([np.abs(other[name, key][0] - found) for other in others], axis=0)
        if (excess > 0).any():
            index = tuple(np.argwhere(excess > 0)[0])
            return Verdict(Status.DISAGREE, f"`{places[index[0]]}` is {difference(found[index], claimed[index])}")
    return Verdict(Status.AGREE, f"the same {counted(sum(map(len, listed.rows.values())), 'marginal')} by level")


def _marginal(variable: Variable, posterior: LevelPosterior) -> Iterator[tuple[str, Floats, Floats]]:
    """Yield each key of a marginal, with its numbers and their scales. Those have a first axis of rows."""
    weights = posterior.weights
    if variable.discrete:
        probs = np.stack([(weights * (posterior.states[variable.name] == k)).sum(0) for k in range(variable.size)], 1)
        yield "probs", probs, np.abs(probs * (1 - probs))
        return
    place = posterior.places[variable.name]
    means, covs = posterior.means[:, place], posterior.covs[:, place, place]
    mean = np.einsum("kr,kir->ri", weights, means)
    cov = np.einsum("kr,kijr->rij", weights, covs + (means - mean.T)[:, None] * (means - mean.T)[:, :, None])
    sds = np.sqrt(cov.diagonal(0, 1, 2))
    yield "mean", mean, sds
    yield "cov", cov, sds[:, None] * sds[..., None]
