"""Finds the missing values that cannot be integrated out in closed form."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.systems import group_rows
from bndsl_compiler.exact.node_scope import case_numbers, censored, node_scope_of
from bndsl_compiler.exact.static.blocks import column_of
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.exact.static.likelihoods import censoring_may_hold
from bndsl_compiler.exact.static.observation_pattern import Column
from bndsl_compiler.exact.static.relevance import rows_observing
from bndsl_compiler.ir.distributions import LIKELIHOOD
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Flags, Ints
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.censoring import censoring_of
from bndsl_grammar.diagnostics import Diagnostic


class Gaps(NamedTuple):
    """What each row leaves open. A child counts only if something at or below it is observed or queried."""

    gaussian: Flags  # a likelihood node lacks a Gaussian parent, or a Gaussian is known to lie in a range
    other: Mapping[str, Flags]  # by numeric variable that is not Gaussian, parents first: a child lacks its value

    @property
    def rows(self) -> Flags:
        return np.logical_or.reduce([self.gaussian, *self.other.values()])

    def parts(self) -> Iterator[tuple[Ints, tuple[str, ...] | None]]:
        """Yield the rows that lack the same `other` variables, and their names; or None, for the rows with no gap."""
        first, kinds = group_rows([self.rows, *self.other.values()], len(self.gaussian))
        for kind, row in enumerate(first):
            names = tuple(name for name, flags in self.other.items() if flags[row])
            yield np.flatnonzero(kinds == kind), names if names or self.gaussian[row] else None


def find_gaps(network: Network, rows: Rows, queried: Collection[str] = ()) -> Gaps:
    gaussian = np.full(rows.count, bool(gaussian_ranges(network, rows)))
    other: dict[str, Flags] = {}
    if links := nonlinear_links(network):
        matters = relevant_rows(network, rows, queried)
        for (name, component), children in links.items():
            missing = np.isnan(rows.columns[name][component]) if name in rows.columns else np.ones(rows.count, bool)
            needed = np.logical_or.reduce([matters[child] for child in children])
            if censoring_of(network, name):
                missing = missing | np.logical_or(*censored_rows(network, name, rows))
                if (unsure := needed & ~missing & _is_unsure(network, name, rows)).any():
                    message = f"`{children[0]}` depends on `{name}`, and it is not known whether that is censored"
                    hint = "Fill in the cell that says so, or remove the value."
                    raise NotExact(Diagnostic(message, hint=hint, place=rows.place(int(unsure.argmax()))))
            if (open_rows := missing & needed).any():
                if name in network.non_gaussian:
                    other[name] = open_rows
                else:
                    gaussian |= open_rows
    return Gaps(gaussian, {name: other[name] for name in network.nodes if name in other} if other else {})


def lacks_censored_parent(network: Network, rows: Rows) -> bool:
    """Return whether a node reads a value that may be censored, so that rows with no missing cell are incomplete."""
    censored = [name for name in network.non_gaussian if censoring_of(network, name)]
    return any(
        (name, 0) in nonlinear_links(network)
        and (np.logical_or(*censored_rows(network, name, rows)) | _is_unsure(network, name, rows)).any()
        for name in censored
    )


@lru_cache(maxsize=16)
def nonlinear_links(network: Network) -> Mapping[Column, list[str]]:
    """Return the children of each numeric component, where either it or the child is a likelihood node."""
    likelihoods = {n for n, cases in network.nodes.items() if any(c.distribution.role is LIKELIHOOD for c in cases)}
    links: dict[Column, list[str]] = {}
    for name in network.nodes if likelihoods else ():
        if name in likelihoods or not likelihoods.isdisjoint(network.parents[name]):
            for ref in node_scope_of(network, name).continuous:
                if ref.name in network.nodes and (name in likelihoods or ref.name in likelihoods):
                    links.setdefault(column_of(ref), []).append(name)
    return links


def gaussian_ranges(network: Network, rows: Rows) -> tuple[Column, ...]:
    return tuple(column for column in rows.ranges if column[0] not in network.non_gaussian)


def relevant_rows(network: Network, rows: Rows, queried: Collection[str]) -> dict[str, Flags]:
    """Flag for each node the rows in which it, or something below it, is observed or queried."""
    everywhere = {*queried, *(name for name, _ in rows.ranges)}
    found = {name: rows_observing({name}, rows) | (name in everywhere) for name in network.nodes}
    for name in reversed(list(network.nodes)):
        for parent in found.keys() & network.parents[name]:
            found[parent] |= found[name]
    return found


def censored_rows(network: Network, name: str, rows: Rows) -> tuple[Flags, Flags]:
    """Flag the rows whose recorded value is known to be a lower bound, and those in which it is an upper one."""
    above = below = np.zeros(rows.count, dtype=bool)
    if name in rows.columns and censoring_of(network, name):
        node, unknown = node_scope_of(network, name), np.full(rows.count, MISSING_STATE)
        states = {ref: rows.columns.get(ref.name, unknown) for ref in node.discrete}
        for number, case in enumerate(node.cases):
            applies = (case_numbers(node, states) == number) & ~np.isnan(rows.columns[name][0])
            over, under = censored(case, states)
            above, below = above | (over & applies), below | (under & applies)
    return above, below


def may_be_censored(network: Network, name: str, rows: Rows) -> Flags:
    """Flag the rows whose recorded value is, or for all that they say may be, only a bound."""
    if name not in rows.columns or not censoring_of(network, name):
        return np.zeros(rows.count, dtype=bool)
    return censoring_may_hold(network, name, rows) & ~np.isnan(rows.columns[name][0])


def _is_unsure(network: Network, name: str, rows: Rows) -> Flags:
    """Flag the rows that do not say whether a value is censored."""
    conditions = (rows.columns.get(one.condition.ref.name, MISSING_STATE) for one in censoring_of(network, name))
    return np.logical_or.reduce([np.broadcast_to(states == MISSING_STATE, rows.count) for states in conditions])
