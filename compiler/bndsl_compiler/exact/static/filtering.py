"""Conditions a block of any length on its observed components, as a square-root Kalman filter and smoother would.

The block's nodes are taken in stages, parents first. Only the components that are still needed pass from one stage to
the next, as its state, so the cost of a long chain is linear. The axes are those of `gaussian/systems.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.gaussian.conditioning import Conditional, condition, no_state
from bndsl_compiler.exact.gaussian.systems import Member, System
from bndsl_compiler.ir.parameters import Floats
from bndsl_grammar.diagnostics import error

STAGE_SIZE = 32  # components; long stages spare calls, and short ones arithmetic
_TOLERANCE = 1e-13  # as for `update_cov_sqrt`
_LARGEST_STD = 1e152


class Gaussians(NamedTuple):
    """The posterior of some components, for each combination and row."""

    mean: Floats  # (c, size, rows)
    cov_sqrt: Floats  # (c, p, size, any width)

    @property
    def cov(self) -> Floats:
        """(c, p, size, size)."""
        return self.cov_sqrt @ self.cov_sqrt.swapaxes(-1, -2)


class Conditioned(NamedTuple):
    log_density: Floats  # of the observed components, (c, rows)
    densities: Floats | None  # how many of them are not point masses, (c, rows), inf after a miss; None if none can be
    posteriors: list[Gaussians]  # of each group of components that was asked for


class Stage(NamedTuple):
    """Consecutive nodes of a block, which are conditioned together. Its variables are the incoming state and theirs."""

    nodes: slice
    components: slice
    parents: list[list[int]]  # of each node, among the stage's variables
    incoming: int
    outgoing: int
    reported: list[int]  # the outgoing state, the other components that are wanted, and the u of the incoming state
    # The places of the next two are among those reported, which are followed by what the next stage returns.
    groups: dict[int, list[int] | slice]  # the groups that are found in this stage
    returned: list[
        int
    ]  # what the smoother carries back: the u of the incoming state, then components for earlier groups


class _Filtered(NamedTuple):
    found: Conditional
    stage: Stage


def plan_stages(members: Sequence[Member], groups: Sequence[Sequence[int]]) -> list[Stage]:
    """Cut a block into stages that give the joint posterior of each group of components.

    A group is found at its last component, to which the others are carried forward. But a component that is in all the
    groups is carried back to them instead, so that pairing one node with every other keeps the state small.
    """
    sizes = [member.family.variable.size for member in members]
    owners = [number for number, size in enumerate(sizes) for _ in range(size)]
    common = set(groups[0]).intersection(*groups) if groups else set()
    last_use, ends, first_end = list(owners), [list[int]() for _ in members], len(members)
    for number, member in enumerate(members):
        for column in member.parents:
            last_use[column] = number
    for number, group in enumerate(groups):
        ends[end := owners[max(set(group) - common or common)]].append(number)
        first_end = min(first_end, end)
        for column in group:
            last_use[column] = max(last_use[column], end)
    stages, carried, first = [], list[int](), 0
    while first < len(owners):
        start, end = owners[first], owners[min(first + max(len(carried), STAGE_SIZE), len(owners)) - 1] + 1
        own = slice(first, first := first + sum(sizes[start:end]))
        places = {column: place for place, column in enumerate([*carried, *range(own.start, own.stop)])}
        parents = [[places[column] for column in member.parents] for member in members[start:end]]
        incoming, carried = len(carried), [column for column in places if last_use[column] >= end]
        ending = {number: groups[number] for numbers in ends[start:end] for number in numbers}
        back = sorted(column for column in common if column >= own.start and first_end < start)
        asked = [*carried, *(column for group in ending.values() for column in group), *back]
        wanted = dict.fromkeys(column for column in asked if column < own.stop)
        reported = [*(places[column] for column in wanted), *range(len(places), len(places) + incoming)]
        order = {column: place for place, column in enumerate(wanted)}
        order |= {
            column: place for place, column in enumerate(sorted(c for c in common if c >= own.stop), len(reported))
        }
        found = {number: _as_slice([order[column] for column in group]) for number, group in ending.items()}
        returned = [*range(len(wanted), len(reported)), *(order[column] for column in back)]
        stages.append(Stage(slice(start, end), own, parents, incoming, len(carried), reported, found, returned))
    return stages


def filter_system(system: System, stages: Sequence[Stage]) -> Conditioned:
    """Return the density of the observed components, and the joint posterior of each group of components."""
    kept, logs, point_masses = list[_Filtered](), None, np.zeros(1)
    with np.errstate(all="ignore"):
        for found, stage in _forward(system, stages):
            logs = found.log_density if logs is None else logs + found.log_density
            if found.point_masses is not None:
                point_masses = point_masses + found.point_masses
            if kept or stage.groups:
                kept.append(_Filtered(found, stage))
        posteriors = dict(_backward(system, kept))
    assert logs is not None
    if np.isnan(logs.max()):  # a value so far out that it overflowed
        np.fmax(logs, -np.inf, out=logs)
    densities = None
    if system.singular:
        densities = system.by_row(system.observed.sum(axis=0)) - point_masses
        logs[np.isinf(densities)] = -np.inf
    return Conditioned(logs, densities, [posteriors[number] for number in range(len(posteriors))])


def draw_system(system: System, members: Sequence[Member], rng: np.random.Generator) -> Floats:
    """Draw all components from their posterior by backward sampling, once for each combination and row."""
    drawn, later = np.empty((system.combinations, *system.values.shape)), np.zeros((1, 0, 1))
    with np.errstate(all="ignore"):
        filtered = list(_forward(system, plan_stages(members, [[column] for column in range(len(system.values))])))
    for found, stage in reversed(filtered):
        noise = rng.standard_normal((system.combinations, found.cov_sqrt.shape[-1], drawn.shape[-1]))
        values = found.mean + system.apply(found.onward, later) + system.apply(found.cov_sqrt, noise)
        for column, place in stage.groups.items():
            drawn[:, column : column + 1] = values[:, place]
        later = values[:, values.shape[1] - stage.incoming :]
    return drawn


def _forward(system: System, stages: Sequence[Stage]) -> Iterator[_Filtered]:
    state = no_state(system, system.singular and system.observes_singular)
    for stage in stages:
        part, own = system, stage.components
        if len(stages) > 1:
            nodes = zip(system.equations[stage.nodes], stage.parents, strict=True)
            equations = [equation._replace(parents=parents) for equation, parents in nodes]
            values, observed = system.values[own], system.observed[own]
            part = replace(system, equations=equations, values=values, observed=observed, incoming=stage.incoming)
        found = condition(part, state, stage.reported, stage.outgoing, _TOLERANCE)
        if any(matrix.size and not np.abs(matrix).max() < _LARGEST_STD for matrix in (found.onward, found.cov_sqrt)):
            hint = "Use larger units, or look for weights above 1 that multiply along a chain."
            raise error("a variance grows too large for the computer's numbers", hint=hint)
        state = found.outgoing
        yield _Filtered(found, stage)


def _backward(system: System, filtered: list[_Filtered]) -> Iterator[tuple[int, Gaussians]]:
    """The RTS smoother, which carries back the posterior of the u behind each stage's outgoing state."""
    later = None
    for found, stage in reversed(filtered):
        mean, cov_sqrt, size = found.mean, found.cov_sqrt, stage.outgoing
        if later:
            mean = mean + system.apply(found.onward, later.mean[:, :size])
            cov_sqrt = np.concatenate([cov_sqrt, found.onward @ later.cov_sqrt[:, :, :size]], axis=-1)
        if later and later.mean.shape[1] > size:
            widths = (0, 0), (0, 0), (0, 0), (found.cov_sqrt.shape[-1], 0)
            mean = np.concatenate([mean, later.mean[:, size:]], axis=1)
            cov_sqrt = np.concatenate([cov_sqrt, np.pad(later.cov_sqrt[:, :, size:], widths)], axis=2)
        for number, places in stage.groups.items():
            yield number, Gaussians(mean[:, places], cov_sqrt[:, :, places])
        back = stage.returned
        later = Gaussians(mean[:, back], _narrowed(cov_sqrt[:, :, back])) if back else None


def _as_slice(places: list[int]) -> list[int] | slice:
    """Return consecutive places as a slice, which indexes without a copy."""
    start, stop = places[0], places[-1] + 1
    return slice(start, stop) if places == list(range(start, stop)) else places


def _narrowed(cov_sqrt: Floats) -> Floats:
    """Return a square root of the same covariance, with no more columns than rows."""
    return np.swapaxes(np.linalg.qr(cov_sqrt.swapaxes(-1, -2), mode="r"), -1, -2)
