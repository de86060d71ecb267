"""The `random` step: random values for parameters, from which `simulate` can make data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bndsl.core.state import AnyModel
from bndsl_compiler.exact.learning.api import random_values


def randomise(model: AnyModel, names: Sequence[str], rng: np.random.Generator, priors: bool = False) -> AnyModel:
    """Return the model with random values for the named parameters or, with no names, for all that are unset."""
    values = random_values(model.network, model.program.parameters, names, rng)
    if priors:
        from bndsl_compiler.exact.posterior.api import prior_values

        values = prior_values(model.network, values, names or list(model.unset), rng)
    return model.revalue(values)
