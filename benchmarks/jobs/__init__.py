"""The table of jobs. Each module is a group, and each job is a function that prepares its data and returns the work."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.testing import assert_allclose

import bndsl


def same(ours, theirs):
    assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)  # pyAgrum reads a BIF file's numbers in single precision


def as_high(ours, theirs):
    assert ours >= theirs - 1e-3, f"ours is {ours:.4f} and the peer's is {theirs:.4f}"


class NotInstalled(Exception):
    """A peer is absent, so its job is skipped."""


class Race(NamedTuple):
    ours: Callable
    theirs: Callable | list[Callable]  # of several, the fastest counts
    check: Callable = same  # of the two answers; it is not timed
    scale: float = 1.0  # how many times as many rows we are given as a slow peer


@dataclass(frozen=True)
class Job:
    group: str
    name: str
    prepare: Callable
    peer: str = ""


@dataclass(frozen=True)
class Growth(Job):
    sizes: tuple[int, int] = (1, 10)
    allowed: int = 12


JOBS = []


def job(name, peer, each=((),)):
    """List a function that returns a `Race`, once for each tuple of arguments, which fill in the name."""

    def listed(prepare):
        for arguments in each:
            arguments = arguments if isinstance(arguments, tuple) else (arguments,)
            JOBS.append(Job(_group(prepare), name.format(*arguments), partial(prepare, *arguments), peer))
        return prepare

    return listed


def growth(name, *sizes, allowed=12):
    """List a function that returns the work for a size."""

    def listed(prepare):
        JOBS.append(Growth(_group(prepare), name, prepare, sizes=sizes, allowed=allowed))
        return prepare

    return listed


def _group(function):
    return function.__module__.rpartition(".")[2].replace("_", " ")


def unplanned(model):
    """Return the same model as a new object, for which nothing is cached."""
    return replace(model, program=replace(model.program, network=copy.copy(model.network)))


def whole_fit(text, frame, theirs, values=None, **options):
    """Race `learn` from no starting values against a peer, which returns its log likelihood.

    A peer with another first step in time returns its fit instead, and `values` makes our parameters of that.
    """
    model = bndsl.loads(text)

    def check(fit, other):
        if values:
            reading = {name: value for name, value in options.items() if name != "restarts"}
            other = fit.model.with_values(values(other)).score(frame, **reading).loglik
        as_high(fit.loglik, other)

    return Race(lambda: unplanned(model).learn(frame, **options), theirs, check)


def components(matrix):
    """Return the columns of the vector `X`."""
    return pl.DataFrame(matrix, schema=[f"X.{number + 1}" for number in range(matrix.shape[1])], orient="row")


def linear(names):
    """Return the text of an intercept and a weight on each of the variables."""
    return " + ".join(["b", *(f"w_{name}·{name}" for name in names)])


def with_missing(frame, share=0.2):
    rng = np.random.default_rng(0)
    return frame.select(
        pl.when(pl.Series(rng.random(len(frame)) >= share)).then(name).alias(name) for name in frame.columns
    )
