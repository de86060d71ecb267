"""Learn a graph, by structural EM (Friedman, 1997) where values are missing, and bootstrap its edges."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from bndsl_compiler.exact.discovery.graphs import Constraints, Graph, adjacency
from bndsl_compiler.exact.discovery.imputation import (
    impute_from_marginals,
    impute_from_posterior,
    observed_of,
    with_copies,
)
from bndsl_compiler.exact.discovery.scores import Observed, Scores
from bndsl_compiler.exact.discovery.tabu_search import tabu_search
from bndsl_compiler.exact.learning.learn import learn
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.progress import listening, report_progress
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions, Program
from bndsl_grammar.diagnostics import Error, error, listing

_MOST_ROUNDS = 20


@dataclass(frozen=True, slots=True)
class LearnedGraph:
    graph: Graph
    bic: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class StructureLearner:
    variables: Sequence[Variable]
    constraints: Constraints
    program_of: Callable[[Graph], Program]  # the graph as a model with nothing learned

    def find(self, rows: Rows, rng: np.random.Generator, resampled: bool = False) -> LearnedGraph:
        observed = observed_of(self.variables, rows)
        if observed.all():
            scores = Scores(self.variables, rows)
        else:
            # Only the observed values of this table are read.
            plain = Scores(self.variables, impute_from_marginals(rows, np.random.default_rng(0)))
            rows = with_copies(original := rows, np.asarray(~observed.all(axis=0)))
            known = Observed(observed_of(self.variables, rows), cache(partial(plain.learnable_cells, observed)))
            scores = Scores(self.variables, impute_from_marginals(rows, rng), known)
        if not resampled:
            self._check_required(scores)
        if not observed.all():
            return self._structural_em(original, rows, scores, rng, resampled)
        graph = tabu_search(scores, self.constraints, self.constraints.required)
        return LearnedGraph(graph, scores.bic(graph))

    def support(self, rows: Rows, resamples: int, rng: np.random.Generator) -> tuple[Floats, int]:
        """Return how many bootstrap resamples join each pair of variables, and how many could be learned from."""
        joined, done = np.zeros((len(self.variables),) * 2), 0
        weights = np.ones(rows.count) if rows.weights is None else rows.weights
        for number in range(resamples):
            report_progress(f"resample {number + 1} of {resamples}", number / resamples)
            drawn = rng.multinomial(min(round(rows.total_weight), 2**62), weights / weights.sum())
            resample = replace(rows, weights=drawn.astype(float)).take(np.flatnonzero(drawn))
            with listening(None), suppress(Error):  # it may have lost the few rows that observe some column
                joined += adjacency(self.find(resample, rng, resampled=True).graph)
                done += 1
        return joined + joined.T, done

    def _structural_em(
        self, rows: Rows, copies: Rows, scores: Scores, rng: np.random.Generator, rough: bool
    ) -> LearnedGraph:
        """Search on imputed rows, fit that graph to the real rows by EM, and impute again from the fit.

        The imputations only propose graphs: the one kept has the best BIC on the observed values.
        """
        options = LearnOptions(restarts=1, tolerance=1e-4 if rough else 1e-8)
        constraints, best, notes = self.constraints, LearnedGraph(self.constraints.required, math.inf), []
        start, tried, misses = constraints.required, set[Graph](), 0
        while len(tried) < _MOST_ROUNDS and misses < (1 if rough else 2):
            if (graph := tabu_search(scores, constraints, start)) in tried:
                break
            program = self.program_of(graph)
            try:
                fit = learn(program.network, program.parameters, rows, options, rng)
                filled = impute_from_posterior(program.network, fit.parameters, copies, rng)
            except Error as failure:
                fewer = max(map(len, graph)) - 1
                if fewer < max(map(len, constraints.required)):
                    raise
                constraints, start = replace(constraints, max_parents=fewer), constraints.required
                notes = [f"The search was held to {fewer} parents, since with more {failure.diagnostics[0].message}."]
                continue
            tried.add(start := graph)
            bic = 2 * (sum(map(scores.penalty, range(len(graph)), graph)) - fit.loglik)
            if bic < best.bic - 0.01:
                best = LearnedGraph(graph, bic)
            else:
                misses += 1
            scores = Scores(self.variables, filled, scores.observed)
        return replace(best, notes=tuple(notes))

    def _check_required(self, scores: Scores) -> None:
        for child, parents in enumerate(self.constraints.required):
            if scores.family(child, parents) > -math.inf and scores.identified(child, parents):
                continue
            name, given = self.variables[child].name, listing(self.variables[parent].name for parent in sorted(parents))
            if not parents:
                raise error(f"`{name}` hardly varies, so it has no variance to learn", hint="Leave the column out.")
            hint = (
                "A combination of states has too few rows, or the parents are collinear or leave no variance.\n"
                "Require fewer arrows into it."
            )
            raise error(f"`{name}` cannot be learned with {given} as its required parents", hint=hint)
