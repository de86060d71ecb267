"""The public interface for grouped tables. `learning.api` fits them."""

from __future__ import annotations

from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.exact.groups.general.posterior import general_posterior
from bndsl_compiler.exact.groups.mixed.api import mixed_loglik, mixed_posterior
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Ints, Parameters
from bndsl_compiler.ir.results import GroupedLoglik, LevelPosterior
from bndsl_compiler.ir.rows import Rows


def grouped_loglik(network: Network, parameters: Parameters, rows: Rows) -> GroupedLoglik:
    """Return the log likelihood of the table, with the latent group variables integrated out."""
    return mixed_loglik(network, parameters, rows) or GroupedModel(network, rows).solve(parameters).total


def level_posterior(
    network: Network, parameters: Parameters, rows: Rows, at: Ints, fine: bool = False
) -> LevelPosterior:
    """Return the posterior of the latent group variables of the rows `at`, given the whole table.

    With `fine`, a single number that is not Gaussian has nodes enough to show its distribution as well.
    """
    return mixed_posterior(network, parameters, rows, at) or general_posterior(network, parameters, rows, at, fine)
