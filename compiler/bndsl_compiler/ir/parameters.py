"""The declarations of parameters, and the types of their values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bndsl_grammar.spans import Span

if TYPE_CHECKING:
    from bndsl_compiler.ir.network import Expression

Floats = NDArray[np.float64]
Ints = NDArray[np.integer]
Flags = NDArray[np.bool_]

# A value for every parameter of a network, each of its full shape. NaN marks an entry that has no value yet.
# Whatever changes a value recomputes the derived ones, by `expressions.with_derived`.
Parameters = Mapping[str, Floats]


class Kind(Enum):
    """The constraint on a parameter's values. Each comment gives the axes that follow its indexes."""

    PROBABILITIES = "probabilities"  # (states,)
    PROBABILITY = "probability"  # ()
    COEFFICIENT = "coefficient"  # the node's own axis, then the parent's; a scalar has none
    VARIANCE = "variance"  # (), or (components, components)
    STD = "standard deviation"  # (), or (components,) for independent components
    POSITIVE = "positive number"  # (), such as a rate; 0 is allowed, since it can be the maximum

    @property
    def is_probability(self) -> bool:
        return self in (Kind.PROBABILITIES, Kind.PROBABILITY)

    @property
    def is_variance(self) -> bool:
        """Whether it is a variance, a covariance or a standard deviation."""
        return self in (Kind.VARIANCE, Kind.STD)


class Structure(Enum):
    FULL = "full"
    DIAGONAL = "diag"
    SPHERICAL = "spherical"


@dataclass(frozen=True)
class Axis:
    variable: str  # whose states or components these are, at the parameter's first use
    labels: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Prior:
    """A prior whose arguments have the parameter's shape, except InvWishart's `df`, which has that of the indexes."""

    family: str  # Dirichlet(alpha), Beta(a, b), N(mean, variance) entry by entry, InvGamma(a, b), InvWishart(df, scale)
    arguments: tuple[Floats, ...]
    span: Span | None = None


@dataclass(frozen=True, eq=False)
class GeneralPrior:
    """Any prior, truncated to the parameter's range. `ir.priors` says which entries it counts, and their bounds.

    The family is a numeric one of `FAMILIES` with its arguments in that order, or `InvGamma` or `Flat`, entry by entry;
    or `Dirichlet` or `InvWishart`. An argument is an array of the parameter's shape, or the name of a derived
    parameter of that shape. For a covariance, a family of numbers is on the diagonal, and its arguments lack the last
    axis. The family is empty where only `LKJ` is written, which leaves the standard deviations to their default.
    """

    family: str
    arguments: tuple[Floats | str, ...]
    power: float = 1.0  # the family is that of each entry to this power: 0.5 for the root of a variance
    half: bool = False  # truncated at 0, whatever the parameter's kind
    eta: Floats | None = None  # of the LKJ prior on a covariance's correlations, in the shape of the indexes
    text: str = ""  # for users
    default: bool = False  # not written, or not wholly
    span: Span | None = None


@dataclass(frozen=True)
class Regularizer:
    weight: float = 0.0
    entropic: bool = False


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    kind: Kind
    indexes: tuple[Axis, ...]
    own_axes: tuple[Axis, ...]
    free: Flags  # of the full shape: False where `clamp`, a number beside a `?` or a literal fixes the entry
    anchored: Flags | None = None  # free entries that learning holds at 0, since another term can stand in for them
    literal: bool = False  # written in place: fixed, and its name is never shown
    structure: Structure = Structure.FULL
    tied: bool = False  # one value for every index
    ordered: bool = False  # increasing along its last axis
    formula: Expression | None = None  # of a derived parameter, which has no free entry and follows those that it reads
    prior: Prior | None = None  # a conjugate one, which the M steps read
    general_prior: GeneralPrior | None = None  # any other; a parameter never has both
    regularizer: Regularizer | None = None
    span: Span | None = field(default=None, repr=False, compare=False)  # its first use
    part: Part | None = field(default=None, repr=False)  # set where a plate has split a parameter

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.indexes + self.own_axes

    @property
    def unanchored(self) -> Flags:
        """The free entries that learning may move."""
        return self.free if self.anchored is None else self.free & ~self.anchored

    @property
    def has_prior(self) -> bool:
        return bool(self.prior or self.general_prior)

    def without_prior(self) -> Parameter:
        return replace(self, prior=None, general_prior=None)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.axes)

    @cached_property
    def any_free(self) -> bool:
        return bool(self.free.any())


@dataclass(frozen=True, eq=False)
class Part:
    """The place of one member's parameter in the parameter that users see, which has an axis for each plate."""

    whole: Parameter
    index: tuple[int | None, ...]  # for each of the whole's indexes: a member, or None where the part keeps the axis

    @property
    def cut(self) -> tuple[int | slice, ...]:
        return tuple(slice(None) if member is None else member for member in self.index)

    @property
    def name(self) -> str:
        """The part's name, such as `bias[north]` or `T[north, :]`."""
        return self.label([":"] * self.index.count(None))

    def label(self, kept: Iterable[str]) -> str:
        return f"{self.whole.name}[{', '.join(self.labels(kept))}]"

    def labels(self, kept: Iterable[str]) -> list[str]:
        """Return the labels of an entry along the whole's axes, from those along the part's own."""
        rest = iter(kept)
        pairs = zip(self.whole.indexes, self.index, strict=True)
        labels = [next(rest) if member is None else axis.labels[member] for axis, member in pairs]
        return [*labels, *rest]


def entry_label(parameter: Parameter, index: tuple[int, ...]) -> str:
    """Return an entry's label, such as `W[calm, 1, 2]`."""
    labels = [axis.labels[i] for axis, i in zip(parameter.axes, index, strict=True)]
    if parameter.part and not parameter.literal:
        return parameter.part.label(labels)
    return f"{parameter.name}[{', '.join(labels)}]" if labels else parameter.name


def written_label(parameter: Parameter, index: tuple[int, ...]) -> str:
    """Label an entry. A literal has no name, so it is labelled by its node and position: `Pump[failed] at 3:12`."""
    label = entry_label(parameter, index)
    if not parameter.literal or parameter.span is None:
        return label
    node = parameter.name.rpartition("#")[0]
    return f"{node}{label.removeprefix(parameter.name)} at {parameter.span.line}:{parameter.span.column}"
