"""`query`, `joint` and `map`: one row of evidence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.clashes import impossible_evidence
from bndsl_compiler.exact.static.inference import Inference, plain_tables
from bndsl_compiler.exact.static.knowledge import Knowledge, evidence_row
from bndsl_compiler.exact.static.mixtures import tail_chances, whole_mixture
from bndsl_compiler.exact.static.plan import Plan, plan_inference, plan_marginals, want_of
from bndsl_compiler.exact.static.propagation import Collected
from bndsl_compiler.ir.limits import memory_limit, require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.questions import Evidence, Question, Target
from bndsl_compiler.ir.results import Explanation, Joint, Marginal, Marginals
from bndsl_compiler.ir.rows import Rows

if TYPE_CHECKING:
    from bndsl_compiler.exact.static.flat import FlatTree
    from bndsl_compiler.exact.static.slicing import Slicer

_FLAT_CELLS = 400  # for each clique; past this, calls cost less than index maps


def marginals(network: Network, parameters: Parameters, question: Question) -> Marginals:
    row, knowledge = evidence_row(network, question.evidence)
    found: dict[str, Marginal] = {}
    for share in _kept_shares(network, knowledge, question.targets, memory_limit()):
        answers, log_total = share.answer(parameters, row, question.evidence)
        found.update(zip(share.labels, answers, strict=True))
    return Marginals(found, _log_evidence(log_total, knowledge))


def joint(network: Network, parameters: Parameters, question: Question) -> Joint:
    row, knowledge = evidence_row(network, question.evidence)
    want = want_of(network, question.targets)
    require_memory(8 * math.prod(network.variables[name].size for name in want.discrete), "this joint table")
    wants = [want._replace(columns=()), want._replace(discrete=())]
    inference, collected = run_query(plan_inference(network, knowledge, wants), parameters, row, question.evidence)
    beliefs = collected.beliefs()
    probs = inference.chances(0, beliefs)[..., 0] if want.discrete else None
    moments = whole_mixture(inference.mixture(1, beliefs)) if want.columns else None
    return Joint(probs, moments, _log_evidence(collected.log_total[0], knowledge))


def most_probable(network: Network, parameters: Parameters, question: Question) -> Explanation:
    """The targets' most probable states together, with every other variable summed out."""
    row, knowledge = evidence_row(network, question.evidence)
    names = tuple(target.name for target in question.targets)
    plan = plan_inference(network, knowledge, maximised=names)
    inference, collected = run_query(plan, parameters, row, question.evidence)
    peak = inference.collect(set(plan.maximised))
    best = peak.best()
    states = {name: best[name] if name in best else int(row.columns[name][0]) for name in names}
    chance = min(1.0, math.exp(peak.log_total[0] - collected.log_total[0]))
    return Explanation(states, chance, _log_evidence(collected.log_total[0], knowledge))


def run_query(plan: Plan, parameters: Parameters, row: Rows, evidence: Evidence) -> tuple[Inference, Collected]:
    """Run the plan on the row of some evidence, which must be possible."""
    inference = Inference(plan, parameters, row, placed=False)
    collected = inference.collect()
    if collected.log_total[0] == -math.inf:
        raise impossible_evidence(plan.network, parameters, evidence)
    return inference, collected


class _Share:
    """A plan for some of the targets, which is kept for when the same variables are given again."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.labels = plan, [target.label for target in plan.targets]
        self._last: Parameters | None = None
        self._slicer: Slicer | None = None  # of the last parameters, once they have come twice

    def answer(self, parameters: Parameters, row: Rows, evidence: Evidence) -> tuple[Sequence[Marginal], float]:
        last, self._last = self._last, parameters
        if last is not None and self._flat:
            tables = self._sliced(parameters, row) if parameters is last else None
            if quick := self._flat.marginals(tables or plain_tables(self.plan, parameters, Reader(row))):
                return quick
        inference, collected = run_query(self.plan, parameters, row, evidence)
        beliefs = collected.beliefs()
        answers: list[Marginal] = []
        for number, target in enumerate(self.plan.targets):
            if self.plan.wants[number].discrete:
                answers.append(inference.chances(number, beliefs)[:, 0])
            elif target.tail:
                answers.append(float(tail_chances(inference.mixture(number, beliefs), target.tail)[0]))
            else:
                answers.append(whole_mixture(inference.mixture(number, beliefs)))
        return answers, collected.log_total[0]

    def _sliced(self, parameters: Parameters, row: Rows) -> list[Floats] | None:
        slicer = self._slicer
        if slicer is None or slicer.parameters is not parameters:
            from bndsl_compiler.exact.static.slicing import Slicer

            if not Slicer.suits(self.plan):
                return None
            slicer = self._slicer = Slicer(self.plan, parameters)
        return [slicer.cells(row)]

    @cached_property
    def _flat(self) -> FlatTree | None:
        """For a small tree of plain tables, whose targets are distinct and unknown."""
        from bndsl_compiler.exact.static.flat import FlatTree

        plan, tree = self.plan, self.plan.tree
        plain = not (plan.gates or plan.groups) and all(tree.wanted) and len(tree.wanted) == len(plan.targets)
        if not plain or not tree.wanted or tree.cells > _FLAT_CELLS * len(tree.cliques):
            return None
        return FlatTree(tree.scopes, {name: v.size for name, v in plan.network.variables.items()}, tree.wanted)


@lru_cache(maxsize=16)
def _kept_shares(network: Network, knowledge: Knowledge, targets: tuple[Target, ...], memory: int) -> list[_Share]:
    """The limit on `memory` is part of the key, since it shapes the plans."""
    return [_Share(plan) for plan in plan_marginals(network, knowledge, targets)]


def _log_evidence(log_total: float, knowledge: Knowledge) -> float:
    """With nothing observed it is 0, not the rounding of a sum of chances."""
    return float(log_total) if knowledge.weighed or knowledge.seen - knowledge.cut else 0.0
