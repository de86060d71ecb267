"""Rao-Blackwellisation: given all other variables, the Gaussian nodes are conditioned on the evidence exactly.

They are then an affine function of standard normal noise. One run of the model on imaginary noise finds that function
with no cancellation (complex-step differentiation), and conditioning is an orthogonal projection of the noise. So zero
variance and partly observed vectors need no special case.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.parameters import Floats, Ints
from bndsl_compiler.sampling.evaluation import numeric_value
from bndsl_compiler.sampling.gaussians import TOLERANCE
from bndsl_compiler.sampling.queries.problem import QueryProblem

BATCH_NUMBERS = 2**22  # about the most array elements to hold at a time

_NO_DENSITY = 1e-11  # an observation whose standard deviation falls below this share of its prior one is determined
_NO_VARIANCE = 1e-14  # the same for a target, where no more than rounding error may be dropped


@dataclass(frozen=True, eq=False)
class Block:
    """Gaussian nodes that are independent of all others, given the evidence and the `switches`."""

    spans: Mapping[str, slice]  # each node's components of the block's noise, in topological order
    switches: tuple[str, ...]  # the variables that the nodes read, unless those are Gaussian or observed
    size: int


class BlockPosterior(NamedTuple):
    """The posterior of a block's noise. Each array has a first axis of configurations of the switches."""

    log_density: Floats  # of the observations that have a density
    densities: Ints  # the number of those; one that lies on a point mass outweighs any density
    misses: Ints  # the number of observations that miss a point mass
    mean: Floats  # (configurations, noise)
    basis: Floats  # (configurations, observations, noise): orthonormal directions with no variance left, or zeros


class Gaussian(NamedTuple):
    """The posterior of one variable in each configuration."""

    mean: Floats  # (configurations, components)
    cov_sqrt: Floats  # (configurations, components, noise)
    scale: Floats  # (configurations, components): the size of the terms that were summed, which bounds rounding error


class _Affine(NamedTuple):
    mean: Floats  # (configurations, components)
    jacobian: Floats  # (configurations, components, noise)


def find_blocks(problem: QueryProblem, nodes: Collection[str]) -> list[Block]:
    """Split the Gaussian ones among these nodes, which include their own ancestors, into independent blocks."""
    gaussians = [name for name in problem.gaussians if name in nodes]
    latent = problem.free.keys() & gaussians
    edges = [(name, parent) for name in gaussians for parent in problem.network.parents[name] if parent in latent]
    return [block_of(problem, part) for part in connected_components(gaussians, edges)]


def block_of(problem: QueryProblem, names: Iterable[str]) -> Block:
    """Lay out the noise of Gaussian nodes that are given in topological order."""
    spans, end = {}, 0
    for name in names:
        spans[name] = slice(end, end + problem.gaussians[name])
        end += problem.gaussians[name]
    parents = {parent for name in spans for parent in problem.network.parents[name]}
    switches = sorted(name for name in parents if name in problem.free and name not in problem.gaussians)
    return Block(spans, tuple(switches), end)


def conditioning_work(problem: QueryProblem, blocks: Sequence[Block], draws: int) -> float:
    """Return roughly how many array elements `condition_noise` processes for this many draws."""
    switches = {name for block in blocks for name in block.switches}
    configurations = min(draws, math.prod(problem.free[n] if problem.is_discrete(n) else draws for n in switches))
    rows = [sum(problem.gaussians[name] for name in block.spans if name in problem.observed) for block in blocks]
    projection = sum(count**2 * block.size for count, block in zip(rows, blocks, strict=True))
    return configurations * (8 * _width(blocks) + projection)


