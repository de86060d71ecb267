"""Sends a mixed model to its own engine, which is loaded only then, and any other model to the general one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.degenerate.identification import Identification
from bndsl_compiler.exact.learning.derivatives.standard_errors import StandardErrors
from bndsl_compiler.exact.learning.derivatives.standard_errors import standard_errors as general_errors
from bndsl_compiler.exact.learning.learn import learn as general_fit
from bndsl_compiler.exact.learning.nonlinear.identification import identify as general_identification
from bndsl_compiler.exact.learning.source import RowSource, source_of
from bndsl_compiler.ir.groups import latent_variables
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.priors import general_priors, without_priors
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions


def learn(
    network: Network,
    parameters: Parameters,
    rows: Rows | RowSource,
    options: LearnOptions,
    seed: int | np.random.Generator,
) -> Fit:
    """Fit any network. `parameters` holds the values that the user supplied, and NaN elsewhere."""
    starts: list[Parameters] = []
    if general_priors(network.parameters):
        from bndsl_compiler.exact.learning.posterior.mode import mode_starts

        def fitted(rough: Network, given: Parameters) -> Parameters:
            return learn(rough, given, rows, options, seed).parameters

        starts = mode_starts(network, parameters, fitted, np.random.default_rng(seed))
    if _has_effects(network, rows) or options.reml:
        from bndsl_compiler.exact.groups.mixed.api import learn_mixed

        if fit := learn_mixed(network, parameters, rows, options, np.random.default_rng(seed), starts):
            return fit
    return general_fit(network, parameters, rows, options, seed, starts)


def standard_errors(
    network: Network, fit: Fit, rows: Rows | RowSource, unidentified: Collection[str] = ()
) -> StandardErrors:
    """Invert the observed information. `unidentified` is what `identify` names."""
    if _has_effects(network, rows) or fit.restricted_loglik is not None:
        from bndsl_compiler.exact.groups.mixed.api import mixed_errors

        if errors := mixed_errors(network, fit, rows, unidentified):
            return errors
    return general_errors(network, fit, rows, unidentified)


def identify(network: Network, parameters: Parameters, rows: Rows | RowSource) -> Identification:
    """Find what the data alone identifies at these values."""
    if general_priors(network.parameters):
        network = replace(network, parameters=without_priors(network))
    if _has_effects(network, rows):
        from bndsl_compiler.exact.groups.mixed.api import mixed_identification

        if found := mixed_identification(network, parameters, rows):
            return found
    return general_identification(network, parameters, rows)


def _has_effects(network: Network, rows: Rows | RowSource) -> bool:
    """Where every level shows its variables, the general engine has closed forms."""
    return network.grouped and bool(latent_variables(network, source_of(rows).sample(network)))
