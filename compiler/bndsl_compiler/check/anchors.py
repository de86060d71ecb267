"""Chooses the reference categories: entries that learning holds at 0 so that the others are identified."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

import numpy as np

from bndsl_compiler.check.terms import Sum
from bndsl_compiler.ir.network import Term
from bndsl_compiler.ir.parameters import Flags, Kind, Parameter


def anchor(sums: Iterable[Sum], parameters: dict[str, Parameter], in_expressions: Container[str]) -> None:
    """Set `anchored` on the parameters that need it. One that an expression reads as well is not redundant."""
    uses: dict[str, list[tuple[Sum, Term]]] = defaultdict(list)
    for total in sums:
        for term in total.terms:
            if term.coefficient and parameters[term.coefficient].free.any() and term.coefficient not in in_expressions:
                uses[term.coefficient].append((total, term))
    masks = {name: _first_state(parameters[name]) for name, used in uses.items() if all(s.softmax for s, _ in used)}
    for name, used in uses.items():
        parameter = parameters[name]
        beside_cuts = all(
            s.cuts and parameters[s.cuts].free.all() and not t.parent and t.factor is None for s, t in used
        )
        if beside_cuts and parameter.indexes and parameter.free.all() and not parameter.tied:
            masks[name] = np.arange(parameter.free.size).reshape(parameter.shape) == 0
    for name, mask in _second_terms(uses, parameters).items():
        masks[name] = masks.get(name, False) | mask
    for name, mask in masks.items():
        if mask.any():
            parameters[name] = replace(parameters[name], anchored=mask)


def _first_state(parameter: Parameter) -> Flags:
    """Flag the first state wherever all states are free, since a softmax ignores a shift of all its logits."""
    states = len(parameter.indexes)
    mask = np.zeros(parameter.shape, bool)
    mask[(slice(None),) * states + (slice(1),)] = parameter.free.all(axis=states, keepdims=True)
    return mask


def _second_terms(uses: Mapping[str, list[tuple[Sum, Term]]], parameters: Mapping[str, Parameter]) -> dict[str, Flags]:
    """Find terms such as `b[R]` in `a[Q] + b[R]`, whose first state `a` absorbs if both are free, with no prior.

    A shared parameter can stand in for another only if the two go together, in one proportion, wherever either is used.
    """
    companions = defaultdict(list)
    for name, used in uses.items():
        parameter = parameters[name]
        is_open = parameter.kind is Kind.COEFFICIENT and parameter.free.all() and not parameter.has_prior
        if is_open and all(term.scale for _, term in used):
            places = Counter((id(total), term.parent, term.factor) for total, term in used)
            if len(places) == len(used):
                companions[frozenset(places)].append(name)
    masks = {}
    for names in companions.values():
        # Terms with fewer indexes come first, and then as written.
        names.sort(key=lambda name: 0 if parameters[name].tied else len(parameters[name].indexes))
        for place, name in enumerate(names[1:], 1):
            parameter = parameters[name]
            mask = np.zeros(parameter.shape, bool)
            for earlier in names[:place] if parameter.indexes and not parameter.tied else ():
                alone = _indexes_alone(uses[name], uses[earlier], parameters[earlier].tied)
                if alone and any(alone):
                    mask[tuple(0 if unshared else slice(None) for unshared in alone)] = True
            masks[name] = mask
    return masks


def _indexes_alone(
    uses: list[tuple[Sum, Term]], earlier_uses: list[tuple[Sum, Term]], tied: bool
) -> tuple[bool, ...] | None:
    """Return, for each index of a term, whether the earlier term lacks it, or None if their uses disagree."""
    earlier = {(id(total), term.parent, term.factor): term for total, term in earlier_uses}
    relations = set()
    for total, term in uses:
        other = earlier[id(total), term.parent, term.factor]
        places = tuple(other.indexes.index(ref) if ref in other.indexes and not tied else None for ref in term.indexes)
        relations.add((term.scale / other.scale, places))
    return tuple(place is None for place in relations.pop()[1]) if len(relations) == 1 else None
