"""Hamiltonian Monte Carlo with a dense metric and paths of random length, whose chains move in step as one batch."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.posterior.diagnostics import bulk_size, r_hat, tail_size
from bndsl_compiler.exact.posterior.importance import Sample
from bndsl_compiler.exact.posterior.mode import Target
from bndsl_compiler.exact.posterior.proposals import Proposal
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.progress import report_progress

_LEAST_CHAINS, _MOST_CHAINS = 4, 16
_WINDOWS = (20, 30, 60)  # of the warm-up with many chains; each ends with a new metric
_ACCEPTANCES = (0.8, 0.95)  # the second is for a posterior on which the first diverges
_MOST_LEAPS, _MOST_IN_ALL = 128, 20_000  # in a path, and in a chain before it is extended no more
_DIVERGENT = 1000.0  # the error in the energy
_MOST_DRAWS = 20  # for each effective draw that is wanted
MOST_DIVERGENT = 0.005  # a share of the draws


def hamiltonian_sample(target: Target, proposal: Proposal, wanted: int, rng: np.random.Generator) -> Sample:
    """Run until each coordinate has this effective size, or until that is seen to be out of reach."""
    chains = _Chains(target, proposal, rng)
    count, size = chains.points.shape
    stretch = max(1, math.ceil((size + 20) / (4 * count)))
    for window in _WINDOWS:
        chains.tune(window * stretch, _ACCEPTANCES[0], with_metric=True)
    for acceptance in _ACCEPTANCES:
        chains.tune(_WINDOWS[1], acceptance, with_metric=False)
        draws = chains.run(max(wanted // count, 60), 0)
        if chains.divergences <= MOST_DIVERGENT / 5 * draws[0].size:
            break
    while True:
        least, worst, length = bulk_size(draws).min(), np.nan_to_num(r_hat(draws), nan=np.inf).max(), draws.shape[2]
        hopeless = length * count > 4 * wanted and (worst > 1.2 or chains.divergences > 0.05 * length * count)
        if (
            (least >= wanted and worst < 1 + max(0.01, 20 / wanted))
            or hopeless
            or length * count >= _MOST_DRAWS * max(wanted, 500)
        ):
            break
        if chains.leaps > _MOST_IN_ALL * max(wanted / 2000, 1) * _MOST_CHAINS / count:
            break
        if least < 0.1 * length * count:
            chains.time *= 1.5
        draws = np.concatenate([draws, chains.run(int(length * np.clip(1.1 * wanted / least - 1, 0.2, 2)), length)], 2)
    diagnostics = {"r_hat": float(worst), "ess_bulk": float(least), "ess_tail": float(tail_size(draws).min())}
    diagnostics |= {"divergences": chains.divergences, "step_size": chains.step}
    points = draws.reshape(size, -1).T
    return Sample(points, np.full(len(points), 1 / len(points)), diagnostics, None, count)


class _Chains:
    def __init__(self, target: Target, proposal: Proposal, rng: np.random.Generator) -> None:
        self._target, self._rng, size = target, rng, proposal.centres.shape[1]
        count = 2 ** int(np.log2(np.clip(2 * target.width / (size + 1), _LEAST_CHAINS, _MOST_CHAINS)))
        # The starts are spread over every component, but none is far out in a tail.
        starts = np.vstack([proposal.draw(4 * count, rng), proposal.centres.repeat(count, axis=0)])
        logs = np.where(target.labelled(starts), target(starts), -np.inf)
        self.points = starts[np.argsort(logs < logs.max() - 20 - 2 * size, kind="stable")[:count]]
        self._basis = proposal.bases[proposal.shares.argmax()]
        self._logs, self._slopes = target.gradient(self.points, self._basis)
        self.step, self.time, self.divergences, self.leaps = 0.5 * size**-0.25, math.pi, 0, 0

    def tune(self, length: int, acceptance: float, with_metric: bool) -> None:
        """Adapt the step by stochastic approximation, and then perhaps the metric."""
        visited, steps = [], []
        for number in range(length):
            report_progress("warming up the chains", number / length)
            self.step *= math.exp(3 * (self._move() - acceptance) / (number + 2) ** 0.6)
            visited.append(self.points)
            steps.append(self.step)
        self.step, self.divergences = float(np.exp(np.log(steps[length // 2 :]).mean())), 0
        if with_metric:
            # Each chain is about its own mean, so that separate modes do not stretch the metric.
            whitened = np.array(visited[length // 5 :]) @ np.linalg.inv(self._basis).T
            whitened = (whitened - whitened.mean(axis=0)).reshape(-1, len(self._basis))
            sds = np.sqrt((whitened**2).mean(axis=0) + 1e-3)
            links = (whitened / sds).T @ (whitened / sds) / len(whitened) * (1 - np.eye(len(sds)))
            links *= max(1 - 2 * len(sds) * (len(sds) - 1) / len(whitened) / ((links**2).sum() + 1e-300), 0.0)
            self._basis = self._basis * sds @ np.linalg.cholesky(np.eye(len(sds)) + links)
            self._logs, self._slopes = self._target.gradient(self.points, self._basis)

    def run(self, length: int, done: int) -> Floats:
        """Return draws (size, chains, length)."""
        draws = np.empty((length, *self.points.shape))
        for number in range(length):
            report_progress("Hamiltonian Monte Carlo", (done + number) / (done + length))
            self._move()
            draws[number] = self.points
        return draws.T

    def _move(self) -> float:
        """Return the mean chance of acceptance. A path that meets a wall is rejected, through no fault of the step."""
        points, logs, slopes, count = self.points, self._logs, self._slopes, len(self.points)
        momenta, steps = self._rng.normal(size=points.shape), self.step * self._rng.uniform(0.6, 1.2, (count, 1))
        start, errors, alive = np.vecdot(momenta, momenta) / 2 - logs, np.zeros(count), np.ones(count, dtype=bool)
        for _ in range(math.ceil(self._rng.uniform(0.15, 0.9) * min(self.time / self.step, _MOST_LEAPS))):
            momenta, self.leaps = momenta + steps / 2 * slopes, self.leaps + 1
            points = np.where(alive[:, None], points + (steps * momenta) @ self._basis.T, self.points)
            logs, slopes = self._target.gradient(points, self._basis)
            momenta = momenta + steps / 2 * slopes
            alive &= np.isfinite(energies := np.vecdot(momenta, momenta) / 2 - logs)
            errors = np.where(alive, energies - start, errors)
            if not (alive := alive & (errors < _DIVERGENT)).any():
                break
        chances = np.exp(-np.maximum(errors, 0.0))
        self.divergences += int((errors >= _DIVERGENT).sum())
        moved = alive & (self._rng.random(count) < chances) & self._target.labelled(points)
        self.points, self._logs = np.where(moved[:, None], points, self.points), np.where(moved, logs, self._logs)
        self._slopes = np.where(moved[:, None], slopes, self._slopes)
        return float(np.where(alive | (errors != 0), chances, 0.0).mean())
