"""Samples the whole posterior of a model's parameters, on all its rows, and estimates the marginal likelihood."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from scipy.special import gammaln, logsumexp

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_compiler.ir.results import ParameterDraws
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.sampling.likelihood import Likelihood
from bndsl_compiler.sampling.posterior.curvature import Subspace
from bndsl_compiler.sampling.posterior.density import ValuesAndGradients
from bndsl_compiler.sampling.posterior.hmc import WINDOWS, Chains, Draws, fitted_metric
from bndsl_compiler.sampling.posterior.joint import JointDensity
from bndsl_compiler.sampling.posterior.laplace import LaplaceApproximation
from bndsl_compiler.sampling.static.likelihood import SplitTable
from bndsl_compiler.sampling.unchecked import Unchecked

_FEWEST_CHAINS, _CHEAP_CHAINS, _CHEAP = 16, 64, 2**13  # the last is the work of one evaluation
_DEGREES = 8  # of the Student's t that a bridge starts from


class Sampler:
    """Chains on the joint density. `offered` names the priors and the labelling, and its draws are only starts."""

    def __init__(
        self, network: Network, rows: Rows | SplitTable, offered: ParameterDraws, rng: np.random.Generator
    ) -> None:
        self._offered, self._rng = offered, rng
        self.likelihood = Likelihood(network, offered.point, rows, for_chains=True)
        self.density = JointDensity(network, offered.point, self.likelihood, offered.priors)
        self.work = self.likelihood.work + 5 * self.density.size + self.density.size**2 / 20  # of one evaluation
        self.count = max(self.likelihood.batch, _CHEAP_CHAINS if self.work < _CHEAP else _FEWEST_CHAINS)

    def at(self, points: Floats) -> ValuesAndGradients:
        """Evaluate the density, which is 0 in any other labelling of hidden states than the one that was chosen."""
        found = self.density.at(points)
        if self._offered.labelling:
            values = self.density.values(points)
            for rising in self._offered.labelling:
                keys = [
                    values[name].reshape(len(points), -1)[:, at] if name else 0 * points[:, 0] for name, at in rising
                ]
                found.values[(np.diff(keys, axis=0) < 0).any(axis=0)] = -np.inf
        return found

    @cached_property
    @np.errstate(all="ignore")
    def chains(self) -> Chains:
        density, offered, rng = self.density, self._offered, self._rng
        if not density.size:
            raise Unchecked("neither a row nor a prior informs any parameter")
        count = self.count * math.ceil(min(max(128, 4 * density.size), 4096) / self.count)
        places = rng.permutation(offered.resampled(count))
        points = density.points({name: own[places] for name, own in offered.values.items()})
        points += 1e-3 * rng.normal(size=points.shape) * (np.ptp(points, axis=0) == 0)
        logs, gradients = self.at(points)
        if not (valid := np.isfinite(logs[:, 0]) & np.isfinite(gradients).all(axis=1)).sum() > count / 4:
            raise Unchecked("NumPyro's density is 0 at most of the values that it was given to start from")
        points, gradients = points[valid], gradients[valid]
        # Where the gradient is constant, nothing informs an entry and its prior is improper. It stays where it is.
        moving = np.flatnonzero(np.ptp(gradients, axis=0) > 1e-12 * np.abs(gradients).max(axis=0))
        if not len(moving):
            raise Unchecked("neither a row nor a prior informs any parameter")
        root, centre = fitted_metric(points[:, moving], gradients[:, moving]), np.median(points, axis=0)
        starts = np.linalg.solve(root, (points - centre)[np.arange(self.count) % len(points)][:, moving].T).T.astype(
            float
        )
        return Chains(self.at, LaplaceApproximation(centre, [Subspace(moving, root)]), starts, rng, (20, *WINDOWS[2:]))

    def values(self, draws: Draws) -> Parameters:
        """Return the parameters that vary, derived ones too, with the axes (chains, draws)."""
        shape = draws.log_density.shape
        found = self.density.completed(self.density.values(draws.points.reshape(-1, self.density.size)))
        varying = (name for name, own in found.items() if name in self.density.charts or (abs(own - own[0]) > 0).any())
        return {name: found[name].reshape(shape + found[name].shape[1:]) for name in varying}

    @np.errstate(all="ignore")
    def log_evidence(self, draws: Draws, count: int) -> tuple[float, float]:
        """Return the log of the density's integral, and its standard error, by bridge sampling (Meng and Wong, 1996).

        Half of the chains shape a Student's t, from which `count` points are drawn, and the others meet it.
        """
        report_progress("estimating the marginal likelihood")
        half, size = len(draws.points) // 2, self.density.size
        fitting, kept = draws.points[:half].reshape(-1, size), draws.points[half:]
        centre, cov = fitting.mean(axis=0), np.atleast_2d(np.cov(fitting.T))
        try:
            root = np.linalg.cholesky(cov if len(fitting) > 10 * size else np.diag(cov.diagonal()))
        except np.linalg.LinAlgError:
            raise Unchecked("NumPyro's draws do not vary in every direction") from None
        df = _DEGREES + size
        constant = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * math.log(df * math.pi)

        def proposal(points: Floats) -> Floats:
            squares = (np.linalg.solve(root, (points - centre).reshape(-1, size).T) ** 2).sum(axis=0)
            return np.asarray(constant - np.log(root.diagonal()).sum() - (df + size) / 2 * np.log1p(squares / df))

        noise = self._rng.normal(size=(count, size)) / np.sqrt(self._rng.chisquare(df, (count, 1)) / df)
        fresh = centre + noise @ root.T
        of_fresh = np.nan_to_num(self.at(fresh).values[:, 0] - proposal(fresh), nan=-np.inf, neginf=-np.inf)
        of_kept = draws.log_density[half:] - proposal(kept).reshape(kept.shape[:2])
        found = float(np.median(of_kept))
        for _ in range(50):
            above, below = -np.logaddexp(0, found - of_fresh), -np.logaddexp(0, of_kept - found)
            found += float(logsumexp(above) - logsumexp(below)) - math.log(above.size / below.size)
        terms = np.exp(above), np.exp(below).mean(axis=1)
        return found + math.log(self._offered.copies), math.sqrt(
            sum(own.var(ddof=1) / own.mean() ** 2 / len(own) for own in terms)
        )
