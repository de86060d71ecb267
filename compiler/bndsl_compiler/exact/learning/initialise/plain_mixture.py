"""Recognises a network that is a plain mixture of Gaussian regressions, whose maxima `mixture.py` can compare."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bndsl_compiler.exact.learning.initialise.features import Draft, stds
from bndsl_compiler.exact.learning.initialise.mixture import THOROUGH, Constraint, Mixture
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.network import Network, Ref, Term, Variable, case_terms, parameter_uses
from bndsl_compiler.ir.parameters import Kind, Structure
from bndsl_compiler.ir.rows import Rows, is_missing

_MAX_COLUMNS, _MAX_STATES = 40, 32
_MAX_CELLS = 512  # in the copies of one row, since a start is fitted to a copy for each state


def plain_mixture(network: Network, rows: Rows, hidden: Sequence[Variable], rng: np.random.Generator) -> Mixture | None:
    """Return the mixture whose likelihood is the network's up to a constant, if there is one."""
    if len(hidden) != 1 or network.dynamic or network.grouped or rows.weights is not None or rows.likelihoods:
        return None
    (variable,) = hidden
    children = [name for name in network.nodes if variable.name in network.parents[name]]
    if not variable.discrete or network.parents[variable.name] or variable.name in rows.columns or not children:
        return None
    cells = variable.size * sum(column.size for column in rows.columns.values()) / rows.count
    if variable.size > _MAX_STATES or cells > _MAX_CELLS:
        return None
    if not _are_unconstrained(network, [variable.name, *children]):
        return None
    forms = {_form(network, name, Ref(variable.name)) for name in children}
    if len(forms) > 1 or (form := forms.pop()) is None:
        return None
    regressors, structure, tied = form
    if len(children) > 1 and structure is not Structure.DIAGONAL:
        return None
    columns = [rows.columns.get(name) for name in (*children, *regressors)]
    if any(column is None or is_missing(column).any() for column in columns):
        return None
    draft = Draft(network, rows, hidden, {}, rng)
    features, others = (draft.features(map(Ref, some)) for some in (children, regressors))
    if len(features) + len(others) > _MAX_COLUMNS:
        return None
    units = np.concatenate([stds(rows.columns[name])[:, 0] for name in children]) ** 2
    return Mixture(features, others, variable.size, rng, THOROUGH, Constraint(structure, tied, units))


def _are_unconstrained(network: Network, nodes: Sequence[str]) -> bool:
    """Return whether each node has one case, whose parameters are wholly free and are used nowhere else."""
    uses = Counter(name for cases in network.nodes.values() for case in cases for name, _ in parameter_uses(case))
    own = [network.parameters[name] for node in nodes for name, _ in parameter_uses(network.nodes[node][0])]
    free = all(p.free.all() and uses[p.name] == 1 and not (p.prior or p.regularizer) for p in own)
    return free and all(len(network.nodes[node]) == 1 for node in nodes)


def _form(network: Network, child: str, state: Ref) -> tuple[tuple[str, ...], Structure, bool] | None:
    """Return a child's regressors, its covariance's structure and whether that is tied.

    Return None unless each state has its own intercept, and its own weight on each regressor.
    """
    (case,) = network.nodes[child]
    if case.distribution.role is not LINEAR_GAUSSIAN:
        return None
    terms, noise = list(case_terms(case)), case.distribution.noise
    if noise.factor is not None or noise.indexes not in ((), (state,)) or all(term.parent for term in terms):
        return None
    for term in terms:
        plain = Term(1.0, term.coefficient, (state,), term.parent and Ref(term.parent.name))
        if term != plain or not term.coefficient or network.parameters[term.coefficient].tied:
            return None
    variance = network.parameters[noise.parameter]
    structure = variance.structure if variance.own_axes else Structure.SPHERICAL
    if network.variables[child].size == 1 or (variance.kind is Kind.STD and structure is Structure.FULL):
        structure = Structure.DIAGONAL
    regressors = tuple(sorted(term.parent.name for term in terms if term.parent))
    return regressors, structure, variance.tied or not noise.indexes
