"""The Poisson distribution, under its canonical link: eta = log(rate)."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.distributions.base import CountGLM
from bndsl_compiler.ir.parameters import Floats


class Poisson(CountGLM):
    """The Poisson family. It imports SciPy only where needed, so that models without counts start quickly."""

    def log_prob(self, eta: Floats, y: Floats) -> Floats:
        from scipy.special import gammaln

        return y * np.where(y > 0, eta, 0.0) - np.exp(eta) - gammaln(y + 1)

    def expansion(self, eta: Floats, y: Floats) -> tuple[Floats, Floats, Floats, None]:
        rate = np.exp(eta)
        return y * np.maximum(eta, -1e300) - rate, y - rate, rate, None

    def moments(self, argument: Floats) -> tuple[Floats, Floats]:
        return argument, argument

    def cdf(self, argument: Floats, y: Floats) -> Floats:
        from scipy.special import pdtr

        return pdtr(y, argument)

    def sf(self, argument: Floats, y: Floats) -> Floats:
        from scipy.special import pdtrc

        return pdtrc(y, argument)

    def rate_statistics(self, offset: Floats, y: Floats) -> tuple[Floats, Floats]:
        return y, np.exp(offset)
