"""The end of a fit whose E step was approximate."""

from __future__ import annotations

from dataclasses import replace

from bndsl_compiler.exact.groups.general.model import GroupedModel
from bndsl_compiler.exact.learning.derivatives.surface import Surface
from bndsl_compiler.exact.learning.nonlinear.ascent import Ascent
from bndsl_compiler.exact.learning.source import LocalRows
from bndsl_compiler.exact.quadrature.methods import PLAIN_LAPLACE
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.steps import LearnOptions


def finished(network: Network, fit: Fit, rows: Rows, options: LearnOptions) -> Fit:
    """Score the fit by the finer rule of an answer, which has an error estimate.

    Under Laplace's method EM stops only near the maximum, so BFGS on differences of the objective goes the rest.
    """
    if fit.approximate == PLAIN_LAPLACE and fit.converged:
        surface = Surface(network, fit.parameters, LocalRows(rows), by_differences=True)
        ascent = Ascent(surface, network.parameters, fit.parameters)
        ascent.run(options.iterations, options.tolerance)
        trace = (*fit.trace, *ascent.trace)
        fit = replace(fit, parameters=ascent.values, trace=trace, iterations=len(trace), converged=ascent.converged)
    loglik, method, error = GroupedModel(network, rows).possible(fit.parameters).total
    return replace(fit, loglik=loglik, approximate=method, error=error)
