"""Decides from the structure alone whether a question has an exact answer."""

from __future__ import annotations

from functools import lru_cache

from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.exact.static.likelihoods import require_observed_parents
from bndsl_compiler.exact.static.observation_pattern import ObservationPattern, evidence_row
from bndsl_compiler.exact.static.plan import Plan, joint_query, plan_inference, plan_marginals
from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.questions import Question, Target, Within
from bndsl_compiler.ir.transforms.binning import resolved


def why_not_exact(network: Network, question: Question, joint: bool = False) -> NotExact | None:
    """Return the error that inference would raise for an unobserved value that it cannot integrate out."""
    stacks_families = joint and network.non_gaussian
    if _is_linear_in_numbers(network) and not stacks_families and Within not in map(type, question.evidence):
        return None
    network, evidence = resolved(network, question)
    row, pattern = evidence_row(evidence)
    try:
        for plan in _plans(network, pattern, question.targets, joint):
            require_observed_parents(plan, Reader(row, placed=False), answering=True)
    except NotExact as cause:
        return cause
    return None


@lru_cache(maxsize=16)
def _plans(network: Network, pattern: ObservationPattern, targets: tuple[Target, ...], joint: bool) -> list[Plan]:
    if joint and any(target.name in network.non_gaussian or target.name in pattern.ranged for target in targets):
        return [plan_inference(network, pattern, [joint_query(network, [target]) for target in targets])]
    return plan_marginals(network, pattern, targets)


@lru_cache(maxsize=16)
def _is_linear_in_numbers(network: Network) -> bool:
    """Return whether only linear Gaussians read numbers, and they only Gaussians, so that every marginal is exact."""
    for name, cases in network.nodes.items():
        numbers = [parent for parent in network.parents[name] if not network.variables[parent].discrete]
        is_likelihood = any(case.distribution.role is LIKELIHOOD for case in cases)
        if any(is_likelihood or parent in network.non_gaussian for parent in numbers):
            return False
    return True
