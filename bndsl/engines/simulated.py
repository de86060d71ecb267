"""The distribution of a target by simulation, where an integral at each point and in each draw would be too slow."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bndsl_compiler.exact.static.simulation import simulate
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Evidence
from bndsl_compiler.ir.results import Curve
from bndsl_grammar.diagnostics import Error

_SAMPLES = 200_000  # which leave less error than the draws of the parameters do
_WINDOW = 0.02  # the share of the samples, to each side of a point, that gives its density


@dataclass(frozen=True, eq=False)
class SimulatedCurve:
    """Stands for `integrated`, which still answers if the evidence rules out simulation. It works when first asked."""

    network: Network
    parameters: Parameters
    evidence: Evidence
    name: str
    integrated: Curve

    @cached_property
    def _sorted(self) -> Floats | None:
        try:
            rows = simulate(self.network, self.parameters, _SAMPLES, np.random.default_rng(0), self.evidence)
        except Error:
            return None
        return np.sort(rows.columns[self.name][0])

    def cdf(self, x: Floats) -> Floats:
        if self._sorted is None:
            return self.integrated.cdf(x)
        return np.asarray(self._sorted.searchsorted(x, "right") / _SAMPLES)

    def quantile(self, level: Floats) -> Floats:
        if self._sorted is None:
            return self.integrated.quantile(level)
        return self._sorted[np.clip(np.ceil(level * _SAMPLES).astype(int) - 1, 0, _SAMPLES - 1)]

    def pdf(self, x: Floats) -> Floats:
        if self._sorted is None:
            return self.integrated.pdf(x)
        below = self.cdf(x)
        if self.network.variables[self.name].is_count:
            return below - self._sorted.searchsorted(x) / _SAMPLES
        window = np.minimum(_WINDOW, np.minimum(below, 1 - below) / 2)
        width = self.quantile(below + window) - self.quantile(below - window)
        return np.divide(2 * window, width, out=np.zeros(np.shape(x)), where=width > 0)
