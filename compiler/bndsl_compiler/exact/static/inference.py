"""Runs a plan of exact inference on a batch of rows. A single query is a batch of one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.distributions.mixture import FamilyMixture
from bndsl_compiler.exact.gaussian.systems import System
from bndsl_compiler.exact.node_scope import node_scope_of, numeric_mixture, recorded
from bndsl_compiler.exact.precision import FAR, TRIALS, changed, perturbed
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.blocks import Block
from bndsl_compiler.exact.static.equations import block_system
from bndsl_compiler.exact.static.factors import (
    evidence_tables,
    factor_tables,
    filled_parents,
    likelihood_table,
    require_moderate_links,
    scope_states,
)
from bndsl_compiler.exact.static.filtering import Gaussians, filter_system
from bndsl_compiler.exact.static.junction_tree import Scope
from bndsl_compiler.exact.static.likelihoods import require_observed_parents, with_missing_counts_as_zero
from bndsl_compiler.exact.static.plan import Plan
from bndsl_compiler.exact.static.propagation import Collected, LogTable, collect
from bndsl_compiler.ir.parameters import Flags, Floats, Parameters
from bndsl_compiler.ir.rows import Rows


class Mixture(NamedTuple):
    """The posterior of some continuous components."""

    weights: Floats  # (c, rows)
    gaussians: Gaussians
    system: System | None  # which says each row's pattern; None where every component is observed


class Inference:
    """An E step passes `penalty`: what a block's log density loses, (c, rows). `placed` is as for `Reader`."""

    def __init__(
        self,
        plan: Plan,
        parameters: Parameters,
        rows: Rows,
        placed: bool = True,
        penalty: Callable[[Block], Floats] | None = None,
    ) -> None:
        reader = Reader(rows, placed=placed)
        require_observed_parents(plan, reader, answering=penalty is None)
        self.plan, self.given, self.rows = plan, rows, with_missing_counts_as_zero(plan, rows)
        self._parameters, self._reader = parameters, reader
        self.tables = plain_tables(plan, parameters, reader)
        self.log_tables = [likelihood_table(factor, parameters, reader) for factor in plan.likelihood_factors]
        reader = Reader(self.rows, placed=placed)
        self._systems = {block: block_system(block, parameters, reader) for block in plan.groups}
        self._conditioned = {block: filter_system(self._systems[block], plan.stages[block]) for block in plan.groups}
        for block in plan.evidence_blocks:
            values, densities, _ = self._conditioned[block]
            if penalty and (lost := penalty(block)).any():
                values = values - lost
            shape = (*block.shape, -1)
            self.log_tables.append(
                LogTable(values.reshape(shape), None if densities is None else densities.reshape(shape))
            )

    def collect(self, maximised: Collection[str] = (), trial: int = 0) -> Collected:
        """In a `trial`, the log densities are perturbed by their rounding error."""
        log_tables = list(self.log_tables)
        for place, block in enumerate(self.plan.evidence_blocks if trial else (), len(self.plan.likelihood_factors)):
            values = log_tables[place].values
            moved = perturbed(values.reshape(block.combinations, -1), trial, self._systems[block].keys())
            log_tables[place] = log_tables[place]._replace(values=moved.reshape(*block.shape, -1))
        return collect(self.plan.tree, self.tables, log_tables, maximised)

    def unresolved(self, collected: Collected, answers: Callable[[int], Iterable[Floats]] | None = None) -> Flags:
        """Return the rows whose answers depend on rounding. `answers` gives a trial's, by default its beliefs."""

        def beliefs(trial: int) -> Iterable[Floats]:
            return (self.collect(trial=trial) if trial else collected).beliefs().values()

        far = (collected.log_total < FAR) & (collected.log_total > -np.inf)
        if not far.any():
            return far
        answers = answers or beliefs
        found = answers(0)
        return far & np.any([changed(found, answers(trial)) for trial in TRIALS], axis=0)

    def require_moderate_links(self, collected: Collected) -> None:
        """Raise an error for a row that seems impossible because a link overflows."""
        if (impossible := collected.log_total == -np.inf).any():
            for factor in self.plan.likelihood_factors:
                require_moderate_links(factor, self._parameters, self._reader, impossible)

    def overflowed(self) -> bool:
        """Whether some density is 0 only because its logarithm is too large for a float."""
        return any(
            (np.isneginf(logs) & (densities is None or np.isfinite(densities))).any()
            for logs, densities, _ in self._conditioned.values()
        )

    def probabilities(self, number: int, beliefs: dict[Scope, Floats]) -> Floats:
        """Return the joint posterior of a want's discrete variables, observed ones included: (*variables, rows)."""
        names, scope = self.plan.queries[number].discrete, self.plan.sources[number].scope
        if names == scope:
            return beliefs[scope]
        axes = {name: axis for axis, name in enumerate(dict.fromkeys(scope + names))}
        operands: list[object] = [beliefs[scope], [*range(len(scope)), ...]]
        for name in dict.fromkeys(names).keys() - set(scope):
            states = np.arange(self.plan.network.variables[name].size)[:, None]
            operands += [states == self.rows.columns[name], [axes[name], ...]]
        return np.einsum(*operands, [*[axes[name] for name in names], ...])  # type: ignore[call-overload]

    def mixture(self, number: int, beliefs: dict[Scope, Floats]) -> Mixture:
        """Return the posterior of a want's continuous components."""
        scope, block, _ = self.plan.sources[number]
        weights = beliefs[scope].reshape(block.combinations if block else 1, -1, beliefs[scope].shape[-1])
        return Mixture(weights[:, 0] if weights.shape[1] == 1 else weights.sum(axis=1), *self.gaussians(number))

    def family_mixture(self, number: int, beliefs: dict[Scope, Floats]) -> FamilyMixture:
        """Return the posterior of a queried numeric likelihood node."""
        query, scope = self.plan.queries[number], self.plan.sources[number].scope
        node = node_scope_of(self.plan.network, query.count_node)
        states, missing = scope_states(query.discrete, scope, node.network, self.given), recorded(node, self._reader)
        reader = filled_parents(node, self._reader)
        return numeric_mixture(node, self._parameters, states, reader, beliefs[scope], np.isnan(missing))

    def gaussians(self, number: int) -> tuple[Gaussians, System | None]:
        """Return a want's continuous components, observed ones included, for each combination of its block."""
        columns, (_, block, group) = self.plan.queries[number].columns, self.plan.sources[number]
        observed = [column in self.plan.pattern.always_observed for column in columns]
        cells = [self.rows.columns[name][c] for (name, c), known in zip(columns, observed, strict=True) if known]
        if block is None:
            name = columns[0][0]
            whole = self.rows.columns[name]
            values = whole if columns == tuple((name, c) for c in range(len(whole))) else np.array(cells)
            return Gaussians(values[None], np.zeros((1, 1, len(cells), 0))), None
        found = self._conditioned[block].posteriors[group]
        if cells:
            mean, unknown = np.empty((len(found.mean), len(columns), self.rows.count)), np.logical_not(observed)
            cov_sqrt = np.zeros((*found.cov_sqrt.shape[:2], len(columns), found.cov_sqrt.shape[-1]))
            mean[:, ~unknown], mean[:, unknown], cov_sqrt[:, :, unknown] = cells, found.mean, found.cov_sqrt
            found = Gaussians(mean, cov_sqrt)
        return found, self._systems[block]


def plain_tables(plan: Plan, parameters: Parameters, reader: Reader) -> list[Floats]:
    """Return the junction tree's probability tables: of the discrete nodes, and then of the soft evidence."""
    variables, always = plan.network.variables, plan.pattern.always_observed
    soft = evidence_tables({name: variables[name].size for name in plan.soft}, reader.rows, always) if plan.soft else []
    return factor_tables(plan.factors, parameters, reader) + soft
