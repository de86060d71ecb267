"""Sets up the sampler for a question, and draws from its posterior under the NumPyro model.

The exact engine's junction tree serves only as a proposal. Its draws are weighted by the NumPyro model's density, and
mixed with others that do not depend on it, so a fault in that engine can slow the sampler but cannot bias it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from bndsl_compiler.exact.static.inference import Inference
from bndsl_compiler.exact.static.observation_pattern import pattern_of_rows
from bndsl_compiler.exact.static.plan import plan_inference
from bndsl_compiler.exact.static.relevance import require_inputs
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.queries.adaptation import adapted_proposal
from bndsl_compiler.sampling.queries.importance import ImportanceSampler
from bndsl_compiler.sampling.queries.metropolis import Draws, runs
from bndsl_compiler.sampling.queries.problem import QueryProblem, prepare_query
from bndsl_compiler.sampling.queries.proposal import ConditionalTable, Proposal
from bndsl_compiler.sampling.queries.tables import why_no_tables
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import Error


def query_draws(
    network: Network, parameters: Parameters, question: Question, rng: np.random.Generator, draws: int | None = None
) -> Iterator[Draws]:
    """Yield independent chains of equally weighted draws of the targets' variables, and then the same twice as long.

    The network is static or unrolled, and each chain first keeps `draws`. Nothing is yielded if sampling fails.
    """
    with suppress(Unchecked):
        problem = checked_query(network, parameters, question)
        sampler = ImportanceSampler(problem, exact_proposal(problem) or adapted_proposal(problem, rng))
        yield from (run.draws for run in runs(sampler, rng, draws))


def checked_query(network: Network, parameters: Parameters, question: Question) -> QueryProblem:
    """Prepare a question for the sampler. Raise an error if it lacks an input or a policy."""
    problem = prepare_query(network, parameters, question)
    pattern = pattern_of_rows(problem.network, _row(problem))
    require_inputs(problem.network, set(problem.network.variables), pattern)
    return problem


def exact_proposal(problem: QueryProblem) -> Proposal | None:
    """Return the exact posterior of the states upstream of the evidence, or None if the exact engine has none."""
    if problem.ranges or why_no_tables(problem):
        return None
    row = _row(problem)
    try:
        plan = plan_inference(problem.network, pattern_of_rows(problem.network, row))
        collected = Inference(plan, problem.parameters, row, placed=False).collect()
    except Error:
        return None
    # After the collect pass, a clique's table is the distribution of its own variables given its others.
    tables = []
    for clique, potential in zip(collected.tree.cliques, collected.potentials, strict=False):
        sizes = list(zip(clique.scope, clique.shape, strict=True))
        own, given = dict(sizes[: clique.eliminated]), dict(sizes[clique.eliminated :])
        tables.append(ConditionalTable(own, given, potential.reshape(math.prod(own.values()), -1)))
    return Proposal(tables[::-1]) if collected.log_total[0] > -np.inf else None


def _row(problem: QueryProblem) -> Rows:
    """Return the evidence, as a table of one row."""
    columns = {name: value[..., None] for name, value in problem.observed.items()}
    return Rows(1, columns, likelihoods={name: weights[:, None] for name, weights in problem.likelihoods.items()})
