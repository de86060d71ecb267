"""Partitions of items into parts, each written as the number of every item's part."""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bndsl_compiler.ir.parameters import Floats, Ints


def joined(first: Ints, second: Ints) -> Ints:
    """Return the finest partition that splits no part of either. A negative number in `second` links nothing."""
    size, links = int(first.max()) + 1, second >= 0
    edges = np.ones(links.sum()), (first[links], size + second[links])
    labels = connected_components(coo_array(edges, shape=(size + max(int(second.max()), 0) + 1,) * 2), directed=False)
    return np.unique(labels[1][first], return_inverse=True)[1]


def ranks(inner: Ints, outer: Ints) -> Ints:
    """Number the parts of `inner` from 0 within each part of `outer`, and return each item's number."""
    size = int(inner.max(initial=0)) + 1
    keys, places = np.unique(outer * size + inner, return_inverse=True)
    return places - np.searchsorted(keys, outer * size)


def part_sums(values: Floats, parts: Ints, size: int) -> Floats:
    """Add up the last axes of `values`, which have the shape of `parts`, into one axis of length `size`."""
    lead = values.shape[: values.ndim - parts.ndim]
    places = size * np.arange(math.prod(lead))[:, None] + parts.ravel()
    return np.bincount(places.ravel(), values.ravel(), size * len(places)).astype(float).reshape(*lead, size)
