"""Checks the true values that `learn` shows for simulated data, which it may relabel to match the fit."""

from __future__ import annotations

import numpy as np

from bndsl.verification.answer import Answer, rounding
from bndsl.verification.learning.claims import broken_constraint
from bndsl.verification.learning.fit_analysis import FitAnalysis
from bndsl.verification.record import Status, Verdict
from bndsl_compiler.ir.parameters import Floats, Kind, Parameters, entry_label

_ROUNDING = 1e-9


def check_truth(analysis: FitAnalysis, truth: Parameters, answer: Answer) -> Verdict:
    """Check that the answer's values are those of the simulation, up to a relabelling of what is hidden.

    That may permute states, flip signs and shift redundant terms. It keeps the likelihood and, if nothing can be
    shifted, each parameter's magnitudes.
    """
    network = analysis.network
    named = {name: p for name, p in network.parameters.items() if not p.literal and p.formula is None}
    claimed = {name: answer[name].numbers(parameter.shape) for name, parameter in named.items()}
    differing = [name for name, value in claimed.items() if _differ(value, truth[name]).any()]
    if not differing:
        return Verdict(None, "")
    if any(np.isnan(value).any() for value in claimed.values()):
        answer.unchecked("it is relabelled, and some of it is left out")
        return Verdict(None, "")
    if broken := broken_constraint(network, truth, {**truth, **claimed}):
        return Verdict(Status.DISAGREE, f"among the true values, {broken}")
    may_shift = any(parameter.anchored is not None and parameter.anchored.any() for parameter in named.values())
    may_relabel = any(variable.hidden for variable in network.variables.values())
    for name in differing:
        kind = named[name].kind
        if may_shift and kind is Kind.COEFFICIENT:
            continue
        ours, theirs = (_magnitudes(kind, values[name]) if may_relabel else values[name] for values in (claimed, truth))
        order = np.argsort(ours, axis=None) if may_relabel else np.arange(ours.size)
        expected = np.sort(theirs, axis=None) if may_relabel else theirs.ravel()
        if (wrong := _differ(ours.ravel()[order], expected)).any():
            alien = wrong & _differ(ours.ravel()[order, None], expected).all(axis=1)
            index = np.unravel_index(order[(alien if alien.any() else wrong).argmax()], ours.shape)
            both = f"{claimed[name][index]:.12g}, where the simulation had {truth[name][index]:.12g}"
            return Verdict(Status.DISAGREE, f"the true `{entry_label(named[name], tuple(map(int, index)))}` is {both}")
    of_claim, of_truth = analysis.likelihood.loglik(claimed), analysis.likelihood.loglik(truth)
    if abs(of_claim - of_truth) > _ROUNDING * max(abs(of_truth), analysis.rows.total_weight):
        both = f"{of_claim:.12g}, and those of the simulation give {of_truth:.12g}"
        return Verdict(Status.DISAGREE, f"the true values of the answer give the log likelihood {both}")
    return Verdict(None, "")


def _magnitudes(kind: Kind, value: Floats) -> Floats:
    return np.asarray(np.minimum(value, 1 - value) if kind is Kind.PROBABILITY else np.abs(value))


def _differ(claimed: Floats, expected: Floats) -> np.ndarray:
    return np.abs(claimed - expected) > rounding(claimed) + _ROUNDING * np.abs(expected)
