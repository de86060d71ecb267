"""Posterior summaries as JSON. This module does not import JAX."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from bndsl.verification.record import finite_or_none
from bndsl_compiler.exact.learning.api import RowSource
from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, Kind, Parameter, Structure
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows

SUMMARY_KEYS = ("mean", "sd", "lower", "upper")
QUANTITIES = ("mean", "sd", "2.5%", "97.5%")  # their names among a verdict's estimates


class Summary(Protocol):
    """A parameter's posterior mean, standard deviation and 95% credible interval, with NaN where undefined."""

    @property
    def mean(self) -> Floats: ...
    @property
    def sd(self) -> Floats: ...
    @property
    def lower(self) -> Floats: ...
    @property
    def upper(self) -> Floats: ...


def exact_posterior_summary(network: Network, rows: Rows | RowSource, fit: Fit) -> dict[str, Any] | None:
    """Return the summary as strict JSON, or None if the posterior has no closed form."""
    posterior = conjugate_posterior(network, rows, fit)
    return summary_json(network, posterior.marginals()) if posterior else None


def summary_json(network: Network, summaries: Mapping[str, Summary]) -> dict[str, Any]:
    return {
        name: {key: finite_or_none(getattr(summaries[name], key)) for key in SUMMARY_KEYS}
        for name in network.parameters
        if name in summaries
    }


def distinct_entries(parameter: Parameter) -> Flags:
    """Flag the entries that repeat no other, as tied cells, lower triangles and spherical variances do."""
    indices = np.indices(parameter.shape)
    own = indices[len(parameter.indexes) :]
    tied_axes = len(parameter.indexes) if parameter.tied else 0
    distinct = ~indices[:tied_axes].any(axis=0)
    if parameter.structure is Structure.SPHERICAL:
        return np.asarray(distinct & ~own.any(axis=0))
    if parameter.kind is Kind.VARIANCE and len(own) == 2:
        return np.asarray(distinct & (own[0] <= own[1]))
    return np.asarray(distinct)
