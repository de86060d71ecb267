"""The objective of learning and the log posterior, as functions of one vector of unconstrained coordinates."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Network, case_parameters
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Parameters, Prior
from bndsl_compiler.ir.priors import (
    bounds,
    distinct_entries,
    general_priors,
    has_correlations,
    is_narrowed,
    with_hyperparameters,
)
from bndsl_compiler.sampling.likelihood import Likelihood, independent_groups, parameters_of
from bndsl_compiler.sampling.posterior.priors import JointPrior, log_prior, penalties
from bndsl_compiler.sampling.posterior.restriction import Restriction, fixed_effects
from bndsl_compiler.sampling.posterior.transforms import Transform, level_pairs, transform_of

_ROUNDING, _NEAR_END = 1e-9, 1e-5


class ValuesAndGradients(NamedTuple):
    values: Floats  # (points, blocks): each block's term of the log density
    gradients: Floats  # (points, coordinates)


def support_bounds(network: Network) -> list[str]:
    """Return the parameters on which the ends of a uniform distribution depend."""
    cases = (case for cases in network.nodes.values() for case in cases if case.distribution.family == "Uniform")
    names = with_sources(network.parameters, (name for case in cases for name in case_parameters(case)))
    return [name for name in network.parameters if name in names]


def _at_an_end(parameter: Parameter, value: Floats) -> Flags:
    """Flag the entries at an end of their prior's range. Learning stops just short of that of an order or a matrix."""
    short = _NEAR_END * np.abs(value).max() * (parameter.ordered or has_correlations(parameter))
    return np.asarray((np.abs(value - np.array(bounds(parameter))) <= short).any(axis=0))


