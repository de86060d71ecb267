"""From logs to chances, at one speed however small those are."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.ir.parameters import Floats

_SLOW = -512.0  # below this, the C library's exp takes four times as long
_SAMPLED = 61  # rows, of which one is looked at
_NOTHING = -746.0  # whose exp rounds to 0


def exponentiate(logs: Floats) -> Floats:
    """In place. Where many are far below 0, as in a mixture whose components lie apart, it squares exp of half."""
    if not logs[..., ::_SAMPLED].min(initial=0.0) < _SLOW:
        return np.exp(logs, out=logs)
    np.maximum(logs, _NOTHING, out=logs)
    logs *= 0.5
    return np.square(np.exp(logs, out=logs), out=logs)
