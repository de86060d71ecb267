"""Which free parameters the data can identify, and how many: the rank of their information.

What rows with a whole family observed identify is counted from their statistics. For the rest, the gradient of the
log likelihood is taken on many small sets of simulated rows that have the data's holes. Whatever the rows, it is at
right angles to each direction that leaves the likelihood alone, so the gradients span just the identified ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.exact.learning.complete import observed_cells
from bndsl_compiler.exact.learning.gradient import coordinates, gradient
from bndsl_compiler.exact.learning.maximisation import Maximiser, Maximum
from bndsl_compiler.exact.learning.source import LocalRows, RowSource, decisions_as_inputs, stretches
from bndsl_compiler.exact.learning.statistics import Statistics
from bndsl_compiler.exact.learning.tables import free_states, shared_out, table_rows
from bndsl_compiler.exact.learning.variances import covariances, from_covariances
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.rows import MISSING_STATE, Rows

_MOST_TESTED = 1500  # parameters; each costs a small E step
_NO_INFORMATION = 1e-8  # a gradient this small, in standard errors of complete rows, is rounding


@dataclass(frozen=True, slots=True)
class Identification:
    count: int  # of the free parameters that the data identifies: what AIC and BIC charge for
    unidentified: tuple[str, ...]  # parameters that can change and leave the likelihood as it is
    unseen: tuple[str, ...] = ()  # parameters with a combination of states that no row shows; those are not counted
    tested: bool = True  # False where too many parameters hang on unknowns to test them: each was then counted


def identify(network: Network, parameters: Parameters, rows: Rows) -> Identification:
    return identify_from(network, parameters, LocalRows(rows))


def identify_from(network: Network, parameters: Parameters, source: RowSource) -> Identification:
    """Priors identify nothing here: the question is what the data says."""
    network = decisions_as_inputs(network)
    used = {name for cases in network.nodes.values() for case in cases for name in case_parameters(case)}
    plain = {
        name: replace(p, prior=None, regularizer=None, free=np.asarray(p.free & (name in used)))
        for name, p in network.parameters.items()
    }
    network = replace(network, parameters=plain)
    places = {name: coordinates(p) for name, p in plain.items() if p.free.any()}
    if not places:
        return Identification(0, ())
    maximiser = Maximiser(network, parameters)

    def informed(statistics: Statistics) -> Maximum:
        return maximiser.step(maximiser.problem(statistics), parameters, rough=True)

    with np.errstate(all="ignore"):
        complete = source.complete(network)
        whole = informed(complete or source.expectation(network)(parameters))
        seen = {name: flags & ~whole.unseen.get(name, np.False_) for name, flags in places.items()}
        unseen = tuple(name for name in places if name in whole.unseen)
        others = sum(int(seen[name].sum()) for name in seen if plain[name].kind is not Kind.COEFFICIENT)
        by_statistics = Identification(whole.rank + others, tuple(whole.undetermined), unseen)
        if complete:
            return by_statistics
        direct = informed(source.available(network))
        doubtful = {name: flags & _in_doubt(direct, name) for name, flags in seen.items()}
        doubtful = {name: np.asarray(flags) for name, flags in doubtful.items() if flags.any()}
        count = sum(int(flags.sum()) for flags in doubtful.values())
        if not 0 < count <= _MOST_TESTED:
            return replace(by_statistics, tested=not count)
        rank, unidentified = _rank(network, parameters, source.sample(network), doubtful, count)
    return Identification(sum(int(flags.sum()) for flags in seen.values()) - count + rank, unidentified, unseen)


def _in_doubt(direct: Maximum, name: str) -> Flags:
    """Entries that the rows with a whole family observed do not settle."""
    return direct.unseen.get(name, np.False_) | direct.undetermined.get(name, np.False_) | (name in direct.collapsed)


def _rank(
    network: Network, parameters: Parameters, rows: Rows, doubtful: Mapping[str, Flags], count: int
) -> tuple[int, tuple[str, ...]]:
    rng = np.random.default_rng(0)
    parameters = _interior(network, parameters, rng)
    maximiser = Maximiser(network, parameters, weigh_all=True)
    gradients, information, sets = [], np.zeros(count), count + 8 + count // 8
    for number, part in enumerate(_simulated_sets(network, parameters, rows, sets, rng)):
        report_progress("finding what the data identifies", number / sets)
        slopes, precisions = gradient(maximiser, LocalRows(part).expectation(network)(parameters), parameters)
        gradients.append(np.concatenate([slopes[name][flags] for name, flags in doubtful.items()]))
        information += np.concatenate([precisions[name][flags] for name, flags in doubtful.items()]) ** 2
    scaled = np.nan_to_num(np.array(gradients) / np.sqrt(np.where(information > 0, information, np.inf)))
    _, singular, directions = np.linalg.svd(scaled, full_matrices=False)
    flat = directions[singular < _NO_INFORMATION]
    owners = np.repeat(list(doubtful), [flags.sum() for flags in doubtful.values()])
    involved = set(owners[np.linalg.norm(flat, axis=0) > 1e-4].tolist())
    return count - len(flat), tuple(name for name in doubtful if name in involved)


def _interior(network: Network, parameters: Parameters, rng: np.random.Generator) -> Parameters:
    """Values nearby, but off the boundary, where a gradient would vanish for no lack of information."""
    values = dict(parameters)
    for name, parameter in network.parameters.items():
        if parameter.kind in (Kind.PROBABILITIES, Kind.CHANCE) and parameter.free.any():
            cells, states = free_states(parameter).shape
            noise = rng.uniform(0.05, 0.4, (1 if parameter.tied else cells, states)) / states
            values[name] = shared_out(parameter, values[name], table_rows(parameter, values[name]) + noise)
        elif parameter.kind is not Kind.COEFFICIENT and parameter.free.any():
            matrices = covariances(parameter, values[name])
            widened = from_covariances(parameter, matrices * (1 + 0.05 * np.eye(matrices.shape[-1])))
            values[name] = np.where(parameter.free, widened, values[name])
    return values


def _simulated_sets(
    network: Network, parameters: Parameters, rows: Rows, sets: int, rng: np.random.Generator
) -> Iterator[Rows]:
    """Sets of rows or sequences that between them have all the data's inputs and holes, with new values and weights."""
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.simulation import simulate_series

        cases = [case for cases in network.nodes.values() for case in cases]
        reach = max([case.steps.stop for case in cases if case.steps] + [0])
        window, bounds = 64 + 2 * reach, rows.sequence_bounds
        pieces = np.maximum(np.diff(bounds) // window, 1)
        starts = np.repeat(bounds[:-1], pieces) + window * (
            np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
        )
        lengths = np.diff(starts, append=rows.count)
    else:
        from bndsl_compiler.exact.static.simulation import simulate

        starts, lengths = np.arange(rows.count), np.ones(rows.count, dtype=np.int64)
    each = max(-(-len(starts) // sets), 1 if network.dynamic else 32)
    chosen = np.resize(rng.permutation(len(starts)), each * sets)
    holes = stretches(rows, starts[chosen], lengths[chosen])
    if network.dynamic:
        drawn = simulate_series(network, parameters, len(chosen), 0, rng, inputs=holes)
    else:
        drawn = simulate(network, parameters, holes.count, rng, inputs=replace(holes, bounds=None))
    columns = {
        name: np.where(observed_cells(column), drawn.columns[name], MISSING_STATE if column.ndim == 1 else np.nan)
        for name, column in holes.columns.items()
    }
    weights: Floats = np.repeat(rng.exponential(size=len(chosen)), lengths[chosen])
    simulated, bounds = replace(holes, columns=columns, weights=weights), holes.sequence_bounds
    for own in (bounds[first : first + each + 1] for first in range(0, len(chosen), each)):
        yield simulated.take(slice(own[0], own[-1]), own - own[0] if network.dynamic else None)