def condition_noise(
    problem: QueryProblem, blocks: Sequence[Block], switches: Mapping[str, Any], noise: Mapping[str, Floats], count: int
) -> tuple[dict[str, Floats], Floats, Ints, Ints]:
    """Turn each node's standard normal noise, of shape (draws, components), into a draw from its posterior.

    A block that is wholly observed needs no noise. Also return each draw's `log_density`, `densities` and `misses`.
    """
    latent = (block for block in blocks if not problem.free.keys().isdisjoint(block.spans))
    stacked = {block: np.hstack([noise[name] for name in block.spans]) for block in latent}
    examples, numbers = distinct(switches.values(), count)
    totals = np.zeros(count), np.zeros(count, int), np.zeros(count, int)
    for chunk in _chunks(len(examples), blocks):
        maps = _affine_maps(problem, blocks, {name: column[examples[chunk]] for name, column in switches.items()})
        draws = np.flatnonzero((numbers >= chunk.start) & (numbers < chunk.stop))
        own = numbers[draws] - chunk.start
        for block in blocks:
            posterior = _condition(problem, block, maps)
            for total, part in zip(totals, posterior[:3], strict=True):
                total[draws] += part[own]
            if (whole := stacked.get(block)) is not None:
                whole[draws] = posterior.mean[own] + _projected(whole[draws], posterior.basis, own)
    moved = {name: whole[:, span] for block, whole in stacked.items() for name, span in block.spans.items()}
    return moved, *totals


def log_densities(
    problem: QueryProblem, blocks: Sequence[Block], switches: Mapping[str, Ints]
) -> dict[Block, tuple[Floats, Ints]]:
    """Return the log density of each block's observations and their number of `densities`, in each configuration."""
    count = max(map(len, switches.values()))
    found = {block: (np.zeros(count), np.zeros(count, int)) for block in blocks}
    for chunk in _chunks(count, blocks):
        maps = _affine_maps(problem, blocks, {name: column[chunk] for name, column in switches.items()})
        for block, (logs, densities) in found.items():
            posterior = _condition(problem, block, maps)
            logs[chunk] = np.where(posterior.misses, -np.inf, posterior.log_density)
            densities[chunk] = posterior.densities
    return found


def conditional_gaussians(
    problem: QueryProblem, block: Block, names: Iterable[str], switches: Mapping[str, Any], count: int
) -> dict[str, Gaussian]:
    """Return the posterior of some of a block's nodes, in each of `count` configurations of its switches."""
    parts: dict[str, list[Gaussian]] = {name: [] for name in names}
    for chunk in _chunks(count, [block]):
        maps = _affine_maps(problem, [block], {name: column[chunk] for name, column in switches.items()})
        posterior = _condition(problem, block, maps)
        for name, found in parts.items():
            mean, jacobian = maps[name]
            cov_sqrt, prior_std = _orthogonal(jacobian, posterior.basis), np.linalg.norm(jacobian, axis=-1)
            varies = np.linalg.norm(cov_sqrt, axis=-1) > _NO_VARIANCE * prior_std
            varies &= np.isnan(problem.observed.get(name, np.nan))
            scale = np.abs(mean) + prior_std + np.matvec(np.abs(jacobian), np.abs(posterior.mean))
            mean = problem.clamped(name, mean + np.matvec(jacobian, posterior.mean))
            arrays = mean, cov_sqrt * varies[..., None], scale
            found.append(Gaussian(*(np.broadcast_to(a, (chunk.stop - chunk.start, *a.shape[1:])) for a in arrays)))
    return {name: Gaussian(*map(np.concatenate, zip(*found, strict=True))) for name, found in parts.items()}


def distinct(columns: Iterable[Any], count: int) -> tuple[Ints, Ints]:
    """Number the distinct rows of these columns. Return a row that has each number, and each row's number."""
    codes, size = np.zeros(count, int), 1
    for column in columns:
        levels = column if column.dtype.kind == "i" else np.unique(column, return_inverse=True)[1]
        if size > 2**40:
            codes, size = np.unique(codes, return_inverse=True)[1], count
        width = int(levels.max()) + 1
        codes, size = codes * width + levels, size * width
    _, examples, numbers = np.unique(codes, return_index=True, return_inverse=True)
    return examples, numbers


