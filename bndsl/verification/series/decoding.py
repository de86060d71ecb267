"""The verdict on `decode`, which checks that the path has the claimed probability and that no other has more."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bndsl.verification.answer import Answer, rounding
from bndsl.verification.problem import Problem
from bndsl.verification.record import Estimate, Status, Verdict
from bndsl.verification.series.marginals import pooled_runs
from bndsl.verification.series.passes import LOGLIK, MOST_WORK, PARTICLE_BRANCHES, RUNS, Passes, total_work
from bndsl.verification.series.windows import choose_window
from bndsl_compiler.ir.network import Network, Variable
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.ir.results import RowMarginals
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.hoist import hoist_numbers
from bndsl_compiler.sampling.series.inference import can_maximise, with_particles
from bndsl_compiler.sampling.series.subnetworks import plan_subnetworks
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import listing

_PATH = ("path", "log probability")
_TIE = 1e-6  # in a log probability, beyond rounding
_ROUNDING = 1e-9  # of the log likelihood's size
_TINY_WEIGHT = 1e-100  # the weight of a state off the path: so small that paths with two of them add nothing
_BEST = "NumPyro finds the path as probable, and none more so"


def check_path(problem: Problem, answer: Answer, rng: np.random.Generator) -> Verdict:
    path_check = _PathCheck(problem, answer, rng)
    return path_check.estimates_only() if answer["approximate"] else path_check.verdict()


def _read_path(variable: Variable, path: Answer, count: int) -> Ints:
    """Return the numbers of the states. They are all `MISSING_STATE` if the answer gives no path."""
    if not path:
        return np.full(count, MISSING_STATE)
    numbers = {state: number for number, state in enumerate(variable.states or ())}
    if not isinstance(path.value, list) or len(path) != count or not set(map(str, path.value)) <= numbers.keys():
        raise path.malformed(f"a list of {count:,} states of `{variable.name}`, which has {listing(numbers)}")
    path.ignore()
    return np.array([numbers[str(state)] for state in path.value])


def _with_path_evidence(network: Network, rows: Rows, states: Mapping[str, Ints], off_path: float) -> Rows:
    """Add soft evidence that gives each state off the path the weight `off_path`."""
    likelihoods = {
        name: rows.likelihoods.get(name, 1)
        * np.where((np.c_[: network.variables[name].size] == path) | (path == MISSING_STATE), 1.0, off_path)
        for name, path in states.items()
    }
    return replace(rows, likelihoods={**rows.likelihoods, **likelihoods})


class _PathCheck:
    def __init__(self, problem: Problem, answer: Answer, rng: np.random.Generator) -> None:
        assert problem.data
        self.network, parameters = hoist_numbers(*problem.model.acting)
        self.answer = answer
        self.claims = answer["approximate"] or answer["exact"]
        rows, targets = problem.data.rows, problem.step.targets
        states = {t.name: _read_path(self.network.variables[t.name], self.claims[t.label], rows.count) for t in targets}
        free = _with_path_evidence(self.network, rows, states, 1.0)
        subnets = plan_subnetworks(self.network, parameters, free, simulate=bool(answer["approximate"]))
        if answer["approximate"] and any(s.switching and s.branches > PARTICLE_BRANCHES for s in subnets):
            subnets = with_particles(subnets, PARTICLE_BRANCHES)
        window = choose_window(rows, MOST_WORK // total_work(subnets, targets))
        if window.cut:
            raise Unchecked(f"NumPyro would take too long over a path of {rows.sequence_bounds[1]:,} steps")
        self.passes = Passes(problem, parameters, window, subnets, rng)
        self.rows = window.rows
        self.states = {name: path[window.indices] for name, path in states.items()}
        self.complete = all(self.claims[target.label] for target in targets)
        if not window.whole:
            reason = f"the data is so long that only the path of its first {window.rows.count:,} rows was checked"
            for part in (self.claims, answer["loglik"], answer["log_prob"]):
                part.unchecked(reason)
        self.loglik = float(answer["loglik"].stated()) if window.whole else math.nan
        self.log_prob = math.nan

    def estimates_only(self) -> Verdict:
        """Report NumPyro's estimates beside an approximate path, with no status."""
        free, clamped = (pooled_runs(self.passes.runs(self._rows(off))) for off in (1.0, 0.0))
        loglik, joint = ((found.logliks.item(), error.logliks.item()) for found, error in (free, clamped))
        if not np.isfinite(loglik[0]):
            raise Unchecked("the particles lost every history that is consistent with the data")
        self.log_prob = float(self.answer["log_prob"].stated()) if self.passes.window.whole else math.nan
        reason = "the path is approximate, so it gets no verdict"
        return self._verdict(None, reason, loglik, (joint[0] - loglik[0], math.hypot(joint[1], loglik[1])))

    def verdict(self) -> Verdict:
        provable = can_maximise(self.passes.subnets, self.states)
        free = self.passes.run(self._rows(1.0), smooth=not provable)
        clamped = self.passes.run(self._rows(0.0))
        loglik = self.rows.weighted_sum(free.logliks)
        likelihood = self.passes.compare_loglik(self._rows(1.0), loglik, self.loglik)
        status, reason = likelihood.status, likelihood.reason
        # Where the two log likelihoods differ by rounding alone, so may the probabilities of paths.
        lost = 0.0 if math.isnan(self.loglik) or rounding(self.loglik) > _TIE else abs(loglik - self.loglik)
        slack = _TIE + _ROUNDING * np.abs(free.logliks).sum() + lost
        joint = clamped.logliks
        if status is Status.AGREE and provable:
            joint = self.passes.run(self._rows(1.0), best=True).logliks
            status, reason = self._against(joint, clamped, slack)
        elif status is Status.AGREE and self.complete:
            status, reason = self._bounded(free, clamped)
        elif status is Status.AGREE:
            self.claims.unchecked("the path of some target is not given")
            status = status if reason else None
        log_prob = self.rows.weighted_sum(joint) - loglik
        if status is Status.AGREE and self.passes.window.whole and (provable or self.complete):
            self.log_prob = float(self.answer["log_prob"].stated())
            heaviest = 1.0 if self.rows.weights is None else self.rows.weights.max()
            if abs(log_prob - self.log_prob) > slack * heaviest + rounding(self.log_prob):
                both = f"{log_prob:.8g} in NumPyro and {self.log_prob:.8g} in the answer"
                status, reason = Status.DISAGREE, f"the path's log probability is {both}"
        return self._verdict(status, reason, (loglik, 0.0), (log_prob, 0.0))

    def _against(self, best: Floats, clamped: RowMarginals, slack: float) -> tuple[Status, str]:
        """Compare the path with the best one. Where the answer leaves a target out, take its best completion."""
        own = clamped.logliks if self.complete else self.passes.run(self._rows(0.0), best=True).logliks
        gap = np.abs(self._by_sequence(best) - self._by_sequence(own))
        if (gap <= slack).all():
            return Status.AGREE, _BEST
        if np.isinf(gap).any():
            return Status.DISAGREE, "NumPyro finds that the path is impossible"
        return Status.DISAGREE, f"NumPyro finds a path whose log probability is higher by {gap.max():.3g}"

    def _bounded(self, free: RowMarginals, clamped: RowMarginals) -> tuple[Status, str]:
        """Bound every other path's probability by the marginal probability of a state in which it differs."""
        penalised = self.passes.run(self._rows(_TINY_WEIGHT), smooth=True)
        alternatives = np.zeros(self.rows.count)
        for name, path in self.states.items():
            off = np.c_[: self.network.variables[name].size] != path
            if (off * np.asarray(penalised.marginals[name]) > _TINY_WEIGHT * (1 + _TIE)).any():
                return Status.DISAGREE, f"NumPyro finds a more probable path by changing `{name}`"
            alternatives = np.maximum(alternatives, (off * np.asarray(free.marginals[name])).max(axis=0))
        bounds = np.log(np.maximum.reduceat(alternatives, self.rows.sequence_bounds[:-1]))
        if (bounds <= self._by_sequence(clamped.logliks) - self._by_sequence(free.logliks) + _TIE).all():
            return Status.AGREE, _BEST
        self.claims.unchecked(
            "other hidden variables link the steps, so NumPyro cannot prove that the path is the best"
        )
        return Status.AGREE, "NumPyro finds the path as probable, and no change of one state improves it"

    def _verdict(
        self, status: Status | None, reason: str, loglik: tuple[float, float], path: tuple[float, float]
    ) -> Verdict:
        pairs = {_PATH: (path, self.log_prob), LOGLIK: (loglik, self.loglik)}
        estimates = {key: Estimate(*found, claim) for key, (found, claim) in pairs.items() if not math.isnan(claim)}
        json = {"mcmc": {"log_prob": path[0], "se": path[1]}, **self.passes.window.json(loglik[0])}
        return Verdict(status, f"{reason or 'nothing was compared'} ({self.passes.describe(RUNS)})", estimates, json)

    def _rows(self, off_path: float) -> Rows:
        """Return the rows with the states left free, if `off_path` is 1, or clamped to the path, if it is 0."""
        return _with_path_evidence(self.network, self.rows, self.states, off_path)

    def _by_sequence(self, logliks: Floats) -> Floats:
        return np.add.reduceat(logliks, self.rows.sequence_bounds[:-1])
