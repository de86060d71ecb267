"""The checks of discrete answers: a marginal, the table of a `joint`, and the states of a `map`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bndsl.verification.answer import Answer, rounding
from bndsl.verification.queries.claims import (
    SMALL,
    ChainComparison,
    Claim,
    Expectation,
    Key,
    Report,
    frequencies,
    is_small,
    mixing,
    named,
    only_roughly,
    sum_is_not_one,
    wrong_probabilities,
)
from bndsl.verification.record import Estimate
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.sampling.queries.conditioning import distinct
from bndsl_compiler.sampling.queries.marginals import Summation
from bndsl_compiler.sampling.queries.metropolis import Run
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.tables import why_no_tables
from bndsl_compiler.sampling.unchecked import Unchecked

_MOST_CELLS = 2000  # of a joint table that are compared with the chains, taking the most probable
_TIED = 1e-6  # the relative difference within which states count as equally probable


class _DiscreteClaim(Claim):
    def __init__(self, problem: QueryProblem, targets: Sequence[Target], answer: Answer) -> None:
        super().__init__(problem, answer)
        self.names = [target.name for target in targets]
        self.states = {target.label: problem.network.variables[target.name].states or () for target in targets}
        self.shape = tuple(problem.network.variables[name].size for name in self.names)

    def key(self, combination: Iterable[int | np.integer]) -> Key:
        chosen = (states[state] for states, state in zip(self.states.values(), combination, strict=True))
        return ", ".join(self.states), ", ".join(chosen)

    def name(self, combination: Iterable[int | np.integer]) -> str:
        return "the probability of `{} = {}`".format(*self.key(combination))

    def expectation(self, combination: Any, part: Answer, estimate: Estimate) -> Expectation:
        states = dict(zip(self.names, map(int, combination), strict=True))
        weighted = partial(self.problem.with_states, states)
        return Expectation(self.name(combination), self.key(combination), part, estimate, weighted)


class MarginalClaim(_DiscreteClaim):
    """The probability of each combination of states. A cell is a combination's number in the flattened table."""

    def __init__(self, problem: QueryProblem, targets: Sequence[Target], answer: Answer, first: Run) -> None:
        super().__init__(problem, targets, answer)
        require_memory(32 * math.prod(self.shape), "the joint table", hint="Ask for fewer variables together.")
        self.claimed = self._read().ravel()
        self.compared = self._compared(first)
        self.scope = tuple(self.names) if answer and not why_no_tables(problem, self.names) else None
        self._summed: Floats | None = None

    def contradictions(self) -> Iterator[str]:
        return sum_is_not_one(f"the probabilities of `{', '.join(self.states)}`", self.claimed)

    def summed(self, probs: Floats) -> Iterator[str]:
        self._summed = probs
        return wrong_probabilities(self._cell_name, self.claimed, probs)

    def not_summed(self, reason: str) -> None:
        if len(self.compared) < len(self.claimed):
            self.answer["probs"].unchecked(only_roughly(reason))

    def expectations(self, run: Run) -> Iterator[Expectation]:
        for cell, estimate in zip(self.compared, self.sampled(run)[0].estimates(run.length), strict=True):
            if is_small(estimate):
                yield self.expectation(np.unravel_index(cell, self.shape), self.answer["probs"], estimate)

    def sampled(self, run: Run) -> list[ChainComparison]:
        positions = np.full(len(self.claimed), len(self.compared))
        positions[self.compared] = np.arange(len(self.compared))
        shares = _shares(positions[self._cells(run)], len(self.compared))
        return [frequencies(lambda at: self._cell_name(self.compared[at]), self.claimed[self.compared], shares)]

    def report(self, run: Run) -> Report:
        found = self.sampled(run)[0].estimates(run.length)
        if self._summed is not None:
            found = [replace(e, summed=p) for e, p in zip(found, self._summed[self.compared].tolist(), strict=True)]
        keys = (self.key(np.unravel_index(cell, self.shape)) for cell in self.compared)
        estimates = {key: self.best(key, estimate) for key, estimate in zip(keys, found, strict=True)}
        table = self._frequencies(run)
        if self.integrated:
            table[self.compared] = [estimate.value for estimate in estimates.values()]
            estimates = {key: replace(e, value=e.value / float(table.sum())) for key, e in estimates.items()}
        return self._json(table / table.sum(), estimates) | mixing(found), estimates

    def _read(self) -> Floats:
        (states,) = self.states.values()
        probs = self.answer["probs"]
        return np.array([probs[state].stated() for state in states])

    def _compared(self, first: Run) -> Ints:
        return np.arange(len(self.claimed))

    def _json(self, table: Floats, estimates: dict[Key, Estimate]) -> dict[str, Any]:
        by_state = {state: estimate for (_, state), estimate in estimates.items()}
        return {"probs": {s: e.value for s, e in by_state.items()}, "se": {s: e.se for s, e in by_state.items()}}

    def _cells(self, run: Run) -> Any:
        return np.ravel_multi_index([run.draws[name] for name in self.names], self.shape)

    def _frequencies(self, run: Run) -> Floats:
        cells = self._cells(run).ravel()
        return np.bincount(cells, minlength=len(self.claimed)) / len(cells)

    def _cell_name(self, cell: int) -> str:
        return self.name(np.unravel_index(cell, self.shape))


