"""A small junction tree, run for one row straight from its outlines, since slots do not repay a single run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.static.propagation import LEAST_TOTAL, SMALLEST
from bndsl_compiler.exact.static.tree import Outline, Scope, Tree
from bndsl_compiler.ir.parameters import Floats


class _Sender(NamedTuple):
    potential: Floats
    message: Floats
    parent: int
    unshared: tuple[int, ...]  # the parent's axes that the message lacks


def direct_marginals(tree: Tree, tables: Sequence[Floats]) -> tuple[Floats, float] | None:
    """The chances of each wanted variable, end to end, and the log of the total; None if that is 0 or needs logs."""
    try:
        with np.errstate(under="raise", over="raise"):
            senders, total = _collect(tree, tables)
    except FloatingPointError:
        return None
    if not total > LEAST_TOTAL:
        return None
    beliefs = {len(senders): np.ones(())}
    for number in reversed(range(len(senders))):
        potential, message, parent, unshared = senders[number]
        beliefs[number] = potential * (np.add.reduce(beliefs[parent], unshared) / np.maximum(message, SMALLEST))
    found = []
    for (name,) in tree.wanted:
        scope = tree.outlines[home := tree.homes[name]].scope
        others = [*range(len(scope))]
        del others[scope.index(name)]
        found.append(np.add.reduce(beliefs[home], tuple(others)))
    return np.concatenate(found), math.log(total)


def _collect(tree: Tree, tables: Sequence[Floats]) -> tuple[list[_Sender], float]:
    """Each clique but the root, and the total."""
    outlines = tree.outlines
    parts: list[list[Floats]] = [[] for _ in outlines]
    for table, scope in zip(tables, tree.scopes, strict=True):
        home = tree.home(scope)
        parts[home].append(_aligned(table, scope, outlines[home]))
    senders = []
    for (scope, _, eliminated), own in zip(outlines[:-1], parts, strict=False):
        potential = reduce(np.multiply, own)
        message = np.add.reduce(potential, tuple(range(eliminated)))
        parent = tree.home(shared := scope[eliminated:])
        parts[parent].append(_aligned(message, shared, outlines[parent]))
        unshared = tuple([axis for axis, name in enumerate(outlines[parent].scope) if name not in shared])
        senders.append(_Sender(potential, message, parent, unshared))
    return senders, reduce(np.multiply, parts[-1]).item()


def _aligned(table: Floats, scope: Scope, outline: Outline) -> Floats:
    """To broadcast against the clique. A message is in order already; a table also has an axis for its one row."""
    names, sizes, _ = outline
    shape, axes = [1] * len(names), [*map(names.index, scope)]
    for axis in axes:
        shape[axis] = sizes[axis]
    if axes != (rising := sorted(axes)):
        table = table.transpose([*map(axes.index, rising), len(axes)])
    return table.reshape(shape)
