"""Shortens an answer in which many members of a plate have the same marginal."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from bndsl.render.marginals import Categorical, Continuous
from bndsl_compiler.ir.network import Network

_MOST_REPEATS = 4


def without_like_members(marginals: Mapping[str, Any], network: Network) -> tuple[dict[str, Any], list[str]]:
    """Return the marginals with only the first of each long run of equal members, and a sentence for each run."""

    def likeness(label: str) -> object:
        variable, marginal = network.variables.get(label), marginals[label]
        if not (variable and variable.member and isinstance(marginal, Categorical | Continuous)):
            return label
        numbers = marginal.probs.values() if isinstance(marginal, Categorical) else (marginal.mean, marginal.cov)
        return variable.member.template, [f"{number:.8g}" for part in numbers for number in np.ravel(part)]

    shown, remarks = {}, []
    for _, run in groupby(marginals, likeness):
        first, *others = run
        shown[first] = marginals[first]
        if len(others) > _MOST_REPEATS:
            what = "probabilities" if isinstance(marginals[first], Categorical) else "mean and sd"
            remarks.append(f"{others[0]} to {others[-1]} have the same {what} as {first}.")
        else:
            shown |= {label: marginals[label] for label in others}
    return shown, remarks