def _width(blocks: Sequence[Block]) -> int:
    """Return the size of the Jacobians of one configuration."""
    return max((block.size for block in blocks), default=0) * sum(block.size for block in blocks)


def _chunks(count: int, blocks: Sequence[Block]) -> Iterator[slice]:
    step = max(1, BATCH_NUMBERS // _width(blocks))
    return (slice(start, min(count, start + step)) for start in range(0, count, step))


def _affine_maps(problem: QueryProblem, blocks: Sequence[Block], switches: Mapping[str, Any]) -> dict[str, _Affine]:
    """Express each node in its block's noise, with the observed values in place of its observed parents."""
    places = {name: (span, block.size) for block in blocks for name, span in block.spans.items()}
    directions = 1j * np.eye(max(block.size for block in blocks))[:, None]  # the blocks can share them
    count = max(map(len, switches.values()), default=1)
    maps = {}

    def choose(name: str, distribution: Any) -> Any:
        if name in places:
            span, size = places[name]
            values = problem.unshaped(name, numeric_value(distribution, directions[..., span]))
            whole = np.broadcast_to(values[:size], (size, count, values.shape[-1]))
            maps[name] = _Affine(whole[0].real, whole.imag.transpose(1, 2, 0))
            if name in problem.free:
                return problem.shaped(name, problem.clamped(name, values))
        return switches[name] if name in switches else problem.fixed(name)

    problem.run(choose)
    return maps


def _condition(problem: QueryProblem, block: Block, maps: Mapping[str, _Affine]) -> BlockPosterior:
    """Condition on the observed components one at a time, by Gram-Schmidt orthogonalisation."""
    observed = [
        (name, component, value)
        for name in block.spans
        for component, value in enumerate(problem.observed.get(name, ()))
        if not np.isnan(value)
    ]
    count = len(maps[next(iter(block.spans))].mean)
    log_density, densities, misses = np.zeros(count), np.zeros(count, int), np.zeros(count, int)
    mean, basis = np.zeros((count, block.size)), np.zeros((count, len(observed), block.size))
    for row, (name, component, value) in enumerate(observed):
        offset, coefficients = maps[name].mean[:, component], maps[name].jacobian[:, component]
        shift = coefficients * mean
        residual = value - offset - shift.sum(axis=-1)
        orthogonal = _orthogonal(coefficients[:, None], basis[:, :row])[:, 0]
        std = np.linalg.norm(orthogonal, axis=-1)
        noisy = coefficients[:, block.spans[name].start + component] != 0
        has_density = noisy | (std > _NO_DENSITY * np.linalg.norm(coefficients, axis=-1))
        std = np.where(has_density, std, 1)
        z = np.where(has_density, residual, 0) / std
        basis[:, row] = has_density[:, None] * orthogonal / std[:, None]
        mean += z[:, None] * basis[:, row]
        log_density -= z**2 / 2 + np.log(std) + has_density * math.log(2 * math.pi) / 2
        densities += has_density
        terms = abs(value) + np.abs(offset) + np.abs(shift).sum(axis=-1)
        misses += ~has_density & (np.abs(residual) > TOLERANCE * terms)
    return BlockPosterior(log_density, densities, misses, mean, basis)


def _orthogonal(rows: Floats, basis: Floats) -> Floats:
    """Remove the basis's directions from the rows. A second pass restores the digits that the first loses."""
    for _ in range(2 if basis.shape[1] else 0):
        rows = rows - rows @ basis.mT @ basis
    return rows


def _projected(noise: Floats, basis: Floats, configurations: Ints) -> Floats:
    """Remove from each draw's noise the directions of its own configuration."""
    if len(basis) == 1:
        return noise - noise @ basis[0].T @ basis[0]
    for direction in basis.swapaxes(0, 1):
        direction = direction[configurations]
        noise -= direction * np.einsum("ij,ij->i", direction, noise)[:, None]
    return noise
