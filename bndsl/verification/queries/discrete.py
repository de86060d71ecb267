"""The checks of discrete answers: a marginal, the table of a `joint`, and the states of a `map`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bndsl.verification.answer import Answer
from bndsl.verification.queries.claims import (
    ONLY_ROUGHLY,
    RARE,
    SMALL,
    Claim,
    Comparison,
    Key,
    Report,
    frequencies,
    mixing,
    probabilities,
    sharpened,
    sum_is_not_one,
)
from bndsl.verification.queries.posterior import Events
from bndsl.verification.record import Estimate
from bndsl_compiler.exact.static.query import most_probable
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.questions import Question, Target
from bndsl_compiler.sampling.queries.conditioning import distinct
from bndsl_compiler.sampling.queries.metropolis import Run
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_grammar.diagnostics import Error

_MOST_CELLS = 2000  # of a joint table that are compared with the chains, taking the most probable
_MOST_RIVALS = 4096  # of the states of a `map`
_SURELY_DRAWN = 30  # expected draws of a combination of states


class _Discrete(Claim):
    def __init__(self, problem: QueryProblem, targets: Sequence[Target], answer: Answer) -> None:
        self.answer, self.names = answer, [target.name for target in targets]
        self.states = {target.label: problem.network.variables[target.name].states or () for target in targets}
        self.shape = tuple(problem.network.variables[name].size for name in self.names)

    def key(self, combination: Iterable[Any]) -> Key:
        chosen = (states[state] for states, state in zip(self.states.values(), combination, strict=True))
        return ", ".join(self.states), ", ".join(chosen)

    def name(self, combination: Iterable[Any]) -> str:
        return "the probability of `{} = {}`".format(*self.key(combination))


class Table(_Discrete):
    """The probability of each combination of states. A cell is a combination's number in the flattened table."""

    def __init__(self, problem: QueryProblem, targets: Sequence[Target], answer: Answer, first: Run) -> None:
        super().__init__(problem, targets, answer)
        require_memory(32 * math.prod(self.shape), "the joint table", hint="Ask for fewer variables together.")
        self.claimed = self._read().ravel()
        self.compared = self._compared(first)
        self.small = np.flatnonzero(self.claimed < SMALL)
        if len(self.small):
            states = np.unravel_index(self.small, self.shape)
            self.events = Events(dict(zip(self.names, states, strict=True)), len(self.small))

    def contradictions(self) -> Iterator[str]:
        return sum_is_not_one(f"the probabilities of `{', '.join(self.states)}`", self.claimed)

    def weighed(self, probs: Floats) -> Iterable[Comparison]:
        return [probabilities(lambda at: self._cell_name(self.small[at]), self.claimed[self.small], probs)]

    def not_weighed(self) -> None:
        if len(self.small):
            self.answer["probs"].unchecked(ONLY_ROUGHLY)

    def sampled(self, run: Run, probs: Floats | None) -> list[Comparison]:
        positions = np.full(len(self.claimed), len(self.compared))
        positions[self.compared] = np.arange(len(self.compared))
        shares = _shares(positions[self._cells(run)], len(self.compared))
        return [frequencies(lambda at: self._cell_name(self.compared[at]), self.claimed[self.compared], shares)]

    def report(self, run: Run, probs: Floats | None) -> Report:
        """Give the rare cells the importance sampler's estimates, and share out the rest as the chains do."""
        table, found = self._frequencies(run), self.sampled(run, probs)[0].estimates(run.length)
        estimates = dict(zip(self.compared.tolist(), found, strict=True))
        if probs is not None:
            is_rare = (self.claimed[self.small] < RARE) & (probs.mean(axis=0) < RARE)
            rare, probs = self.small[is_rare], probs[:, is_rare]
            table[rare] = 0
            table *= max(0, 1 - probs.sum(axis=1).mean()) / (table.sum() or 1)
            table[rare] = probs.mean(axis=0)
            estimates = {cell: replace(estimate, value=float(table[cell])) for cell, estimate in estimates.items()}
            for cell, groups in zip(rare.tolist(), probs.T, strict=True):
                if cell in estimates:
                    estimates[cell] = sharpened(estimates[cell], groups)
        by_key = {self.key(np.unravel_index(cell, self.shape)): estimate for cell, estimate in estimates.items()}
        return self._json(table, by_key) | mixing(found), by_key

    def _read(self) -> Floats:
        (states,) = self.states.values()
        probs = self.answer["probs"]
        return np.array([probs[state].number() for state in states])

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


class JointTable(Table):
    def contradictions(self) -> Iterator[str]:
        given = self.answer["states"]
        listed = {label: [state.value for state in states] for label, states in given.items()}
        if given and list(listed.items()) != [(label, list(states)) for label, states in self.states.items()]:
            yield f"the table's axes are labelled {listed}, where the model has {self.states}"
        yield from super().contradictions()

    def _read(self) -> Floats:
        return self.answer["probs"].numbers(self.shape)

    def _compared(self, first: Run) -> Ints:
        return np.sort(np.argsort(-np.fmax(self._frequencies(first), self.claimed), kind="stable")[:_MOST_CELLS])

    def _json(self, table: Floats, estimates: dict[Key, Estimate]) -> dict[str, Any]:
        return {"probs": table.reshape(self.shape).tolist(), "se": {"probs": max(e.se for e in estimates.values())}}


