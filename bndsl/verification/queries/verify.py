"""The verdict on `query`, `joint` and `map`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from bndsl.core.state import prepared
from bndsl.verification.agreement import DOUBLINGS, MEAN_TOLERANCE, ChainMeans, Ruling, judge
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.problem import Problem
from bndsl.verification.queries.claims import NEGLIGIBLE, ROUNDING, Claim, Comparison, Key, Stack
from bndsl.verification.queries.continuous import Density, TailClaim
from bndsl.verification.queries.discrete import Explanation, JointTable, Table
from bndsl.verification.queries.posterior import Events, EventSampler, checked_query, exact_proposal
from bndsl.verification.queries.strata import find_strata
from bndsl.verification.record import EVIDENCE, Estimate, Sampling, Status, Verdict, worst
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.steps import QueryStep
from bndsl_compiler.sampling.queries.adaptation import adapted_proposal
from bndsl_compiler.sampling.queries.importance import ImportanceSampler
from bndsl_compiler.sampling.queries.metropolis import CHAINS, DRAWS, Run, runs
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.summands import Unchecked

_EVIDENCE_TOLERANCE = 0.02
_LEAST_EFFICIENCY = 0.1  # of an adapted proposal, whose chains may otherwise be biased
# Without an exact answer, sample until three standard errors are half the tolerance of a mean.
_WANTED_ESS = (6 / MEAN_TOLERANCE) ** 2
_CONFIRMED = "in two separate runs"


@np.errstate(all="ignore")
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    """Sample the question, and compare the answer with that. If the answer has no numbers, only sample."""
    step = problem.step
    answer.ignore("mcmc_log_evidence")
    claims_something = bool(answer["exact"] or answer["log_evidence"])
    query = checked_query(*prepared(problem.model, step.question), step.question)
    width = sum(len(query.network.variables[name].labels) for name in query.names)
    require_memory(32.0 * CHAINS * (sampling.draws or 0) * width, "keeping so many draws", hint="Lower `--draws`.")
    try:
        sampled = _Sampled(query, step, answer, sampling, claims_something)
        return sampled.compared() if claims_something else sampled.alone()
    except Unchecked as failure:
        return Verdict(Status.INCONCLUSIVE if claims_something else None, str(failure), json={"mcmc": None})


class _Sampled:
    """The chains of one question, and the parts of the answer that they check."""

    def __init__(self, query: QueryProblem, step: QueryStep, answer: Answer, sampling: Sampling, guided: bool) -> None:
        self.query, self.kind, self.length, self.rng = (
            query,
            step.kind,
            sampling.draws,
            np.random.default_rng(sampling.seed),
        )
        proposal = exact_proposal(query) if guided else None
        self.guided = proposal is not None
        self.sampler = ImportanceSampler(query, proposal or adapted_proposal(query, self.rng))
        self.later = runs(self.sampler, self.rng, self.length)
        self.run = next(self.later)
        self.log_evidence = answer["log_evidence"].numbers((1,))
        self.claims = _claims(query, step, answer["exact"], self.run)
        self.probs: Mapping[Events | None, Floats] = {}

    def compared(self) -> Verdict:
        rulings = [ruling for ruling in (self._weigh(), self._judge_chains()) if ruling]
        status = worst(ruling.status for ruling in rulings)
        faults = (fault for claim in self.claims.values() for fault in claim.contradictions())
        if status is not Status.DISAGREE and (fault := next(faults, None)):
            return self._verdict(Status.DISAGREE, fault)
        if status is None:
            return self.alone()
        reason = next(ruling.reason for ruling in rulings if ruling.status is status)
        return self._verdict(status, f"{'within tolerance' if status is Status.AGREE else reason} ({self._method})")

    def alone(self) -> Verdict:
        for doublings, _ in enumerate(self._runs()):
            verdict = self._verdict(None, f"sampled only, with no exact answer to compare ({self._method})")
            drawn = len(self.run.log_evidence) * self.run.length
            fewest = min([self.run.efficiency * drawn, *(e.ess for e in verdict.estimates.values() if e.ess)])
            if fewest >= _WANTED_ESS:
                return verdict
            if doublings == DOUBLINGS:
                break
        return replace(verdict, notes=(f"The effective sample size is only {fewest:,.0f}, so trust few digits.",))

    @property
    def _method(self) -> str:
        return f"Metropolis, {len(self.run.log_evidence)} chains of {self.run.length:,} draws"

    def _weigh(self) -> Ruling | None:
        """Compare the numbers that depend on the probabilities of events, by importance sampling."""
        tables = list(dict.fromkeys(claim.events for claim in self.claims.values() if claim.events))
        sampler = EventSampler(self.query, tables if self.guided else [])

        def stack(effort: int) -> Stack:
            self.probs = dict(sampler.probabilities(self.run, self.rng, effort).items())
            weighed = (claim for claim in self.claims.values() if claim.events in self.probs)
            return Stack(part for claim in weighed for part in claim.weighed(self.probs[claim.events]))

        first = stack(1)
        for claim in self.claims.values():
            if claim.events not in self.probs:
                claim.not_weighed()
        if not first:
            return None
        longer = ((stack(2**doublings) if doublings else first).chains() for doublings in count())
        return judge(first.quantities(), longer, lambda: stack(4).chains(), f"{_CONFIRMED} of importance sampling")

    def _judge_chains(self) -> Ruling | None:
        def confirm() -> ChainMeans | None:
            with suppress(Unchecked):
                run = next(runs(self.sampler, self.rng, max(2 * DRAWS, self.run.length)))
                if self.guided or run.efficiency >= _LEAST_EFFICIENCY:
                    return self._stack(run).chains(run.length)
            return None

        if not (first := self._stack(self.run)):
            return None
        longer = ((self._stack(run) if later else first).chains(run.length) for later, run in enumerate(self._runs()))
        return judge(first.quantities(), longer, confirm, _CONFIRMED)

    def _runs(self) -> Iterator[Run]:
        """Yield the run and then each longer one, which takes its place."""
        yield self.run
        for self.run in self.later:  # noqa: B020
            yield self.run

    def _stack(self, run: Run) -> Stack:
        parts = (part for claim in self.claims.values() for part in claim.sampled(run, self.probs.get(claim.events)))
        return Stack([self._evidence(run), *parts])

    def _evidence(self, run: Run) -> Comparison:
        claimed, tolerance = self.log_evidence, _EVIDENCE_TOLERANCE
        slack = rounding(claimed) + ROUNDING * np.abs(claimed)
        means = run.log_evidence[:, None]
        return Comparison(lambda _: "the log evidence", claimed, means, tolerance, slack, 0, NEGLIGIBLE * tolerance)

    def _verdict(self, status: Status | None, reason: str) -> Verdict:
        estimates: dict[Key, Estimate] = {}
        json: dict[str, Any] = {}
        for label, claim in self.claims.items():
            own, found = claim.report(self.run, self.probs.get(claim.events))
            json[label] = own
            estimates |= found
        (evidence,) = self._evidence(self.run).estimates(1)
        if self.query.observed.keys() & self.query.network.nodes or self.query.likelihoods:
            estimates[EVIDENCE] = evidence
        mcmc = json if self.kind == "query" else _merged(list(json.values()))
        return Verdict(status, reason, estimates, {"mcmc": mcmc, "mcmc_log_evidence": evidence.value}, self.run.draws)


def _claims(query: QueryProblem, step: QueryStep, exact: Answer, first: Run) -> dict[str, Claim]:
    """Split the answer into its parts: one for each target of a `query`, and two at most for a `joint`."""
    targets = step.question.targets
    discrete = [target for target in targets if query.is_discrete(target.name)]
    numeric = [target for target in targets if not query.is_discrete(target.name)]
    claims: dict[str, Claim] = {}
    if step.kind == "map":
        return {"states": Explanation(query, step.question, exact, first)} if targets else {}
    if step.kind == "joint":
        if numeric:
            claims["moments"] = Density(query, numeric, exact, find_strata(query, [numeric])[0], joint=True)
        return claims | ({"probs": JointTable(query, discrete, exact, first)} if discrete else {})
    for target, strata in zip(numeric, find_strata(query, [[target] for target in numeric]), strict=True):
        if target.tail:
            claims[target.label] = TailClaim(target, target.tail, exact[target.label], strata)
        else:
            claims[target.label] = Density(query, [target], exact[target.label], strata, joint=False)
    claims |= {target.label: Table(query, [target], exact[target.label], first) for target in discrete}
    return {target.label: claims[target.label] for target in targets}


def _merged(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the JSON of a `joint`'s moments and of its table."""
    if len(parts) < 2:
        return parts[0] if parts else {}
    rhats, sizes = ([part[key] for part in parts if part[key]] for key in ("rhat", "ess"))
    shared = {"se": parts[0]["se"] | parts[1]["se"], "rhat": max(rhats, default=None), "ess": min(sizes, default=None)}
    return parts[0] | parts[1] | shared
