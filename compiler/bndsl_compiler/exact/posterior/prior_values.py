"""One draw from the written priors, for simulation from the prior predictive distribution."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bndsl_compiler.exact.learning.posterior.priors import JointPrior
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.priors import generalised, is_proper
from bndsl_grammar.diagnostics import error, listing


def prior_values(network: Network, values: Parameters, names: Collection[str], rng: np.random.Generator) -> Parameters:
    """Return the values with the free entries of these parameters drawn from their priors."""
    declared = network.parameters
    written = {name: generalised(p, p.prior) if p.prior else p.general_prior for name, p in declared.items()}
    priors = {name: prior for name in names if (prior := written[name]) and is_proper(declared[name], prior)}
    if lacking := [name for name in names if name not in priors]:
        hint = f"Write one, as in `prior {lacking[0]} ~ …`, or give a value."
        raise error(f"there is no proper prior to draw {listing(lacking)} from", hint=hint)
    drawn = JointPrior(declared, priors).draws(values, 1, rng)
    return {**values, **{name: np.array(drawn[name][0]) for name in priors}}
