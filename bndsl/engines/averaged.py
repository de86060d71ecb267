"""Answers for the rows of a table, averaged over the posterior of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from bndsl.core.inferred import Inferred
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.progress import listening, report_progress

_T = TypeVar("_T")
_FEWEST_DRAWS, _MOST_DRAWS, _ROWS_IN_ALL = 200, 1000, 200_000


def for_rows(posterior: Inferred, count: int) -> Inferred:
    """Return the posterior with as many draws in use as a pass over so many rows for each can afford."""
    return posterior.thinned(min(max(_ROWS_IN_ALL // max(count, 1), _FEWEST_DRAWS), _MOST_DRAWS))


def each_draw(posterior: Inferred, work: Callable[[Parameters], _T]) -> Iterator[_T]:
    places = posterior.sample[0]
    for done, place in enumerate(places):
        report_progress("Averaging over the posterior", done / len(places))
        with listening(None):
            found = work(posterior.draws.at(place))
        yield found