class CountRangeClaim(Claim):
    """The probability that a count lies in a range."""

    def __init__(self, problem: QueryProblem, target: Target, answer: Answer) -> None:
        super().__init__(problem, answer)
        self.name, self.inside = target.name, target.states(problem.network.variables[target.name])
        self.key, self._name = (target.label, "prob"), named(f"the probability of `{target.label}`")
        self.claimed = answer["prob"].stated((1,))
        self.scope = (self.name,) if answer and not why_no_tables(problem, [self.name]) else None
        self._summed: float | None = None

    def summed(self, probs: Floats) -> Iterator[str]:
        self._summed = float(probs[self.inside].sum())
        return wrong_probabilities(self._name, self.claimed, self._summed)

    def expectations(self, run: Run) -> Iterator[Expectation]:
        if is_small(estimate := self.sampled(run)[0].estimates(run.length)[0]):
            weighted = partial(self.problem.with_states, {self.name: self.inside})
            yield Expectation(self._name(0), self.key, self.answer["prob"], estimate, weighted)

    def sampled(self, run: Run) -> list[ChainComparison]:
        return [frequencies(self._name, self.claimed, _shares(1 - np.isin(run.draws[self.name], self.inside), 1))]

    def report(self, run: Run) -> Report:
        estimate = replace(self.best(self.key, *self.sampled(run)[0].estimates(run.length)), summed=self._summed)
        return {"prob": estimate.value, "se": estimate.se} | mixing([estimate]), {self.key: estimate}


class JointClaim(MarginalClaim):
    """The table of a `joint`, whose axes are labelled and may be in any order."""

    def contradictions(self) -> Iterator[str]:
        if not self._labels_fit():
            yield f"the table's axes are labelled {self._axes()}, where the model has {self.states}"
        yield from super().contradictions()

    def _read(self) -> Floats:
        """Return the table in the order of the question and the model, whichever order its labels give."""
        axes = self._axes() if self._labels_fit() else self.states
        table = self.answer["probs"].stated(tuple(map(len, axes.values())))
        table = table.transpose([list(axes).index(label) for label in self.states])
        return table[np.ix_(*([axes[label].index(state) for state in own] for label, own in self.states.items()))]

    def _axes(self) -> Mapping[str, Sequence[str]]:
        return {label: [str(s.value) for s in states] for label, states in self.answer["states"].items()} or self.states

    def _labels_fit(self) -> bool:
        axes = self._axes()
        return axes.keys() == self.states.keys() and all(sorted(axes[k]) == sorted(self.states[k]) for k in axes)

    def _compared(self, first: Run) -> Ints:
        return np.sort(np.argsort(-np.fmax(self._frequencies(first), self.claimed), kind="stable")[:_MOST_CELLS])

    def _json(self, table: Floats, estimates: dict[Key, Estimate]) -> dict[str, Any]:
        return {"probs": table.reshape(self.shape).tolist(), "se": {"probs": max(e.se for e in estimates.values())}}


