"""Undoes label switching, by permuting each draw's hidden states to match the fit (the Hungarian algorithm)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment

from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters


def relabelled(
    network: Network, fitted: Parameters, draws: Parameters, stds: Parameters, loglik: Callable[[Parameters], float]
) -> dict[str, Floats]:
    """Relabel draws that have one leading axis. `stds` are the posterior standard deviations within one labelling."""
    draws = {name: values.copy() for name, values in draws.items()}
    for variable in network.variables.values():
        if not (variable.hidden and variable.discrete):
            continue
        distances = _distances(network, variable.name, fitted, draws, stds)
        if distances is None:
            continue
        swapped = np.flatnonzero((distances.argmin(axis=-1) != np.arange(variable.size)).any(axis=-1))
        if len(swapped) and _exchangeable(network, variable.name, fitted, loglik):
            for draw in swapped:
                order = linear_sum_assignment(distances[draw])[1]
                for name, values in draws.items():
                    values[draw] = _permuted(network, name, values[draw], variable.name, order)
    return draws


def _axes(network: Network, name: str, variable: str) -> list[int]:
    return [place for place, axis in enumerate(network.parameters[name].axes) if axis.variable == variable]


def _distances(
    network: Network, variable: str, fitted: Parameters, draws: Parameters, stds: Parameters
) -> Floats | None:
    """Return scaled squared distances, of shape (draws, the fit's states, the draw's states)."""
    total = None
    for name, values in draws.items():
        if len(axes := _axes(network, name, variable)) == 1 and network.parameters[name].anchored is None:
            size = network.variables[variable].size
            centres, scales = (np.moveaxis(array[name], axes[0], 0).reshape(size, -1) for array in (fitted, stds))
            drawn = np.moveaxis(values, 1 + axes[0], 1).reshape(len(values), size, -1)
            variance = scales.mean(axis=0) ** 2
            precision = np.divide(1, variance, out=np.zeros_like(variance), where=variance > 0)
            distances = np.stack([(drawn - centre) ** 2 @ precision for centre in centres], axis=1)
            total = distances if total is None else total + distances
    return total


def _exchangeable(network: Network, variable: str, fitted: Parameters, loglik: Callable[[Parameters], float]) -> bool:
    """Return whether the likelihood, known values and priors are invariant under permutations of the states.

    A swap and a rotation generate every permutation, so only those two are tested.
    """
    states = np.arange(network.variables[variable].size)
    for order in (np.roll(states, 1), np.concatenate([[1, 0], states[2:]])):
        moved = {name: _permuted(network, name, value, variable, order) for name, value in fitted.items()}
        for name, parameter in network.parameters.items():
            known = ~parameter.free & (parameter.formula is None)
            if parameter.ordered and _axes(network, name, variable):
                return False
            if not np.array_equal(moved[name][known], fitted[name][known], equal_nan=True):
                return False
            prior = parameter.prior or parameter.general_prior
            arguments = [fitted[own] if isinstance(own, str) else own for own in prior.arguments] if prior else []
            axes = _axes(network, name, variable)
            if any(np.ptp(own, axis=axis).any() for own in arguments for axis in axes if axis < own.ndim):
                return False
        if not np.isclose(loglik(moved), loglik(fitted), rtol=1e-9):
            return False
    return True


def _permuted(network: Network, name: str, value: Floats, variable: str, order: Ints) -> Floats:
    for axis in _axes(network, name, variable):
        value = value.take(order, axis)
        if network.parameters[name].anchored is not None and axis >= len(network.parameters[name].indexes):
            value = value - value.take([0], axis)  # a softmax node's first state is fixed at 0
    distributions = (case.distribution for case in network.nodes[variable])
    flips = order[0] == 1 and any(d.family == "Bernoulli" and d.arguments[0].parameter == name for d in distributions)
    return np.asarray(1 - value if flips else value)
