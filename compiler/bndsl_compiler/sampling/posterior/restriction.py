"""The term that REML adds to a Gaussian log likelihood: the log of the integral over the fixed effects.

The log likelihood is quadratic in those, so differences of its gradient give their information exactly, and second
differences give the gradient of its log determinant.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Network, case_parameters, expression_parameters
from bndsl_compiler.ir.parameters import Floats, Ints

_COLLINEAR = 1e-12  # the share of a coefficient's information that the earlier ones leave


def fixed_effects(network: Network, latent: list[str]) -> set[str]:
    """Return the coefficients that only move means, and do so linearly. `latent` names the random effects."""
    cases = [case for cases in network.nodes.values() for case in cases]
    terms = [term for case in cases for term in case.distribution.terms]
    plain = {t.coefficient for t in terms if t.coefficient and network.parameters[t.coefficient].formula is None}
    others = {name for case in cases for name in case_parameters(case)} - plain
    others |= {name for case in cases for f in case.distribution.factors for name in expression_parameters(f)}
    others |= {t.coefficient for t in terms if t.coefficient and t.parent and t.parent.name in latent}
    return {name for name in plain - with_sources(network.parameters, others) if not network.parameters[name].ordered}


class Restriction:
    """`gradients` maps points to the gradients of the log likelihood. The fixed effects are its coordinates `places`.

    One that the earlier ones can stand in for is left out.
    """

    def __init__(self, gradients: Callable[[Floats], Floats], places: Ints, size: int) -> None:
        self._gradients, steps = gradients, np.eye(size)[places]
        information, lengths = np.zeros((0, 0)), np.zeros(0)
        for _ in range(2 * bool(len(places))):  # until each step is about a standard error long
            information = self._information(np.zeros((1, size)), steps)[1][0]
            lengths = np.sqrt(information.diagonal())
            steps = steps / np.where(lengths > 0, lengths, 1)[:, None]
        information, kept = np.nan_to_num(information / np.outer(lengths, lengths)), []
        for k in range(len(places)):  # Gram-Schmidt
            if (left := information[k, k]) > _COLLINEAR:
                kept.append(k)
                shares = information[k, k + 1 :, None] / left
                steps[k + 1 :] -= shares * steps[k]
                information[k + 1 :] -= shares * information[k]
                steps[k] /= math.sqrt(left)
        self.places, self._steps = places[kept], steps[kept]
        self._constants = np.log(self._steps[np.arange(len(kept)), self.places]) + math.log(2 * math.pi) / 2

    def at(self, points: Floats) -> tuple[Floats, Floats]:
        """Return each fixed effect's share of the term, of shape (points, effects), and the term's gradients."""
        centre, information = self._information(points, self._steps)
        valid = np.linalg.eigvalsh(np.nan_to_num(information, posinf=0, neginf=0))[:, 0] > _COLLINEAR
        sqrts = np.linalg.cholesky(np.where(valid[:, None, None], information, np.eye(len(self.places))))
        steps = np.linalg.solve(sqrts, self._steps)
        gradients = (self._beside(points, np.hstack([steps, -steps])) - centre).sum(axis=1) / 2
        return np.where(valid[:, None], self._constants - np.log(sqrts.diagonal(0, 1, 2)), np.nan), gradients

    def _information(self, points: Floats, steps: Floats) -> tuple[Floats, Floats]:
        """Return the gradients at the points, and minus the Hessians along the steps."""
        found = self._beside(points, np.vstack([np.zeros(points.shape[1]), steps]))
        information = (found[:, :1] - found[:, 1:]) @ steps.T
        return found[:, :1], (information + information.mT) / 2

    def _beside(self, points: Floats, steps: Floats) -> Floats:
        moved = points[:, None] + steps
        return self._gradients(moved.reshape(-1, points.shape[1])).reshape(moved.shape)