class MapClaim(_DiscreteClaim):
    """The most probable states. The first of the `candidates` is the claimed one, and a second is its rival."""

    def __init__(self, problem: QueryProblem, targets: Sequence[Target], answer: Answer, first: Run) -> None:
        super().__init__(problem, targets, answer)
        self.prob = float(answer["prob"].stated())
        self.sums = Summation(problem, self.names)
        self.scope = () if answer and not why_no_tables(problem, self.names) else None
        self.needs_sums = bool(answer["states"])
        self._summed: float | None = None
        columns = [first.draws[name].ravel() for name in self.names]
        examples, numbers = distinct(columns, len(columns[0]))
        commonest = examples[np.argsort(-np.bincount(numbers), kind="stable")[:2]]
        visited = np.stack([column[commonest] for column in columns], axis=1).astype(int)
        claimed = self._read() if answer["states"] else visited[0]
        rivals = visited[(visited != claimed).any(axis=1)]
        self.candidates = [claimed, rivals[0]] if len(rivals) else [claimed]

    def summed(self, probs: Floats) -> Iterator[str]:
        name = self.name(self.candidates[0])
        own = math.nan  # NumPyro's probability of the claimed states
        try:
            slack = rounding(self.prob) + self.sums.error * min(self.prob, 1)
            if self.answer["states"]:
                own = self.sums.probability(dict(zip(self.names, self.candidates[0].tolist(), strict=True)))
                self._summed = own
                yield from wrong_probabilities(named(name), self.prob, own, slack)
            greatest = self.sums.greatest_probability(self.names)
        except Unchecked as reason:
            if math.isnan(own) and self.prob < SMALL:
                self.answer["prob"].unchecked(only_roughly(str(reason)))
            self.not_summed(str(reason))
            return
        if own < (1 - _TIED - self.sums.error) * greatest:
            yield f"{name} is {own:.6g} by NumPyro, where other states have {greatest:.6g}"
        yield from wrong_probabilities(named("the greatest probability of any states"), self.prob, greatest, slack)

    def not_summed(self, reason: str) -> None:
        if not self.prob >= SMALL:
            self.answer["states"].unchecked(f"other states may be more probable, since {reason}")

    def expectations(self, run: Run) -> Iterator[Expectation]:
        if is_small(estimate := self.sampled(run)[0].estimates(run.length)[0]):
            yield self.expectation(self.candidates[0], self.answer["prob"], estimate)

    def sampled(self, run: Run) -> list[ChainComparison]:
        """Compare the claimed states, and the others that were drawn most often."""
        shares = [
            np.all([run.draws[name] == state for name, state in zip(self.names, states, strict=True)], axis=0).mean(1)
            for states in self.candidates
        ]
        prob = np.array([self.prob])
        own = frequencies(named(self.name(self.candidates[0])), prob, shares[0][:, None])
        return [own, *(frequencies(self._rival_name, prob, rival[:, None], at_most=True) for rival in shares[1:])]

    def report(self, run: Run) -> Report:
        found = [comparison.estimates(run.length)[0] for comparison in self.sampled(run)]
        estimate = found[0]
        states = {label: own[i] for (label, own), i in zip(self.states.items(), self.candidates[0], strict=True)}
        json = {"states": states, "prob": estimate.value, "se": estimate.se} | mixing(found)
        return json, {self.key(self.candidates[0]): replace(estimate, summed=self._summed)}

    def _read(self) -> Ints:
        given = self.answer["states"]
        if {label for label, _ in given.items()} != self.states.keys():
            raise given.malformed(f"an object with the keys {', '.join(self.states)}")
        for label, states in self.states.items():
            if not isinstance(given[label].value, str) or given[label].value not in states:
                raise given[label].malformed(f"the name of a state of `{label}`, in quotes")
        return np.array([states.index(given[label].value) for label, states in self.states.items()])

    def _rival_name(self, _: int) -> str:
        return f"{self.name(self.candidates[1])}, which must not pass that of the `map`,"


def _shares(events: Ints, count: int) -> Floats:
    """Return the frequency in each chain of each of `count` events. The number `count` is none of them."""
    chains, length = events.shape
    totals = np.bincount((events + (count + 1) * np.arange(chains)[:, None]).ravel(), minlength=chains * (count + 1))
    return totals.reshape(chains, -1)[:, :-1] / length
