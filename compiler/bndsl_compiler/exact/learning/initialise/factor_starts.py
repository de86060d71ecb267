"""Starts for a factor analysis: a guess at the unique variances, improved by a few cheap steps of EM."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np

from bndsl_compiler.exact.learning.initialise.starts import Start, Starts
from bndsl_compiler.exact.learning.scoring.factors import FactorScore
from bndsl_compiler.ir.parameters import Floats, Parameters

_MOST_STEPS = 12
_SETTLED = 1e-6  # a relative change in the variances
_LEAST_SHARE = 1e-4  # of a column's variance


class FactorStarts(Starts):
    """These need no imputed rows, and there are no hidden states to move."""

    def __init__(self, factors: FactorScore, rng: np.random.Generator) -> None:
        self._factors, self._rng = factors, rng

    def fresh(self, together: int) -> Iterator[Start]:
        return (Start(partial(self._of_attempt, attempt)) for attempt in count())

    def near(self, values: Parameters) -> Iterator[Start]:
        return iter(())

    def _of_attempt(self, attempt: int) -> Parameters:
        """Return a start, of which each kind tends to another maximum.

        The first has the columns' whole variances. The second has what the other columns leave unexplained, as
        Jöreskog (1967) starts, and later ones have random shares.
        """
        factors, whole = self._factors, self._factors.cov.diagonal()
        if attempt == 0:
            variances = whole
        elif attempt == 1:
            variances = 1 / np.linalg.inv(factors.cov + np.diag(_LEAST_SHARE * whole)).diagonal()
        else:
            variances = whole * self._rng.uniform(0.05, 1, len(whole)) ** 2
        return factors.values_at(self._improved(factors.pooled(variances)))

    def _improved(self, variances: Floats) -> Floats:
        """Take steps of EM with the factors' covariance set free (Liu, Rubin and Wu, 1998)."""
        from scipy.linalg.lapack import dposv, dpotrf, dtrtri

        cov, loadings = self._factors.cov, self._factors.loadings(variances)
        whole, identity = cov.diagonal(), np.eye(loadings.shape[1])
        for _ in range(_MOST_STEPS):
            weighted = loadings.T / variances
            posterior_cov = dposv(identity + weighted @ loadings, identity)[1]
            regression = posterior_cov @ weighted  # of the factors on the columns
            cross = cov @ regression.T
            factor_cov = posterior_cov + regression @ cross
            loadings = cross @ dtrtri(dpotrf(factor_cov)[0])[0]  # rescaled to independent factors of variance 1
            unexplained = np.fmax(whole - np.vecdot(loadings, loadings), _LEAST_SHARE * whole)
            before, variances = variances, self._factors.pooled(unexplained)
            if np.abs(variances / before - 1).max() < _SETTLED:
                break
        return variances
