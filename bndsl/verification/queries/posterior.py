"""Draws from the posterior of a question under the NumPyro model, for any check that needs them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.sampling.queries.draws import Draws
from bndsl_compiler.sampling.queries.problem import prepare_query
from bndsl_compiler.sampling.queries.selection import choose_sampler


def posterior_draws(
    network: Network, parameters: Parameters, question: Question, rng: np.random.Generator, draws: int | None = None
) -> Iterator[Draws]:
    """Yield independent chains of equally weighted draws of the targets' variables, and then the same twice as long.

    The network is static or unrolled, and each chain first keeps `draws`. Nothing is yielded if sampling fails.
    """
    sampler = choose_sampler(prepare_query(network, parameters, question), rng)
    return sampler.runs(draws) if sampler else iter(())
