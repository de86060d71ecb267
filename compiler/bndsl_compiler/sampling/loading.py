"""Loads generated source code as a Python module."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.sampling.source import numpyro_source


@lru_cache(maxsize=8)
def load_module(source: str) -> ModuleType:
    module = ModuleType("numpyro_model")
    exec(compile(source, "<NumPyro model>", "exec", dont_inherit=True), module.__dict__)
    return module


def model_function(network: Network, parameters: Parameters | None = None) -> Callable[..., Any]:
    """Return the network as a plain NumPyro model, which computes in its caller's precision.

    Without `parameters`, the network must have no literals, and the caller passes every value to the model.
    """
    if parameters is None:
        parameters = {name: np.zeros(parameter.shape) for name, parameter in network.parameters.items()}
    return load_module(numpyro_source(network, parameters)).model
