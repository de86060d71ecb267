"""Tables over the discrete slots of a step, with a last axis of rows, and the sums that take slots out of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.exact.dynamic.blocks import examples, relabelled
from bndsl_compiler.exact.dynamic.logs import Logs, Reduction, best, chances
from bndsl_compiler.exact.dynamic.slices import Some, count_of, some
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Floats, Ints

Scope = tuple[Ref, ...]
Sizes = Mapping[Ref, int]
_FAR = -1e3


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    scope: Scope
    logs: Logs  # (*scope, kinds); an axis on which nothing depends may have length 1
    kinds: Ints | None = None  # of each row; None where there is one kind, or one for each row
    members: tuple[Factor, ...] = ()  # those of which it is the product
    bucket: Factor | None = None  # the one of which it is a sum, over the first slot
    answer: Callable[[Some, Floats], None] | None = None  # takes places among the rows, and the posterior there
    wanted: bool = False  # it, or a factor behind it, has an `answer`
    by_row: bool = False  # some such answer needs each row apart, and cannot take the sum over a kind

    @property
    def summable(self) -> bool:
        return not self.by_row and (self.kinds is not None or self.logs.shape[-1] == 1)

    def kinds_at(self, places: Some) -> Some:
        """Where those rows lie on the last axis of the logs, for `some`."""
        return places if self.kinds is None else self.kinds[places]

    def along(self, scope: Scope) -> Logs:
        """The logs, with an axis for each slot of a wider scope."""
        order = sorted(range(len(self.scope)), key=lambda axis: scope.index(self.scope[axis]))
        absent = tuple(axis for axis, slot in enumerate(scope) if slot not in self.scope)
        return np.expand_dims(self.logs.transpose(*order, len(order)), absent)


def cells(scope: Iterable[Ref], sizes: Sizes) -> int:
    return math.prod(sizes[slot] for slot in scope)


def grid(scope: Scope, sizes: Sizes) -> dict[Ref, Ints]:
    """Every combination, with a last axis for the rows."""
    return dict(zip(scope, np.indices((*(sizes[slot] for slot in scope), 1), sparse=True), strict=False))


def flat_grid(scope: Scope, sizes: Sizes) -> dict[Ref, Ints]:
    """Every combination, on one axis."""
    numbers = np.indices([sizes[slot] for slot in scope]).reshape(len(scope), cells(scope, sizes), 1)
    return dict(zip(scope, numbers, strict=True))


def multiplied(factors: Sequence[Factor], scope: Scope, sizes: Sizes) -> Factor:
    """Rows stay grouped in kinds for as long as those are few."""
    varied = [factor for factor in factors if factor.logs.shape[-1] > 1]
    kinds = _joint_kinds(varied)
    places = examples(kinds) if kinds is not None and len(varied) > 1 else None
    parts = []
    for factor in factors:
        logs = factor.along(scope)
        if factor.kinds is not None and kinds is not factor.kinds:
            logs = some(logs, some(factor.kinds, places))
        if logs.size > 1 or logs.any():
            parts.append(logs)
    parts.sort(key=np.size)
    logs = sum(parts[1:], parts[0]) if parts else np.zeros(1)
    logs = np.broadcast_to(logs, (*(sizes[slot] for slot in scope), logs.shape[-1]))
    wanted = [factor for factor in factors if factor.wanted]
    by_row = any(factor.by_row for factor in wanted)
    return Factor(scope, logs, kinds, tuple(wanted), wanted=bool(wanted), by_row=by_row)


def levelled(factor: Factor) -> tuple[Factor, Floats]:
    """With the largest log of each row taken out if it is far, since it would swallow those of other factors."""
    logs = factor.logs.real.reshape(-1, factor.logs.shape[-1])
    if logs[0].min() >= _FAR or not (tops := logs.max(axis=0)).min() < _FAR:  # the first test is the quicker
        return factor, np.zeros(1)
    tops = np.where((tops < _FAR) & (tops > -np.inf), tops, 0.0)
    return replace(factor, logs=factor.logs - tops) if tops.any() else factor, some(tops, factor.kinds)


def eliminated(bucket: Factor, reduce: Reduction) -> Factor:
    """The bucket without its first slot."""
    kept = bucket if bucket.wanted else None
    logs = reduce(bucket.logs, 0)[0]
    return Factor(bucket.scope[1:], logs, bucket.kinds, bucket=kept, wanted=bucket.wanted, by_row=bucket.by_row)


def best_states(bucket: Factor, states: Mapping[Ref, Ints], count: int) -> Ints:
    """Of the bucket's first slot in each row, given the others."""
    rows = np.arange(count) % bucket.logs.shape[-1] if bucket.kinds is None else bucket.kinds
    return best(bucket.logs[(slice(None), *(states[slot] for slot in bucket.scope[1:]), rows)], 0)


