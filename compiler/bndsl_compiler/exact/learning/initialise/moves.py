"""Moves from one local maximum towards another, each a new imputation of the hidden states.

Split and merge (Ueda, Nakano, Ghahramani and Hinton, 2000) takes a state from where it is least needed to where the fit
is worst. Variables that share a child, as the chains of a factorial HMM do, also exchange combinations of their states.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, count, permutations

import numpy as np

from bndsl_compiler.exact.learning.canonical.relabelling import case_uses
from bndsl_compiler.exact.learning.canonical.symmetries import transposition
from bndsl_compiler.exact.learning.initialise.features import Draft
from bndsl_compiler.exact.learning.initialise.hidden_states import clusters
from bndsl_compiler.exact.learning.m_step.design import index_shape
from bndsl_compiler.exact.learning.m_step.tables import table_rows
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error

States = Mapping[str, Ints]
Pair = tuple[Variable, Variable]
_STRETCH = 16  # steps of a series that share a random number, so that its sampled states persist
_LEAST_SPLIT = 4  # rows
_MOST_SWAPS, _MOST_EXCHANGES = 10, 200
_REDRAWN = 4  # every so many moves of a pair, one of the two is imputed afresh
_REMOVAL_WEIGHT = 1.5  # of a state's rank for removal, against another's rank for splitting


def swaps(network: Network, supplied: Parameters, hidden: Sequence[Variable]) -> Iterator[tuple[Variable, Ints]]:
    """Yield the swaps of two states, for each variable whose states the model may tell apart."""
    told_apart = set(_told_apart(network, supplied))
    for variable in hidden:
        if variable.discrete and not variable.auxiliary and variable.name in told_apart:
            yield from (
                (variable, transposition(variable.size, *pair)) for pair in combinations(range(variable.size), 2)
            )


def moved_states(
    draft: Callable[[States], Draft], values: Parameters, swapped: Sequence[tuple[Variable, Ints]]
) -> Iterator[States]:
    """Yield the hidden states of each row after one move: first the swaps, and then the other kinds in turn."""
    blank = draft({})
    network, rng = blank.network, blank.rng
    discrete = [variable for variable in blank.hidden.values() if variable.discrete]
    shown = [variable for variable in discrete if not variable.auxiliary]
    splittable = [variable for variable in shown if variable.size > 2]
    families = [[variable for variable in shown if variable.name in parents] for parents in network.parents.values()]
    pairs = list(dict.fromkeys(pair for family in families for pair in combinations(family, 2)))
    if not (pairs or swapped or splittable):
        return
    try:
        marginals, logliks = _marginals(network, values, blank.rows, discrete)
    except Error:  # a variable has no exact marginal in some row that does not need it
        return
    states = {v.name: blank.shared(v, _sampled(marginals[v.name], v.dynamic, rng)) for v in discrete}

    def split_and_merge(variable: Variable) -> Iterator[States]:
        """Give the rows of one state to their next best, and then give that state half of the rows of another."""
        probs, own = marginals[variable.name], states[variable.name]
        for attempt in count():
            for removed, split in _ranked_pairs(probs, logliks):
                others = np.where(np.arange(variable.size)[:, None] == removed, -1.0, probs)
                merged = blank.shared(variable, np.where(own == removed, others.argmax(axis=0), own))
                if (among := merged == split).sum() >= _LEAST_SPLIT:
                    way = int(rng.integers(100)) if attempt or rng.random() < 0.5 else 0  # 0 is the most promising
                    halves = clusters(draft(states), variable, 2, way, among)
                    merged = np.where(among & (halves == 1), removed, merged)
                yield states | {variable.name: merged}

    kinds = [split_and_merge(variable) for variable in splittable]
    if pairs:
        exchanges = _exchanges(blank, states, pairs, told_apart=bool(swapped))
        kinds += [exchanges, exchanges]  # they get two turns in each round
    for number in rng.permutation(len(swapped))[:_MOST_SWAPS]:
        variable, order = swapped[number]
        yield states | {variable.name: order[states[variable.name]]}
    while kinds:
        yield from map(next, kinds)


def _told_apart(network: Network, supplied: Parameters) -> Iterator[str]:
    """Yield the variables whose states a case, a prior or a given value may tell apart."""
    for node, cases in network.nodes.items():
        for case in cases:
            yield from (condition.ref.name for condition in case.guard)
            for name, indexes, of_states in case_uses(case):
                parameter, value = network.parameters[name], supplied[name]
                if parameter.kind.is_probability:
                    value = table_rows(parameter, value).reshape(*index_shape(parameter), -1)
                axes = [ref.name for ref in indexes] + ([node] if of_states else [])
                for axis, variable in enumerate(axes[: value.ndim]):
                    if parameter.prior or not np.array_equal(value, np.roll(value, 1, axis), equal_nan=True):
                        yield variable


def _exchanges(draft: Draft, states: States, pairs: list[Pair], told_apart: bool) -> Iterator[States]:
    """Yield the states with two joint states of a pair exchanged, or with one of the pair left to be imputed."""
    ranked = _ranked_exchanges(states, pairs, told_apart, draft.rng)
    for number in count(1):
        if number % _REDRAWN == 0 or not ranked:
            dropped = pairs[draft.rng.integers(len(pairs))][draft.rng.integers(2)]
            yield {name: own for name, own in states.items() if name != dropped.name}
        else:
            pair, order = ranked.pop(0)
            moved = zip(pair, _exchanged(states, pair, order), strict=True)
            yield {**states, **{variable.name: draft.shared(variable, own) for variable, own in moved}}


def _marginals(
    network: Network, values: Parameters, rows: Rows, variables: Sequence[Variable]
) -> tuple[dict[str, Floats], Floats]:
    """Return each variable's posterior, of shape (states, rows), and each row's log likelihood."""
    targets = [Target(variable.name, variable.name) for variable in variables]
    if network.dynamic:
        from bndsl_compiler.exact.dynamic.series import smooth_series

        found = smooth_series(network, values, rows, targets)
    else:
        from bndsl_compiler.exact.static.batch import row_marginals

        found = row_marginals(network, values, rows, targets)
    marginals = {name: np.nan_to_num(np.asarray(probs)) for name, probs in found.marginals.items()}
    if any(variable.groups for variable in variables):  # the rows' own marginals took every level to be new
        from bndsl_compiler.exact.groups.general.posterior import general_posterior

        levels = general_posterior(network, values, rows, np.arange(rows.count))
        for name in marginals.keys() & levels.states.keys():
            states = np.arange(len(marginals[name]))[:, None, None]
            marginals[name] = (levels.weights * (levels.states[name] == states)).sum(axis=1)
    return marginals, np.nan_to_num(found.logliks, neginf=0.0)


def _sampled(probs: Floats, dynamic: bool, rng: np.random.Generator) -> Ints:
    rows: int = probs.shape[1]
    uniform = rng.random(rows)[np.arange(rows) // (_STRETCH if dynamic else 1)]
    return np.asarray((probs.cumsum(axis=0)[:-1] < uniform).sum(axis=0))


def _ranked_pairs(probs: Floats, logliks: Floats) -> list[tuple[int, int]]:
    """Pair each state to remove with each to split. First come states that others can replace, and poor fits."""
    # Without a state, each row's likelihood falls by its responsibility, and the other states' weights grow.
    losses = -np.log(np.maximum(1 - probs, 1e-8)).sum(axis=1) - probs.sum(axis=1)
    misfits = probs @ (logliks.max() - logliks)
    removal_ranks = losses.round(3).argsort().argsort()
    split_ranks = (-misfits.round(3)).argsort().argsort()
    pairs = permutations(range(len(probs)), 2)
    return sorted(pairs, key=lambda pair: _REMOVAL_WEIGHT * removal_ranks[pair[0]] + split_ranks[pair[1]])


def _ranked_exchanges(
    states: States, pairs: Sequence[Pair], told_apart: bool, rng: np.random.Generator
) -> list[tuple[Pair, Ints]]:
    """Return exchanges of two joint states of a pair. First come those that leave the two most nearly independent.

    One that leaves their entropies as they are only renames them, which matters only if their states are `told_apart`.
    """
    exchanges = [(pair, cells) for pair in pairs for cells in combinations(range(pair[0].size * pair[1].size), 2)]
    scored = []
    for number in rng.permutation(len(exchanges))[:_MOST_EXCHANGES]:
        pair, cells = exchanges[number]
        order = transposition(pair[0].size * pair[1].size, *cells)
        moved = zip(pair, _exchanged(states, pair, order), strict=True)
        rise = round(sum(_entropy(v, own) - _entropy(v, states[v.name]) for v, own in moved), 6)
        if rise or told_apart:
            scored.append((rise, pair, order))
    return [(pair, order) for _, pair, order in sorted(scored, key=lambda entry: entry[0])]


def _exchanged(states: States, pair: Pair, order: Ints) -> tuple[Ints, Ints]:
    first, second = pair
    return np.divmod(order[states[first.name] * second.size + states[second.name]], second.size)


def _entropy(variable: Variable, states: Ints) -> float:
    """Return minus the log likelihood of the states as a Markov chain, or as independent draws if they are static."""
    size = variable.size
    before = np.roll(states, 1) if variable.dynamic else 0
    counts = np.bincount(before * size + states, minlength=size**2).reshape(size, size)
    return float(-(counts * np.log(np.maximum(counts, 1) / np.maximum(counts.sum(axis=1, keepdims=True), 1))).sum())
