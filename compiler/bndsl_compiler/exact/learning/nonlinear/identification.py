"""Local identifiability where there are expressions, by the rank of the scores of small simulated data sets."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bndsl_compiler.exact.learning.degenerate import identification
from bndsl_compiler.exact.learning.degenerate.identification import Identification
from bndsl_compiler.exact.learning.degenerate.regular_point import regular_loadings
from bndsl_compiler.exact.learning.derivatives.coordinates import Coordinates
from bndsl_compiler.exact.learning.derivatives.surface import Surface, at_maximum
from bndsl_compiler.exact.learning.nonlinear.structure import is_nonlinear, with_constant_factors, without_order
from bndsl_compiler.exact.learning.source import (
    LocalRows,
    RowSource,
    decisions_as_inputs,
    source_of,
    without_determined_lags,
)
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_grammar.diagnostics import Error

_MAX_TESTED = 200  # parameters
_DIFFERENCE = 1e-4  # in units
_NO_INFORMATION = 1e-7  # a smaller score, relative to the largest, is rounding error


@np.errstate(all="ignore")
def identify(network: Network, parameters: Parameters, rows: Rows | RowSource) -> Identification:
    """Find what the data alone identifies at these values, in any model. Priors and regularisers are ignored."""
    if not is_nonlinear(network, parameters):
        return identification.identify(network, parameters, rows)
    source = source_of(rows)
    network = without_determined_lags(without_order(decisions_as_inputs(network)), parameters, source)
    unpenalised = {name: replace(p.without_prior(), regularizer=None) for name, p in network.parameters.items()}
    network = replace(network, parameters=unpenalised)
    coordinates = Coordinates(unpenalised, parameters)
    surface, units, boundary = at_maximum(Surface(network, parameters, source), coordinates)
    informed = (units > 0) | boundary

    def names(flags: np.ndarray) -> tuple[str, ...]:
        return tuple(name for name, span in coordinates.spans.items() if flags[span].any())

    untested = Identification(int(informed.sum()), (), names(~informed), tested=not units.any())
    if 0 < np.count_nonzero(units) <= _MAX_TESTED:
        with suppress(Error, np.linalg.LinAlgError):
            moved = regular_loadings(with_constant_factors(network, parameters), parameters, source.sample(network))
            moved = with_derived(unpenalised, moved)
            is_moved = any((moved[name] != parameters[name]).any() for name in coordinates.charts)
            nearby = Coordinates(unpenalised, moved) if is_moved and np.isfinite(surface.value(moved)) else coordinates
            _, singular, directions = np.linalg.svd(_scores(surface, nearby, units)[:, units > 0])
            null, involved = directions[singular < _NO_INFORMATION * singular[0]], np.zeros(len(units), dtype=bool)
            involved[units > 0] = np.linalg.norm(null, axis=0) > 1e-4
            return replace(untested, count=untested.count - len(null), unidentified=names(involved), tested=True)
    return untested


def _scores(surface: Surface, coordinates: Coordinates, units: Floats) -> Floats:
    network, values, source = surface.network, coordinates.values(coordinates.origin), surface.source
    sets, scores = 4 + int(np.count_nonzero(units)) * 9 // 8, []
    for part in identification.each_set(network, values, source.sample(network), sets, np.random.default_rng(0)):
        own = Surface(network, values, LocalRows(part), surface.vanishing)
        scores.append(own.evaluated(coordinates, coordinates.origin, _DIFFERENCE * units).gradient * units)
    return np.array(scores)