class Explanation(_Discrete):
    """The most probable states. The first of the `candidates` is the claimed one, and the rest are its rivals."""

    def __init__(self, problem: QueryProblem, question: Question, answer: Answer, first: Run) -> None:
        super().__init__(problem, question.targets, answer)
        self.prob = answer["prob"].number()
        columns = [first.draws[name].ravel() for name in self.names]
        examples, numbers = distinct(columns, len(columns[0]))
        order = np.argsort(-(counts := np.bincount(numbers)), kind="stable")[:_MOST_RIVALS]
        visited, counts = np.stack([column[examples[order]] for column in columns], axis=1).astype(int), counts[order]
        claimed = self._read() if answer["states"] else visited[0]
        expected = np.fmin(self.prob * len(numbers), counts[0])
        rivals = [visited[counts >= max(expected, 8) / 4]]
        if expected < _SURELY_DRAWN and answer:
            rivals += self._unvisited_rivals(problem, question, claimed)
        others = np.concatenate(rivals)
        others = others[np.sort(np.unique(others, axis=0, return_index=True)[1])]
        self.candidates = np.vstack([claimed, others[(others != claimed).any(axis=1)]])
        if answer:
            self.events = Events(dict(zip(self.names, self.candidates.T, strict=True)), len(self.candidates))

    def weighed(self, probs: Floats) -> Iterable[Comparison]:
        best = probs[:, :1] if self.answer["states"] else probs[:, [probs.mean(axis=0).argmax()]]
        yield probabilities(lambda _: self.name(self.candidates[0]), np.array([self.prob]), best)
        bound = np.full(probs.shape[1] - 1, best.mean())
        rivals = probabilities(self._rival_name, bound, probs[:, 1:], slack=np.zeros(len(bound)))
        yield replace(rivals, at_most=True, negligible=1e-6 * bound)

    def not_weighed(self) -> None:
        if not self.prob >= SMALL:
            self.answer["prob"].unchecked(ONLY_ROUGHLY)
            self.answer["states"].unchecked(ONLY_ROUGHLY)

    def sampled(self, run: Run, probs: Floats | None) -> list[Comparison]:
        """Compare the claimed states, and the rival that was drawn most often."""
        shares = [
            np.all([run.draws[name] == state for name, state in zip(self.names, states, strict=True)], axis=0).mean(1)
            for states in self.candidates[:2]
        ]
        prob = np.array([self.prob])
        own = frequencies(lambda _: self.name(self.candidates[0]), prob, shares[0][:, None])
        return [own, *(frequencies(self._rival_name, prob, rival[:, None], at_most=True) for rival in shares[1:])]

    def report(self, run: Run, probs: Floats | None) -> Report:
        found = [comparison.estimates(run.length)[0] for comparison in self.sampled(run, probs)]
        estimate = sharpened(found[0], probs[:, 0]) if probs is not None and self.prob < RARE else found[0]
        states = {label: own[i] for (label, own), i in zip(self.states.items(), self.candidates[0], strict=True)}
        json = {"states": states, "prob": estimate.value, "se": estimate.se} | mixing(found)
        return json, {self.key(self.candidates[0]): estimate}

    def _read(self) -> Ints:
        given = self.answer["states"]
        if {label for label, _ in given.items()} != self.states.keys():
            raise given.malformed(f"an object with the keys {', '.join(self.states)}")
        for label, states in self.states.items():
            if not isinstance(given[label].value, str) or given[label].value not in states:
                raise given[label].malformed(f"the name of a state of `{label}`, in quotes")
        return np.array([states.index(given[label].value) for label, states in self.states.items()])

    def _unvisited_rivals(self, problem: QueryProblem, question: Question, claimed: Ints) -> list[Ints]:
        """Return all combinations if they are few. Otherwise try each change of one state, and the exact engine's."""
        if math.prod(self.shape) <= _MOST_RIVALS:
            return [np.indices(self.shape).reshape(len(self.shape), -1).T]
        self.answer["states"].unchecked(
            "there are too many other states to try, though none that was tried is more probable"
        )
        places = np.arange(len(self.shape))
        rivals = [np.where(places == at, np.arange(size)[:, None], claimed) for at, size in enumerate(self.shape)]
        with suppress(Error):
            offered = most_probable(problem.network, problem.parameters, question).states
            rivals.append(np.array([[offered[name] for name in self.names]]))
        return rivals

    def _rival_name(self, at: int) -> str:
        return f"{self.name(self.candidates[1 + at])}, which must not pass that of the `map`,"


def _shares(events: Ints, count: int) -> Floats:
    """Return the frequency in each chain of each of `count` events. The number `count` is none of them."""
    chains, length = events.shape
    totals = np.bincount((events + (count + 1) * np.arange(chains)[:, None]).ravel(), minlength=chains * (count + 1))
    return totals.reshape(chains, -1)[:, :-1] / length
