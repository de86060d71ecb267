"""Panels: descriptions of plots. Making one does not import matplotlib, which is slow to load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bndsl.render.markup import shortened
from bndsl.render.palette import INK

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Panel:
    """A plot on one pair of axes. Whatever `draw` labels appears in a legend."""

    name: str  # by which `.plot()` chooses it
    draw: Callable[[Axes], None]
    height: float = 1.7  # inches
    wide: bool = False
    repeats_table: bool = False  # a page, which has the table, leaves it out
    remark: str = ""
    heading: str = ""  # shown in place of the name

    @property
    def title(self) -> str:
        return ": ".join(filter(None, (self.heading or self.name, self.remark)))


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label the vertical axis, with row i at y = i and the first row on top."""
    axes.set_yticks(range(len(labels)), [shortened(label, 24) for label in labels])
    axes.set_ylim(len(labels) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0, labelcolor=INK)
    axes.spines["left"].set_visible(False)


def height_for(rows: int) -> float:
    return 0.65 + 0.22 * rows


def first_of(shown: int, count: int) -> str:
    """Return the remark for a panel that leaves rows out."""
    return f"the first {shown} of {count:,}" if count > shown else ""
