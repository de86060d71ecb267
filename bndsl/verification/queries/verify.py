"""The verdict on `query`, `joint` and `map`, from sums over the NumPyro model's densities and from its draws."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from bndsl.core.state import prepared
from bndsl.verification.agreement import DOUBLINGS, MEAN_TOLERANCE, ChainMeans, Ruling, judge, stated_error
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.levels import posed
from bndsl.verification.problem import Problem
from bndsl.verification.queries.claims import ROUNDING, ChainComparison, Claim, Key, StackedComparisons, named
from bndsl.verification.queries.continuous import MomentsClaim, TailClaim
from bndsl.verification.queries.discrete import CountRangeClaim, JointClaim, MapClaim, MarginalClaim
from bndsl.verification.queries.expectations import refined, wrong_expectations
from bndsl.verification.queries.sampling import checked_query, exact_proposal
from bndsl.verification.queries.strata import find_strata
from bndsl.verification.record import EVIDENCE, Estimate, Sampling, Status, Verdict
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.steps import QueryStep
from bndsl_compiler.sampling.queries.adaptation import adapted_proposal
from bndsl_compiler.sampling.queries.importance import ImportanceSampler
from bndsl_compiler.sampling.queries.integrals import Integrals
from bndsl_compiler.sampling.queries.lattice import POINTS, REPLICATES, lattice_runs
from bndsl_compiler.sampling.queries.marginals import Summation
from bndsl_compiler.sampling.queries.metropolis import CHAINS, DRAWS, Run, runs
from bndsl_compiler.sampling.queries.problem import QueryProblem
from bndsl_compiler.sampling.queries.tables import why_no_tables
from bndsl_compiler.sampling.unchecked import Unchecked

_EVIDENCE_TOLERANCE = 0.02
_NEGLIGIBLE_EVIDENCE = 0.005  # a difference that is never flagged, since the estimate may have no variance
_LEAST_EFFICIENCY = 0.1  # of an adapted proposal, whose chains may otherwise be biased
# Without an exact answer, sample until three standard errors are half the tolerance of a mean.
_WANTED_ESS = (6 / MEAN_TOLERANCE) ** 2
_TIGHTENING = 10
_MOST_LATTICE_WORK, _MOST_LATTICE_WIDTH = 1e9, 32  # array elements; the targets' states and components
_NO_STRATA = "the components of the NumPyro model's mixture cannot be listed"


@np.errstate(all="ignore")
def check(problem: Problem, answer: Answer, sampling: Sampling) -> Verdict:
    """Sample the question, and compare the answer with that. If the answer has no numbers, only sample."""
    step = problem.step
    answer.ignore("mcmc_log_evidence", "error_estimate")
    claims_something = bool(answer["exact"] or answer["approximate"]) or answer["log_evidence"].value is not None
    try:
        prepared(problem.model, step.question)  # which requires the values
        query = checked_query(*posed(problem).model, posed(problem).question)
        width = sum(len(query.network.variables[name].labels) for name in query.names)
        require_memory(32.0 * CHAINS * (sampling.draws or 0) * width, "keeping so many draws", hint="Lower `--draws`.")
        chains = _QueryCheck(query, step, answer, sampling, guided=claims_something)
        return chains.compared() if claims_something else chains.sampled_only()
    except Unchecked as failure:
        return Verdict(Status.INCONCLUSIVE if claims_something else None, str(failure), json={"mcmc": None})


class _QueryCheck:
    """The chains of one question, and the parts of the answer that they check.

    If `guided`, the exact engine's posterior serves as the proposal, where it has one.
    """

    def __init__(self, query: QueryProblem, step: QueryStep, answer: Answer, sampling: Sampling, guided: bool) -> None:
        self.query, self.kind = query, step.kind
        self.rng = np.random.default_rng(sampling.seed)
        proposal = exact_proposal(query) if guided else None
        self.guided = proposal is not None
        self.sampler = ImportanceSampler(query, proposal or adapted_proposal(query, self.rng))
        self.longer_runs = runs(self.sampler, self.rng, sampling.draws)
        self.run = next(self.longer_runs)
        self.log_evidence = answer["log_evidence"].stated((1,))
        self.claims = _claims(query, step, answer["exact"] or answer["approximate"], self.run)
        self.error = stated_error(answer)
        self.integrals = Integrals(self.sampler, self.rng)
        self.summed: list[Claim] = []

    def compared(self) -> Verdict:
        """Compare the answer with the sums, and then with the chains."""
        if fault := next(self._faults(), None):
            return self._verdict(Status.DISAGREE, fault)
        if not (ruling := self._judge_chains()):
            if any(claim.needs_sums for claim in self.summed):
                return self._verdict(Status.AGREE, "within tolerance of NumPyro's sums")
            if any(claim.confirmed for claim in self.claims.values()):
                return self._verdict(Status.AGREE, "within tolerance of NumPyro's draws")
            return self._verdict(None, "nothing could be compared; the keys must be those of `bndsl run --json`")
        reason = ruling.reason
        if ruling.status is Status.AGREE and (fault := self._small_difference()):
            return self._verdict(Status.DISAGREE, fault)
        if ruling.status is Status.AGREE:
            reason = f"within tolerance of NumPyro's {'sums and ' if self.summed else ''}draws"
        return self._verdict(ruling.status, f"{reason} ({self._method})")

    def sampled_only(self) -> Verdict:
        """Lengthen the chains until their estimates are precise enough to stand for an answer."""
        reason = "sampled only, with no exact answer to compare"
        for doublings, _ in enumerate(self._runs()):
            sizes = [e.ess for e in self._verdict(None, reason).estimates.values() if e.ess]
            fewest = min([self.run.efficiency * len(self.run.log_evidence) * self.run.length, *sizes])
            if fewest >= _WANTED_ESS or doublings == DOUBLINGS:
                break
        notes = [f"The effective sample size is only {fewest:,.0f}, so trust few digits."] * (fewest < _WANTED_ESS)
        if self._needs_integrals:
            notes += [note for claim in self.claims.values() for note in refined(claim, self.run, self.integrals)]
        return replace(self._verdict(None, f"{reason} ({self._method})"), notes=tuple(notes))

    @property
    def _method(self) -> str:
        return f"Metropolis, {len(self.run.log_evidence)} chains of {self.run.length:,} draws"

    @property
    def _needs_integrals(self) -> bool:
        return bool(self.query.likelihood_nodes or self.query.ranges)

    def _faults(self) -> Iterator[str]:
        """Describe the numbers that differ from the sums, and then those that contradict each other."""
        if np.isinf(self.log_evidence).any():
            yield "the log evidence is not a finite number"
        scopes = [claim.scope for claim in self.claims.values() if claim.scope is not None]
        sums = Summation(self.query, (name for scope in scopes for name in scope))
        marginals = sums.marginals(scopes)
        self.summed = [claim for claim in self.claims.values() if claim.scope in marginals]
        for claim in self.claims.values():
            if claim.scope in marginals:
                yield from claim.summed(marginals[claim.scope])
                continue
            reason = why_no_tables(self.query, self.query.names) or sums.failure or _NO_STRATA
            claim.not_summed(reason)
            integrals = self.integrals if self._needs_integrals else None
            yield from wrong_expectations(claim, self.run, integrals, reason, self.error)
        for claim in self.claims.values():
            yield from claim.contradictions()

    def _judge_chains(self) -> Ruling | None:
        def confirm() -> ChainMeans | None:
            with suppress(Unchecked):
                sampler = self.sampler
                if not self.guided:  # the first proposal may be what went wrong
                    sampler = ImportanceSampler(self.query, adapted_proposal(self.query, self.rng))
                run = next(runs(sampler, self.rng, max(2 * DRAWS, self.run.length)))
                if self.guided or run.efficiency >= _LEAST_EFFICIENCY:
                    return self._stack(run).chains(run.length)
            return None

        if not (first := self._stack(self.run)):
            return None
        first_run = self.run
        longer = ((first if run is first_run else self._stack(run)).chains(run.length) for run in self._runs())
        quantities = first.quantities().admitting(self.error)
        if self.sampler.proposal.noise:  # it may miss a light mode, which `expectations` looks for
            quantities = replace(quantities, negligible=np.maximum(quantities.negligible, quantities.tolerance / 2))
        return judge(quantities, longer, confirm, "in two separate runs")

    def _small_difference(self) -> str:
        """Where there are no sums, look for a difference of a tenth of the chains' tolerance, by quasi-Monte Carlo."""
        width = sum(self.query.network.variables[name].size for name in self.query.names)
        if (self.guided and len(self.summed) == len(self.claims)) or not self._needs_integrals:
            return ""
        if self.sampler.work(REPLICATES * POINTS) > _MOST_LATTICE_WORK or width > _MOST_LATTICE_WIDTH:
            return ""

        def confirm() -> ChainMeans:
            sampler = ImportanceSampler(self.query, adapted_proposal(self.query, self.rng))
            run = next(lattice_runs(sampler, self.rng, 4 * REPLICATES))
            return self._stack(run).chains(run.length)

        with suppress(Unchecked):
            stacks = ((self._stack(run), run.length) for run in islice(lattice_runs(self.sampler, self.rng), 3))
            first, length = next(stacks)
            longer = (stack.chains(length) for stack, _ in chain([(first, length)], stacks))
            quantities = first.quantities().admitting(self.error).tightened(_TIGHTENING)
            ruling = judge(quantities, longer, confirm, "in two separate runs")
            if ruling.status is Status.DISAGREE:
                return f"{ruling.reason} (quasi-Monte Carlo)"
        return ""

    def _runs(self) -> Iterator[Run]:
        """Yield the run and then each longer one, which takes its place."""
        yield self.run
        for run in self.longer_runs:
            self.run = run
            yield run

    def _stack(self, run: Run) -> StackedComparisons:
        parts = (part for claim in self.claims.values() for part in claim.sampled(run))
        return StackedComparisons([self._evidence(run), *parts])

    def _evidence(self, run: Run) -> ChainComparison:
        return ChainComparison(
            named("the log evidence"),
            claimed=self.log_evidence,
            means=run.log_evidence[:, None],
            tolerance=_EVIDENCE_TOLERANCE,
            rounding=rounding(self.log_evidence) + ROUNDING * np.abs(self.log_evidence),
            negligible=_NEGLIGIBLE_EVIDENCE,
        )

    def _verdict(self, status: Status | None, reason: str) -> Verdict:
        estimates: dict[Key, Estimate] = {}
        json: dict[str, Any] = {}
        for label, claim in self.claims.items():
            json[label], found = claim.report(self.run)
            estimates |= found
        (evidence,) = self._evidence(self.run).estimates(1)
        if self.query.observed.keys() & self.query.network.nodes or self.query.likelihoods or self.query.ranges:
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
        return {"states": MapClaim(query, targets, exact, first)} if targets else {}
    if step.kind == "joint":
        if numeric:
            claims["moments"] = MomentsClaim(query, numeric, exact, find_strata(query, [numeric])[0], joint=True)
        if discrete:
            claims["probs"] = JointClaim(query, discrete, exact, first)
        return claims
    for target, strata in zip(numeric, find_strata(query, [[target] for target in numeric]), strict=True):
        if target.range:
            claims[target.label] = TailClaim(query, target, exact[target.label], strata)
        else:
            claims[target.label] = MomentsClaim(query, [target], exact[target.label], strata, joint=False)
    for target in discrete:
        if target.range:
            claims[target.label] = CountRangeClaim(query, target, exact[target.label])
        else:
            claims[target.label] = MarginalClaim(query, [target], exact[target.label], first)
    return {target.label: claims[target.label] for target in targets}


def _merged(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the JSON of a `joint`'s moments and of its table."""
    if len(parts) < 2:
        return parts[0] if parts else {}
    rhats, sizes = ([part[key] for part in parts if part[key]] for key in ("rhat", "ess"))
    shared = {"se": parts[0]["se"] | parts[1]["se"], "rhat": max(rhats, default=None), "ess": min(sizes, default=None)}
    return parts[0] | parts[1] | shared
