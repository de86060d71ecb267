"""A part whose unknowns are all Gaussian: the Kalman filter and smoother, in square-root form."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import (
    Belief,
    Listener,
    Outcome,
    Penalties,
    Request,
    frequencies,
    require_possible,
)
from bndsl_compiler.exact.dynamic.blocks import Block, Step, System
from bndsl_compiler.exact.dynamic.conditioning import Linear, Update
from bndsl_compiler.exact.dynamic.logs import runs_of
from bndsl_compiler.exact.dynamic.parts import Part
from bndsl_compiler.exact.dynamic.riccati import updates
from bndsl_compiler.exact.dynamic.scans import affine_scan, covariance_scan, product, sandwich, times
from bndsl_compiler.exact.dynamic.slices import Slices, count_of, pieces, some
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.progress import report_progress

_PIECE_CELLS = 2**22
_SETTLING = 256, 4096  # steps after which a covariance is looked at, to see whether it has become steady
_STEADY = 1e-15


class Kalman:
    def __init__(self, slices: Slices, part: Part, request: Request) -> None:
        self.slices, self.request = slices, request
        self.block = Block(slices, part.names, part.continuous)
        self.names = tuple(name for name in part.names if name in request.names)
        self.wanted = self.block.wanted(request)
        self.pieces = self._pieces()
        if self.names:
            cells = (self.block.size + len(self.wanted) + 1) ** 2
            require_memory(8 * cells * slices.rows.count, f"the Gaussians of {slices.rows.count:,} steps")

    def run(self, parameters: Parameters, penalties: Penalties, listener: Listener) -> Outcome:
        block, rows = self.block, self.slices.rows
        mean, root = np.zeros((block.size, 1)), np.zeros((block.size, block.size, 1))
        logliks, kept = np.empty(rows.count), []
        for at in self.pieces:
            report_progress("filtering", at.start / rows.count)
            system = block.system(parameters, penalties, {}, at)
            step = block.step(system, at)
            update = updates(step, root, count_of(at))
            means = self._means(system, step, update, mean, at)
            innovations, logs = block.weigh(system, step, update, means[:, :-1], at)
            logliks[at] = logs.real
            require_possible(logliks[at], rows, at.start)
            if self.names:
                wanted = self._wanted(system, step, update, means, root, innovations)
                if self.request.smooth:
                    kept.append((at, wanted, update.previous(innovations)))
                else:
                    listener(self._belief(at, wanted, np.zeros_like(mean), np.eye(block.size)[..., None]))
            mean, root = means[:, -1:], update.root[..., -1:].copy()
        mean, cov = np.zeros_like(mean), np.eye(block.size)[..., None]
        while kept:
            at, wanted, previous = kept.pop()
            report_progress("smoothing", 1 - at.stop / rows.count)
            means, covs = _smoothed(previous, mean, cov)
            listener(self._belief(at, wanted, means[:, 1:], some(covs, slice(1, None))))
            mean, cov = means[:, :1], covs[..., :1]
        return Outcome(logliks)

    def _pieces(self) -> list[slice]:
        """Of bounded size. A long run of like steps is cut near its ends, so that its middle can prove steady."""
        count, slots = self.slices.rows.count, len(self.block.slots)
        starts, _ = runs_of(self.slices.timeline.epochs, self.block.pattern_of)
        stops, cuts = np.append(starts[1:], count), {0, count}
        for margin in _SETTLING:
            long = stops - starts > 8 * margin
            cuts |= {*(starts[long] + margin).tolist(), *(stops[long] - margin).tolist()}
        most = max(16, _PIECE_CELLS // slots**2)
        return [piece for start, stop in pairwise(sorted(cuts)) for piece in pieces(start, stop, most)]

    def _means(self, system: System, step: Step, update: Update, mean: Floats, at: slice) -> Floats:
        """Of the interface: before the first step, and after each."""
        block = self.block
        design, transition = np.split(some(step.rows[:, : block.size], step.kinds), [len(block.observed)])
        gain = product(update.gain, update.whitening())
        offsets = times(gain, block.residuals(system.offset[block.observed], at)) + system.offset[block.handed_on]
        return affine_scan(transition - product(gain, design), offsets, mean)

    def _wanted(
        self, system: System, step: Step, update: Update, means: Floats, root: Floats, innovations: Floats
    ) -> Linear:
        block = self.block
        if set(self.wanted) <= set(block.handed_on):
            places = [block.handed_on.index(place) for place in self.wanted]
            return Linear(means[places, 1:], update.root[places], np.zeros((len(places), len(places), 1)))
        roots = np.concatenate([root, update.root[..., :-1]], axis=-1)
        return block.explain(self.wanted, system, step, update, innovations, means[:, :-1], roots)

    def _belief(self, at: slice, wanted: Linear, mean: Floats, cov: Floats) -> Belief:
        """From the moments of the interface's u."""
        weights = np.broadcast_to(frequencies(self.slices.rows, at), (1, count_of(at)))
        slots = tuple(self.block.slots[place] for place in self.wanted)
        mean, cov = wanted.moments(mean, cov)
        return Belief(self.names, at, weights, {}, slots, mean[None], cov[None])


def _smoothed(previous: Linear, mean: Floats, cov: Floats) -> tuple[Floats, Floats]:
    """The moments of u before the first step and after each, from those after the last."""
    offsets, loadings, noise = (array[..., ::-1] for array in previous)
    means = affine_scan(loadings, offsets, mean)[:, ::-1]
    if loadings.shape[-1] == 1:
        deviations = np.sqrt(np.diagonal(cov)).T
        if (np.abs(sandwich(loadings, cov) + noise - cov) <= _STEADY * deviations * deviations[:, None]).all():
            return means, cov
    return means, covariance_scan(loadings, noise, cov, offsets.shape[-1])[..., ::-1]
