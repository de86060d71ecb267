"""The check of `infer`: the summaries, the marginal likelihood, leave-one-out cross-validation and the groups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bndsl.verification.agreement import MEAN_TOLERANCE, ChainMeans, Quantities, judge
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.comparison import or_unchecked
from bndsl.verification.learning.estimates import WORDS, estimates
from bndsl.verification.learning.summaries import SUMMARY_KEYS, summary_json
from bndsl.verification.learning.whole_posterior import METHOD, Run, Sample
from bndsl.verification.levels import ONLY_LAPLACE
from bndsl.verification.loglik import wrong_count
from bndsl.verification.posterior.allowance import LEAST_DRAWS, Differences
from bndsl.verification.posterior.groups import compare_groups
from bndsl.verification.posterior.loo import compare_loo
from bndsl.verification.problem import Problem
from bndsl.verification.record import Sampling, Status, Verdict
from bndsl_compiler.exact.posterior.api import infer
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Floats, entry_label
from bndsl_compiler.ir.parts import joined
from bndsl_compiler.ir.results import Summary
from bndsl_compiler.ir.steps import InferOptions
from bndsl_compiler.sampling.summands import LAPLACE
from bndsl_compiler.sampling.unchecked import Unchecked
from bndsl_grammar.diagnostics import listing

# For the mean and the sd: the Pareto shapes from which an estimate is rough, and from which it tells nothing.
_ROUGH, _UNTESTABLE = np.array([0.4, 0.15, np.inf, np.inf]), np.array([0.65, 0.42, np.inf, np.inf])
_ROUGHNESS = 0.25  # in standard deviations
_MOST_EVIDENCE_ERROR = 0.1


@or_unchecked
@np.errstate(all="ignore")
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    assert problem.data
    network, data = problem.model.network, problem.data
    answer.ignore("ess", "mcse", "diagnostics", "log_evidence_error")
    if fault := wrong_count(answer["rows"], data.count):
        return Verdict(Status.DISAGREE, fault)
    if answer["converged"].value is False:
        return Verdict(Status.INCONCLUSIVE, "the answer's own draws cannot be trusted, so there is nothing to compare")
    if problem.offered and problem.offered.method == METHOD:
        answer.ignore()
        return Verdict(
            None, "sampled only, with no other answer to compare", json=_as_json(network, problem.offered.summaries)
        )
    start, options = (
        problem.model.posterior.start if problem.model.posterior else problem.model.program,
        problem.step.options,
    )
    offered = problem.offered or infer(network, start.parameters, data.source, options, problem.seed)
    sample = Sample.shared(network, data, offered, sampling)
    claims, differences = _Claims(network, answer, sample.run), Differences()

    def runs() -> Iterator[ChainMeans]:
        yield claims.means(sample.run)
        while sample.doubled():
            yield claims.means(sample.run)

    status, reason = Status.INCONCLUSIVE if sample.run.problem else None, sample.run.problem
    if not status and claims.count:
        ruling = judge(claims.quantities(), runs(), lambda: claims.means(sample.independent_run()), "in two runs")
        status, reason = ruling.status, ruling.reason
    if status in (None, Status.AGREE):
        differences.parts += ["posterior"] * bool(status)
        for key, compare in (("log_evidence", _compare_evidence), ("loo", compare_loo), ("groups", compare_groups)):
            try:
                if answer[key].has_number:
                    compare(problem, answer, sample, differences)
            except Unchecked as cause:
                answer[key].unchecked(str(cause))
        status = Status.DISAGREE if differences.faults else Status.AGREE if differences.parts else None
        found = listing(differences.parts).replace("`", "") if differences.parts else ""
        reason = next(
            iter(differences.faults), f"NumPyro finds the same {found}" if found else "no number was compared"
        )
    if status is Status.DISAGREE and sample.doubt:
        status, reason = Status.INCONCLUSIVE, f"{reason}, but {sample.doubt}"
    elif not sample.doubt and sample.sampler.likelihood.method == LAPLACE:
        answer["approximate"].unchecked(ONLY_LAPLACE)
    run = sample.run
    verdict = Verdict(status, "{} ({} chains of {:,} draws)".format(reason, *run.shape))
    if run.problem:
        return verdict
    json = _as_json(network, {name: run.figures(name) for name in run.summaries})
    shown = estimates(network, run.summaries, claims.claimed) | differences.estimates
    return replace(verdict, estimates=shown, json=json, draws={name: run.values[name] for name in run.summaries})


def _as_json(network: Network, summaries: Mapping[str, Summary]) -> dict[str, Any]:
    return {"mcmc": joined(network, summary_json(network, summaries))}


class _Claims:
    """The summaries that an answer gives, by parameter in the shape (4, *shape), and which of them a run can test."""

    def __init__(self, network: Network, answer: Answer, run: Run) -> None:
        self._declared, self._answer, self._run = network.parameters, answer, run
        self._is_exact = bool(answer["exact"])
        given = answer["exact" if self._is_exact else "approximate"]
        self.claimed, self._tested = dict[str, Floats](), dict[str, Flags]()
        for name, part in given.items():
            if name not in self._declared:
                raise part.malformed("a parameter of the model")
            claimed = self.claimed[name] = self._figures(part, name)
            varies = np.isfinite(run.summaries[name].sigma) if name in run.summaries else np.zeros(claimed.shape, bool)
            heavy = np.less.outer(_UNTESTABLE, run.tails.get(name, 0 * claimed[0]))
            fixed = np.isclose(claimed, np.multiply.outer([1, 0, 1, 1], self._constant(name)), 1e-6, 1e-12)
            for flags, why in (
                (~varies & ~fixed, "it does not vary in NumPyro's draws"),
                (varies & heavy, "its tail is too heavy for draws to estimate this moment"),
            ):
                for key, own in zip(SUMMARY_KEYS, flags & np.isfinite(claimed), strict=True):
                    if own.any():
                        part[key].unchecked(why)
            if (tested := np.isfinite(claimed) & varies & ~heavy).any():
                self._tested[name] = tested
        self.count = sum(int(flags.sum()) for flags in self._tested.values())

    def means(self, run: Run) -> ChainMeans:
        return ChainMeans(np.hstack([run.summaries[n].by_chain[:, own] for n, own in self._tested.items()]), run.size)

    def quantities(self) -> Quantities:
        names, columns = [], []
        for name, tested in self._tested.items():
            parameter, summary = self._declared[name], self._run.summaries[name]
            names += [
                f"the posterior {WORDS[k]} of `{entry_label(parameter, tuple(at))}`" for k, *at in np.argwhere(tested)
            ]
            rough = _ROUGHNESS * summary.sd * np.less.outer(_ROUGH, self._run.tails[name])
            own = self.claimed[name], summary.sigma, self._errors(name, summary.sigma), rough
            columns.append([array[tested] for array in own])
        claimed, sigma, errors, rough = np.hstack(columns)
        tolerance = np.maximum(MEAN_TOLERANCE * sigma, rough)
        return Quantities(names, claimed, sigma, tolerance, rounding(claimed), negligible=rough, error=errors)

    def _errors(self, name: str, sigma: Floats) -> Floats:
        """Return the answer's own standard errors. It is not believed if it claims to have very few draws."""
        if self._is_exact:
            return 0 * sigma
        stated, sizes = (
            self._figures(self._answer["mcse"][name], name),
            self._answer["ess"][name].numbers(sigma.shape[1:]),
        )
        usual = sigma / np.sqrt(np.fmax(np.nan_to_num(sizes, nan=InferOptions.draws), 1))
        return np.where(stated == 0, 0, np.minimum(np.fmax(stated, usual), sigma / math.sqrt(LEAST_DRAWS)))

    def _figures(self, part: Answer, name: str) -> Floats:
        return np.stack([part[key].numbers(self._declared[name].shape) for key in SUMMARY_KEYS])

    def _constant(self, name: str) -> Floats:
        return self._run.values[name][0, 0] if name in self._run.values else self._run.sampler.density.origin[name]


def _compare_evidence(problem: Problem, answer: Answer, sample: Sample, differences: Differences) -> None:
    if not sample.log_evidence:
        differences.faults.append("the answer gives a marginal likelihood, but some prior is not proper")
        return
    found, error = sample.log_evidence
    if not error < _MOST_EVIDENCE_ERROR:
        raise Unchecked("bridge sampling is too imprecise for this posterior")
    stated = np.clip(np.nan_to_num(answer["log_evidence_error"].number(), nan=error), 0, 2 * _MOST_EVIDENCE_ERROR)
    least = 0.02 + 1e-5 * problem.data.count * sample.sampler.likelihood.integrates if problem.data else 0.0
    given = answer["log_evidence"].numbers(())
    differences.compare("the log marginal likelihood", given, np.array(found), math.hypot(error, stated), least)
    differences.parts.append("marginal likelihood")
