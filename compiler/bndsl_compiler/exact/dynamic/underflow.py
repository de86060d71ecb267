"""Whether a forward pass in scaled chances lost anything that matters to underflow. Arrays are folded in lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.factors import Factor
from bndsl_compiler.exact.dynamic.messages import SAFE, Scaled, moved
from bndsl_compiler.exact.dynamic.scans import Lanes
from bndsl_compiler.exact.dynamic.slices import some
from bndsl_compiler.exact.dynamic.transitions import Transition
from bndsl_compiler.ir.parameters import Floats, Ints


class Doubts(NamedTuple):
    places: Ints
    least: Floats  # the predicted chance there, from which none of its digits is lost


def doubtful_steps(lanes: Lanes, predicted: Floats, totals: Floats, scales: Floats) -> Doubts:
    """Those with a chance too small to trust, unless the next step gives every state far more than its error.

    `totals` are the sums of each step's chances given its row, and `scales` what those were then divided by.
    """
    least, smallest = SAFE / lanes.before(scales, np.ones(1)), predicted.min(axis=0)
    least[lanes.padding] = 0.0
    places = np.flatnonzero(smallest < least)
    following = smallest[lanes.places((lanes.steps[places] + 1) % lanes.count)]
    swamped = (np.minimum(totals[places], following * scales[places]) >= least[places]) & (places != lanes.last)
    return Doubts(places[~swamped], least[places[~swamped]])


def lost_a_state(
    doubts: Doubts, lanes: Lanes, predicted: Floats, transitions: Sequence[Transition], emission: Factor, start: Floats
) -> bool:
    """Whether any of those small chances is not a true zero. The last three arguments are in logs."""
    if not len(doubts.places):
        return False
    earlier = lanes.steps[doubts.places] - 1
    logs = some(emission.logs.reshape(len(start), -1), emission.kinds_at(earlier))
    alive = (predicted[:, lanes.places(np.maximum(earlier, 0))] > 0) & (logs > -np.inf)
    alive[:, earlier < 0] = start > -np.inf
    allowed = [each.with_table(1.0 * (each.table > -np.inf)) for each in transitions]
    possible = moved(Scaled(), allowed, doubts.places, 1.0 * alive[:, None])[:, 0] > 0
    return bool((possible & (predicted[:, doubts.places] < doubts.least)).any())
