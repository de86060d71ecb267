"""Reads a node's parents from Monte Carlo draws where they are not observed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.network import Ref


@dataclass(frozen=True, eq=False)
class DrawnReader(Reader):
    """Its rows repeat, once for each draw. `drawn` holds states, or single components, with as many entries."""

    drawn: Mapping[Ref, NDArray[Any]] = field(default_factory=dict)

    def cells(self, ref: Ref) -> NDArray[Any]:
        return self.drawn[ref] if ref in self.drawn else super().cells(ref)
