"""The joint posterior of each row's group variables, in any grouped model."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.matrices import gram
from bndsl_compiler.exact.groups.general.model import GroupedModel, Solution
from bndsl_compiler.exact.quadrature.groups import ragged_range
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.results import LevelPosterior
from bndsl_compiler.ir.rows import Rows


class _Components(NamedTuple):
    """The components of all the rows' mixtures, on the last axis."""

    owners: Ints  # places among the rows that were asked for, in rising order
    weights: Floats
    values: dict[str, np.ndarray]  # states, or means (size, components)
    sqrts: dict[str, Floats]  # of the numeric variables' joint covariance, (size, noises, components)


@np.errstate(all="ignore")
def general_posterior(
    network: Network, parameters: Parameters, rows: Rows, at: Ints, fine: bool = False
) -> LevelPosterior:
    model = GroupedModel(network, rows, every=True, fine=fine)
    owners, weights, values, sqrts = _components(model, solution := model.possible(parameters), at)
    counts, variables = np.bincount(owners, minlength=len(at)), network.variables
    names = [name for name in latent_variables(network, rows) if not variables[name].discrete]
    ends = [0, *accumulate(variables[name].size for name in names)]
    require_memory(32.0 * counts.max(initial=0) * len(at) * (2 + ends[-1]) ** 2, "the posterior of the levels")
    # A row with fewer components than the others repeats its last one, with no weight.
    numbers = np.arange(counts.max(initial=1))[:, None]
    chosen = counts.cumsum() - counts + np.minimum(numbers, counts - 1)
    weights = weights[chosen] * (numbers < counts)
    width = max((own.shape[1] for own in sqrts.values()), default=0)
    means, sqrt = np.zeros((ends[-1], len(owners))), np.zeros((ends[-1], width, len(owners)))
    places = dict(zip(names, map(slice, ends, ends[1:]), strict=True))
    for name, place in places.items():
        means[place], sqrt[place, : sqrts[name].shape[1]] = values[name], sqrts[name]
    states = {name: own[chosen] for name, own in values.items() if name not in places}
    means, covs = (np.moveaxis(own[..., chosen], -2, 0) for own in (means, gram(sqrt)))
    return LevelPosterior(weights / weights.sum(axis=0), states, places, means, covs, *solution.total[1:])


def _components(model: GroupedModel, solution: Solution, at: Ints) -> _Components:
    (_, _, conditional, integral), copies = solution, model.cells.copies
    kept, asked = np.flatnonzero(integral.weights > 0), copies.table.codes[at]
    originals = copies.originals[integral.cells[kept]]
    counts = np.bincount(originals, minlength=copies.table.size)
    require_memory(256.0 * counts[asked].sum(), "the posterior of the levels")
    owners, places = ragged_range(counts[asked])
    chosen = kept[np.argsort(originals, kind="stable")][(counts.cumsum() - counts)[asked][owners] + places]
    cells, noise, columns = (
        integral.cells[chosen],
        integral.means[:, chosen],
        integral.sqrts[..., chosen].swapaxes(0, 1),
    )
    means, moved = conditional.values(cells, noise), [conditional.values(cells, noise + column) for column in columns]
    sqrts = {
        name: np.stack([x, *(one[name] for one in moved)], axis=1)[:, 1:] - x[:, None] for name, x in means.items()
    }
    values = means | {name: copies.states(name, at[owners], cells) for name in model.discrete}
    found = _Components(owners, integral.weights[chosen], values, sqrts)
    if not (part := model.cells.parts[-1]).network.grouped or not len(at):
        return found

    # The inner variables follow from their own posterior at each node of the outer ones, which has no variance.
    distinct, points = np.unique(chosen, return_inverse=True)
    cells = integral.cells[distinct]
    inner_rows, index, of_rows = model.cells.taken(part, cells)
    outer = {name: x[:, of_rows] for name, x in conditional.values(cells, integral.means[:, distinct]).items()}
    inner = GroupedModel(part.network, replace(inner_rows, columns={**inner_rows.columns, **outer}), every=True)
    there = np.searchsorted(of_rows * model.rows.count + index, points * model.rows.count + at[owners])
    own, weights, values, sqrts = _components(inner, inner.possible(conditional.parameters), there)
    values = {name: x[..., own] for name, x in found.values.items()} | values
    sqrts = {name: np.zeros((len(x), 0, len(own))) for name, x in means.items()} | sqrts
    return _Components(owners[own], found.weights[own] * weights, values, sqrts)
