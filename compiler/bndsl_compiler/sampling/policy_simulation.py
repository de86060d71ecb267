"""Monte Carlo simulation of a policy's total utility, by ancestral sampling from the generated model."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpyro import handlers

from bndsl_compiler.ir.graph import ancestors
from bndsl_compiler.ir.network import Network, term_refs
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.transforms.censoring import uncensored
from bndsl_compiler.sampling.evaluation import numeric_value, numpy_model, probabilities


def total_utilities(network: Network, parameters: Parameters, runs: int, rng: np.random.Generator) -> Floats:
    """Return the total utility of each run, in a static network whose decisions have policies."""
    network = uncensored(network)
    needed = ancestors(network, [ref.name for u in network.utilities for term in u.terms for ref in term_refs(term)])
    variables = {name: variable for name, variable in network.variables.items() if name in needed}
    network = replace(network, variables=variables, nodes={n: c for n, c in network.nodes.items() if n in needed})

    def draw(name: str, distribution: Any) -> Any:
        if not variables[name].discrete:
            return numeric_value(distribution, rng.standard_normal((runs, variables[name].size)))
        *below, total = accumulate(probabilities(distribution))
        return (np.reshape(below, (len(below), len(total))) <= rng.random(runs) * total).sum(0)

    sites = handlers.trace(numpy_model(network, parameters, {})).get_trace(draw, runs)
    return sum((sites[name]["value"] for name in {u.name: None for u in network.utilities}), np.zeros(runs))
