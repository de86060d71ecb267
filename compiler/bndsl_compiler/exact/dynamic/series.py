"""The entry points for dynamic networks: likelihood, filtering, smoothing, forecasting and decoding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.dynamic.decoding import decode_series
from bndsl_compiler.exact.dynamic.description import describe_method
from bndsl_compiler.exact.dynamic.e_step import SeriesExpectation
from bndsl_compiler.exact.dynamic.forecasting import extended
from bndsl_compiler.exact.dynamic.logs import sums_by
from bndsl_compiler.exact.dynamic.marginals import in_rows, row_marginals
from bndsl_compiler.exact.static.errors import NotExact, NotExactInSeries
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import Rows

__all__ = [
    "SeriesExpectation",
    "decode_series",
    "describe_method",
    "filter_series",
    "forecast_series",
    "series_logliks",
    "smooth_series",
]


def series_logliks(network: Network, parameters: Parameters, rows: Rows) -> tuple[Floats, str]:
    """Return log p(y_t | y_1:t-1) for each row, and the name of the approximation, if there is one."""
    found = row_marginals(network, parameters, rows, (), False, np.zeros(rows.count, bool))
    return found.logliks, found.approximate


def filter_series(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> RowMarginals:
    """Return the filtered marginals p(z_t | y_1:t) of the targets in each row."""
    return row_marginals(network, parameters, _unweighted(rows), targets, False, np.ones(rows.count, bool))


def smooth_series(network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target]) -> RowMarginals:
    """Return the smoothed marginals p(z_t | y_1:T) of the targets in each row."""
    return row_marginals(network, parameters, _unweighted(rows), targets, True, np.ones(rows.count, bool))


def forecast_series(
    network: Network, parameters: Parameters, rows: Rows, targets: Sequence[Target], horizon: int
) -> RowMarginals:
    """Return the marginals of the steps ahead, sequence after sequence, and the `logliks` of the data's own rows."""
    longer, ahead, origins = extended(network, rows, {target.name for target in targets}, horizon)
    try:
        found = row_marginals(network, parameters, longer, targets, False, ahead)
    except NotExactInSeries as refusal:
        if not ahead[refusal.row]:
            raise
        hint = "Ask a `query` step for the later steps, which `bndsl run` or `bndsl.run` answers by sampling."
        if lag := refusal.lag:
            exact = "one step ahead is" if lag == 1 else f"{lag} steps ahead are"
            hint = f"Only {exact} exact: give `horizon = {lag}`. {hint}"
        message = f"{refusal.cause.message} in the steps ahead"
        raise NotExact(replace(refusal.cause, message=message, hint=hint)) from None
    marginals = {label: in_rows(marginal, np.flatnonzero(ahead)) for label, marginal in found.marginals.items()}
    return RowMarginals(marginals, sums_by(origins, found.logliks * ~ahead, rows.count), found.approximate)


def _unweighted(rows: Rows) -> Rows:
    return rows if rows.weights is None else replace(rows, weights=None)