class Density:
    """The log density of the parameters that the likelihood or a prior informs. The origin is `parameters`.

    Only free entries vary. Anchored ones do not, and nor do the `bounds` of a support, where the density jumps, or
    entries at an end of their prior's range, whose parameters `at_edge` names. Equal
    neighbours in an ordered parameter move as one, and `level` names those parameters. The density is a sum over
    `blocks` of coordinates, which are independent, so one evaluation can try a different step in each. If it is
    `restricted`, the objective is that of REML.
    """

    def __init__(
        self,
        network: Network,
        parameters: Parameters,
        likelihood: Likelihood,
        weak_priors: Mapping[str, Prior],
        restricted: bool = False,
    ) -> None:
        self.network, self.likelihood, self.weak_priors, self.restricted = network, likelihood, weak_priors, restricted
        # The covariances of random effects, in which the likelihood is smooth even where they are singular.
        self.of_effects = {one for name in likelihood.latent for c in network.nodes[name] for one in case_parameters(c)}
        cases = [case for cases in network.nodes.values() for case in cases]
        used = with_hyperparameters(network.parameters, (name for case in cases for name in case_parameters(case)))
        priors = {name: prior for name, prior in general_priors(network.parameters, True).items() if name in used}
        self._general = [JointPrior(network.parameters, priors, jacobian) for jacobian in (False, True) if priors]
        self._values, in_general = parameters, self._general[0].names if priors else set[str]()
        self.origin = {
            name: np.asarray(parameters[name], float)
            for name, parameter in network.parameters.items()
            if name in likelihood.learned
            or name in in_general
            or (parameter.prior and parameter.any_free and name in used)
        }
        self.bounds = [name for name in support_bounds(network) if name in self.origin]
        self.level = [name for name, value in self.origin.items() if level_pairs(network.parameters[name], value).any()]
        self.transforms: dict[str, Transform] = {}
        self._free: dict[str, Flags] = {}
        self.at_edge: list[str] = []
        for name, value in self.origin.items():
            parameter = network.parameters[name]
            free = parameter.unanchored
            if is_narrowed(parameter) and (ends := free & _at_an_end(parameter, value)).any():
                free, self.at_edge = free & ~ends, [*self.at_edge, name]
            value, free = self._untied(name, value), self._untied(name, free)
            moves = free.any() and name not in self.bounds
            if moves and (transform := transform_of(parameter, value, free, name in self.of_effects)).size:
                self.transforms[name] = transform
                self._free[name] = free & (value != 0) if parameter.kind.is_variance else free
        ends = np.cumsum([0, *(transform.size for transform in self.transforms.values())]).tolist()
        self.slices = {name: slice(*ends[k : k + 2]) for k, name in enumerate(self.transforms)}
        self.size: int = ends[-1]

        summands = likelihood.summands
        groups = [g for g in independent_groups(summands, self.transforms) if parameters_of(g) & self.slices.keys()]
        self._members = [[summands.index(summand) for summand in group] for group in groups]
        self.block_of = {name: k for k, g in enumerate(groups) for name in parameters_of(g) & self.slices.keys()}
        for name in self.transforms:
            if name not in self.block_of:  # only its prior informs it
                self.block_of[name] = len(self._members)
                self._members.append([])
        if linked := {self.block_of[name] for name in in_general & self.block_of.keys()}:  # the priors join them
            apart = [k for k in range(len(self._members)) if k not in linked]
            self.block_of = {name: 0 if k in linked else 1 + apart.index(k) for name, k in self.block_of.items()}
            self._members = [[m for k in sorted(linked) for m in self._members[k]], *(self._members[k] for k in apart)]
        self.owners = self._repeated([self.block_of[name] for name in self.transforms])  # each coordinate's block
        self.blocks: list[Ints] = [np.flatnonzero(self.owners == k) for k in range(len(self._members))]
        self._entropic = self._entropic_weights()

    def at(self, points: Floats, *, posterior: bool, rng: np.random.Generator | None = None) -> ValuesAndGradients:
        """Evaluate the log posterior of the coordinates, or else the objective, at points of shape (points, size).

        Given a random generator, first shift any grid, as `Likelihood.evaluate` does.
        """
        totals, gradients = self._at(points, posterior, rng)
        if self.restricted and not posterior and len(self.restriction.places):
            terms, by_point = self.restriction.at(points)
            totals = totals + terms @ (self.owners[self.restriction.places, None] == np.arange(len(self.blocks)))
            gradients = gradients + by_point
        return ValuesAndGradients(totals, gradients)

    @cached_property
    def restriction(self) -> Restriction:
        places = np.flatnonzero(self.is_named(fixed_effects(self.network, self.likelihood.latent)))
        with np.errstate(all="ignore"):
            return Restriction(lambda points: self._at(points, False, None).gradients, places, self.size)

    @property
    def work(self) -> float:
        """That of evaluating the objective at one point."""
        return self.likelihood.work * (1 + len(self.restriction.places) if self.restricted else 1)

    @np.errstate(all="ignore")
    def _at(self, points: Floats, posterior: bool, rng: np.random.Generator | None) -> ValuesAndGradients:
        declared, count = self.network.parameters, len(points)
        moved = {name: transform.value(points[:, self.slices[name]]) for name, transform in self.transforms.items()}
        values = {name: self._tied(name, value) for name, (value, _) in moved.items()}
        regularized = [] if posterior else [name for name in values if declared[name].regularizer]
        losses = {name: penalties(declared[name], values[name]) for name in regularized}
        held = {name: np.broadcast_to(v, (count, *v.shape)) for name, v in self.origin.items() if name not in values}
        found = self.likelihood.evaluate(held | values, {name: loss.value for name, (loss, _) in losses.items()}, rng)
        totals = np.stack([found.logliks[:, members].sum(axis=1) for members in self._members], axis=1)
        gradients, by_general = np.empty_like(points), dict[str, Floats]()
        if self._general and self._general[0].names & values.keys():
            general, by_general = self._general[posterior].at({**self._values, **values})
            totals[:, 0] += general
        for name, (value, log_jacobian) in moved.items():
            parameter = declared[name]
            own = log_jacobian * posterior  # the objective has no Jacobian term
            gradient = found.gradients[name] if name in found.gradients else np.zeros(values[name].shape)
            gradient = gradient + by_general.get(name, 0.0)
            if posterior and parameter.general_prior and parameter.kind is Kind.STD:  # the Jacobian is of the variance
                moving = np.where(distinct_entries(parameter) & (self.origin[name] != 0), values[name], np.nan)
                own = own - np.nansum(np.log(moving).reshape(count, -1), axis=1)
                gradient = gradient - np.nan_to_num(1 / moving)
            if name in losses:
                each_row, once = losses[name]
                weights = self._entropic.get(name, np.zeros(()))
                axes = (..., *(None,) * len(parameter.own_axes))
                own = own - (once.value * weights).reshape(count, -1).sum(axis=1)
                gradient = gradient + found.penalty_gradients.get(name, np.zeros(()))[axes] * each_row.gradient
                gradient = gradient - weights[axes] * once.gradient
            if parameter.tied:
                gradient = gradient.sum(axis=tuple(range(1, 1 + len(parameter.indexes))))
            if prior := parameter.prior or (posterior and self.weak_priors.get(name)):
                log_density, by_value = log_prior(parameter, prior, value, self._free[name])
                own, gradient = own + log_density, gradient + by_value
            place = self.slices[name]
            gradients[:, place] = self.transforms[name].gradient(points[:, place], value, gradient, posterior)
            if parameter.ordered:
                falls = np.diff(value) < -_ROUNDING * np.abs(value[..., 1:])
                own = np.where(falls.reshape(count, -1).any(axis=1), -np.inf, own)
            totals[:, self.block_of[name]] += own
        return ValuesAndGradients(totals, gradients)

    @np.errstate(all="ignore")
    def values(self, points: Floats) -> dict[str, Floats]:
        """Map points of shape (..., size) to the values of the parameters that vary."""
        flat = points.reshape(-1, self.size)
        found = {name: self._tied(name, t.value(flat[:, self.slices[name]])[0]) for name, t in self.transforms.items()}
        return {name: value.reshape(points.shape[:-1] + value.shape[1:]) for name, value in found.items()}

    def points(self, values: Parameters) -> Floats:
        """Map parameter values with a leading axis of draws to unconstrained points."""
        return np.hstack([t.point(self._untied(name, values[name], 1)) for name, t in self.transforms.items()])

    @property
    def is_log_scale(self) -> Flags:
        return np.concatenate([transform.is_log_scale for transform in self.transforms.values()])

    @property
    def interior_step(self) -> Floats:
        return np.concatenate([transform.interior_step for transform in self.transforms.values()])

    def is_of_kind(self, *kinds: Kind) -> Flags:
        """Flag the coordinates of the parameters of these kinds."""
        return self._repeated([self.network.parameters[name].kind in kinds for name in self.transforms]) > 0

    def is_named(self, names: Collection[str]) -> Flags:
        return self._repeated([name in names for name in self.transforms]) > 0

    def names(self, flags: Flags) -> list[str]:
        """Return the parameters that have a flagged coordinate."""
        return [name for name, place in self.slices.items() if flags[place].any()]

    def _repeated(self, by_parameter: list[int]) -> Ints:
        return np.repeat(np.array(by_parameter, int), [transform.size for transform in self.transforms.values()])

    def _entropic_weights(self) -> dict[str, Floats]:
        """Return the weight of the entropic term at each index, which is 0 at an index that no row uses."""
        weights = {}
        for name in self.transforms:
            parameter = self.network.parameters[name]
            if parameter.regularizer and parameter.regularizer.entropic:
                ones = np.ones(parameter.shape[: len(parameter.indexes)])
                if parameter.tied or parameter.has_prior or ones.size == 1:
                    weights[name] = np.asarray(ones / ones.size if parameter.tied else ones)
                else:
                    weights[name] = ones * (self.likelihood.evaluate({}).penalty_gradients[name][0] != 0)
        return weights

    def _tied(self, name: str, values: Floats) -> Floats:
        """Undo `_untied`, for values with a leading axis."""
        parameter = self.network.parameters[name]
        if not parameter.tied:
            return values
        spread = values[(slice(None), *(None,) * len(parameter.indexes))]
        return np.broadcast_to(spread, (len(values), *parameter.shape))

    def _untied(self, name: str, array: np.ndarray, leading: int = 0) -> np.ndarray:
        """Take the first index of a tied parameter, and all of any other."""
        parameter = self.network.parameters[name]
        first = (0,) * len(parameter.indexes) if parameter.tied else ()
        return np.asarray(array[(slice(None),) * leading + first])