def deliver(factor: Factor, places: Some, posterior: Floats) -> None:
    """Hand the posterior of a factor's scope to every `answer` behind it."""
    waiting = [(factor, places, posterior)]
    while waiting:
        factor, places, posterior = waiting.pop()
        if factor.summable:
            places, posterior = _summed_by_kind(factor, places, posterior)
        if factor.answer:
            factor.answer(places, posterior)
        if factor.bucket:
            given_rest = chances(factor.bucket.logs, factor.logs)
            given_rest = some(given_rest, factor.kinds_at(places))
            waiting.append((factor.bucket, places, given_rest * posterior))
        waiting += [(member, places, _marginal(posterior, factor.scope, member.scope)) for member in factor.members]


def elimination_order(scopes: Iterable[Scope], stages: Iterable[Iterable[Ref]], sizes: Sizes) -> list[Scope]:
    """Each bucket's scope, led by the slot that it takes out. Within a stage, the smallest bucket goes first."""
    neighbours: dict[Ref, dict[Ref, None]] = {}
    for scope in scopes:
        for slot in scope:
            neighbours.setdefault(slot, {slot: None}).update(dict.fromkeys(scope))
    buckets = []
    for stage in stages:
        left = {slot: cells(neighbours[slot], sizes) for slot in stage}
        while left:
            slot, *others = bucket = tuple(neighbours[min(left, key=left.__getitem__)])
            buckets.append(bucket)
            del left[slot]
            for other in others:
                neighbours[other] |= dict.fromkeys(others)
                del neighbours[other][slot]
                if other in left:
                    left[other] = cells(neighbours[other], sizes)
    return buckets


def _joint_kinds(factors: Sequence[Factor]) -> Ints | None:
    kinds = None
    for factor in factors:
        if factor.kinds is None:
            return None
        if kinds is None:
            kinds = factor.kinds
            continue
        pairs, kinds = relabelled(kinds * factor.logs.shape[-1] + factor.kinds)
        if len(pairs) > len(kinds) / 4:
            return None
    return kinds


def _summed_by_kind(factor: Factor, places: Some, posterior: Floats) -> tuple[Ints, Floats]:
    count = count_of(places)
    places = np.arange(places.start, places.stop) if isinstance(places, slice) else places
    if factor.kinds is None:
        return places[:1], posterior.sum(axis=-1, keepdims=True)
    distinct, labels = relabelled(factor.kinds[places])
    if len(distinct) == count:
        return places, posterior
    flat = posterior.reshape(-1, count)
    if len(flat) < count:
        sums: Floats = np.array([np.bincount(labels, row) for row in flat])
    else:
        sums = flat @ np.eye(len(distinct))[labels]
    return places[examples(labels)], sums.reshape(*posterior.shape[:-1], -1)


def _marginal(posterior: Floats, scope: Scope, kept: Scope) -> Floats:
    if others := tuple(axis for axis, slot in enumerate(scope) if slot not in kept):
        posterior = posterior.sum(axis=others)
    left = [slot for slot in scope if slot in kept]
    return posterior.transpose(*map(left.index, kept), len(kept))
