"""A gate and its rows, as the equations of one Newton step in the coefficients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.learning.design import Design
from bndsl_compiler.exact.learning.scatter import padded_groups
from bndsl_compiler.exact.learning.statistics import GateRows
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters

_BLOCK = 8192  # rows at a time


def joined(parts: Sequence[GateRows]) -> GateRows:
    return GateRows(*(np.concatenate([getattr(part, name) for part in parts], axis=-1) for name in GateRows.__slots__))


class Softmax:
    """Works in standardised columns, so that neither units nor a large mean costs digits."""

    def __init__(self, design: Design, rows: GateRows) -> None:
        self.design = design
        self.count = np.bincount(np.searchsorted(design.cells, rows.cells), rows.counts.sum(axis=0))
        offsets = rows.columns - rows.columns[:, :1]
        shift, spread = offsets.mean(axis=1), offsets.std(axis=1)
        standard = np.ones((design.width, len(rows.cells)))
        standard[1:] = (offsets - shift[:, None]) / np.where(spread > 0, spread, 1)[:, None]
        self._basis = np.diag(np.append(1.0, spread))  # [1, columns] = standard columns · basis
        self._basis[0, 1:] = rows.columns[:, 0] + shift
        self._groups = [
            (
                np.searchsorted(design.cells, cells),
                np.take(standard, members, axis=1).swapaxes(0, 1),
                (np.take(rows.counts, members, axis=1) * real).swapaxes(0, 1),
            )
            for cells, members, real in padded_groups(rows.cells)
        ]

    def block_ids(self) -> tuple[Ints, int]:
        slots = self.design.slots
        return slots.reshape(len(slots), -1), self.design.width * slots.shape[1]

    def standardised(self, parameters: Parameters) -> Floats:
        """The weights of the standardised columns, (cells, states, width)."""
        return self.design.matrix(parameters) @ self._basis.T

    def loglik(self, parameters: Parameters) -> float:
        return float(sum((counts * logs).sum() for _, _, counts, logs in self._log_chances(parameters)))

    def loss(self, parameters: Parameters) -> float:
        return -self.loglik(parameters)

    def equations(self, parameters: Parameters) -> tuple[Floats, Floats]:
        """A square root of each cell's curvature, and the targets that its gradient implies."""
        design, (gradient, curvature) = self.design, self._derivatives(parameters)
        eigenvalues, vectors = np.linalg.eigh(curvature)
        kept = eigenvalues > 1e-13 * np.maximum(eigenvalues[:, -1:], 1e-2 * self.count[:, None])
        roots = np.sqrt(np.where(kept, eigenvalues, 1.0))
        rows = ((roots * kept)[..., None] * vectors.mT).reshape(len(roots), -1, design.layout.size, design.width)
        blocks = rows @ (self._basis[:, design.slot_columns] * design.slot_scales)
        return blocks, (gradient[:, None] @ vectors)[:, 0] * kept / roots

    def slope(self, parameters: Parameters) -> tuple[Ints, Floats, Floats]:
        """The unknowns, with the log likelihood's slope in each, and about its curvature."""
        design = self.design
        gradient = np.zeros((len(self.count), design.layout.size, design.width))
        for places, columns, counts, logs in self._log_chances(parameters):
            gradient[places] += (counts - counts.sum(axis=1, keepdims=True) * np.exp(logs)) @ columns.mT
        basis = self._basis[:, design.slot_columns] * design.slot_scales
        return design.slots, gradient @ basis, self.count[:, None, None] * (basis**2).sum(axis=0) / 4

    def _derivatives(self, parameters: Parameters) -> tuple[Floats, Floats]:
        cells, states, width = len(self.count), self.design.layout.size, self.design.width
        gradient, curvature = np.zeros((cells, states, width)), np.zeros((cells, states * width, states * width))
        for places, columns, counts, logs in self._log_chances(parameters):
            chances, totals = np.exp(logs), counts.sum(axis=1, keepdims=True)
            gradient[places] += (counts - totals * chances) @ columns.mT
            weighted = columns * np.sqrt(totals)
            products = (chances[:, :, None] * weighted[:, None]).reshape(len(places), states * width, -1)
            part = -(products @ products.mT)
            own = products @ weighted.mT
            for state in range(states):
                span = slice(state * width, (state + 1) * width)
                part[:, span, span] += own[:, span]
            curvature[places] += part
        return gradient.reshape(cells, -1), curvature

    def _log_chances(self, parameters: Parameters) -> Iterator[tuple[Ints, Floats, Floats, Floats]]:
        weights = self.standardised(parameters)
        for places, columns, counts in self._groups:
            for start in range(0, columns.shape[-1], _BLOCK):
                block = columns[..., start : start + _BLOCK]
                logits = weights[places] @ block
                logits -= logits.max(axis=1, keepdims=True)
                logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
                yield places, block, counts[..., start : start + _BLOCK], logits
