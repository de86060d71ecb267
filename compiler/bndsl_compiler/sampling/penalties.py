"""The penalty that `regularize` subtracts from the log likelihood of each row that uses a variance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from bndsl_compiler.ir.network import Argument, Case, Network, Ref, case_parameters
from bndsl_compiler.sampling.summands import Arrays


def penalised_nodes(network: Network) -> list[str]:
    """Return the nodes that use a regularized variance."""
    regularized = {name for name, parameter in network.parameters.items() if parameter.regularizer}
    return [name for name, cases in network.nodes.items() if any(regularized & {*case_parameters(c)} for c in cases)]


def row_penalty(cases: Sequence[Case], penalties: Arrays, state: Callable[[Ref], Array], step: int = 1) -> Array:
    """Return the penalty of the variance that a node uses, given its parents' states and the time step."""
    chosen = jnp.zeros(())
    for case in sorted(cases, key=lambda case: case.steps is None)[::-1]:
        noise = next((one for one in case.distribution.arguments if one.parameter in penalties), Argument())
        table = penalties.get(noise.parameter)
        holds = [jnp.isin(state(condition.ref), np.array(condition.states)) for condition in case.guard]
        if case.steps is not None:
            holds += [jnp.asarray(step >= case.steps.start), jnp.asarray(step < case.steps.stop)]
        penalty = 0.0 if table is None else table[tuple(map(state, noise.indexes))]
        chosen = jnp.where(reduce(jnp.logical_and, holds, jnp.array(True)), penalty, chosen)
    return chosen
