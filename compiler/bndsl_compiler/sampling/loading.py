"""Loads generated source code as a Python module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
from scipy import special

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.sampling.source import numpyro_source


@lru_cache(maxsize=8)
def load_module(source: str) -> ModuleType:
    module = ModuleType("numpyro_model")
    exec(compile(source, "<NumPyro model>", "exec", dont_inherit=True), module.__dict__)
    return module


def model_function(network: Network, parameters: Parameters | None = None) -> Callable[..., Any]:
    """Return the network as a NumPyro model with a sample site for each node, which computes in its caller's precision.

    Without `parameters`, the network must have no literals, and the caller passes every value to the model.
    """
    if parameters is None:
        parameters = {name: np.zeros(parameter.shape) for name, parameter in network.parameters.items()}
    return load_module(numpyro_source(network, parameters, sample_all=True)).model


def derivation(network: Network) -> Callable[[Parameters], Parameters]:
    """Return the generated function that adds the derived parameters to the others. It runs on NumPy, uncompiled."""
    if all(parameter.formula is None for parameter in network.parameters.values()):
        return dict
    declared = {name: replace(p.without_prior(), literal=False) for name, p in network.parameters.items()}
    zeros = {name: np.zeros(parameter.shape) for name, parameter in declared.items()}
    module = load_module.__wrapped__(numpyro_source(Network({}, {}, declared), zeros))
    vars(module).update(jnp=np, special=special)
    return module.with_derived
