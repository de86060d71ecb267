"""The marginals of a series as one table of numbers, in which an answer is compared with NumPyro's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from bndsl.verification.agreement import MEAN_TOLERANCE, PROBABILITY_TOLERANCE, Quantities, variance_tolerance
from bndsl.verification.answer import Answer, rounding
from bndsl.verification.record import Estimate
from bndsl.verification.series.windows import Window
from bndsl_compiler.ir.network import Network, Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints
from bndsl_compiler.ir.questions import Target
from bndsl_compiler.ir.results import Moments, RowMarginals
from bndsl_compiler.ir.rows import MISSING_STATE, Rows
from bndsl_compiler.ir.transforms.unroll import step_name
from bndsl_compiler.sampling.static.factorisation import observed_mask

_STRICTNESS = 0.01  # the fraction of a sampler's tolerance that two deterministic computations are allowed
_RELATIVE = 1e-3  # what they are allowed in a small probability
_SMALLEST = 1e-100  # probabilities below this may have underflowed
_ROUNDING = 1e-11  # relative to a quantity's largest magnitude
_LOGLIK_TOLERANCE = 1.0
_MOST_SHOWN = 12


class _Line(NamedTuple):
    """One line of the table: a probability, mean or covariance in every row."""

    variable: str
    label: str
    quantity: str


class _Scales(NamedTuple):
    sigma: Floats  # of one draw
    tolerance: Floats  # for a sampler
    strict: Floats  # the tolerance for a deterministic computation
    rounding: Floats


def read_marginals(network: Network, targets: Sequence[Target], answer: Answer, rows: Rows) -> Floats:
    """Return the table of an answer for these rows, of shape (lines, rows), with NaN for what it leaves out."""

    def read(part: Answer, *own: int) -> Floats:
        numbers = part.stated((rows.count, *own)).reshape(rows.count, -1).T
        if censored.any():
            part.unchecked("NumPyro does not compute its distribution in the rows where it is censored")
            numbers = np.where(censored, np.nan, numbers)
        if target.name in network.non_gaussian and not target.range:  # a moment may not exist
            return np.where(np.isinf(numbers), np.nan, numbers)
        if np.isnan(numbers).any():
            part.unchecked("some of its rows have no number")
        return numbers

    blocks = []
    for target in targets:
        variable, own = network.variables[target.name], answer[target.label]
        censored = _may_be_censored(network, rows, target.name)
        if variable.states:
            blocks += [read(own["probs"][state]) for state in variable.states]
        elif target.range:
            blocks.append(read(own["prob"]))
        else:
            size = len(target.labels(variable))
            blocks += [read(own["mean"], size), read(own["cov"], size, size)]
    return np.vstack(blocks)


class ClaimedMarginals:
    """An answer's `values` in the `reported` rows of a window. Tables have the axes (lines, rows)."""

    def __init__(
        self, network: Network, targets: Sequence[Target], values: Floats, window: Window, reported: Flags
    ) -> None:
        self.network, self.targets, self.values, self.window = network, targets, values, window
        self.rows, self.given = np.flatnonzero(reported), ~np.isnan(values)
        self.lines = [line for target in targets for line in _lines(network, target)]

    def excess(self, found: RowMarginals) -> Floats:
        """Return each difference divided by its tolerance, for two deterministic computations."""
        scales = self._scales(found)
        differences = np.where(self.given, np.abs(self._table(found) - self.values), 0)
        allowed = scales.strict + scales.rounding
        beyond = differences > allowed
        allowed[beyond] += rounding(self.values[beyond])
        return np.nan_to_num(np.where(differences == 0, 0, differences / allowed), nan=np.inf)

    def broken_sum(self) -> str:
        """Describe a row whose probabilities do not sum to 1, if there is one. Particles would miss a small error."""
        for target in self.targets:
            own = [k for k, line in enumerate(self.lines) if line.label == target.label]
            if self.network.variables[target.name].discrete:
                totals = self.values[own].sum(axis=0)
                if (wrong := np.abs(totals - 1) > 1e-6 + rounding(self.values[own]).sum(axis=0)).any():
                    row = int(wrong.argmax())
                    return f"the probabilities of `{self._key(own[0], row)[0]}` sum to {totals[row]:.6g}"
        return ""

    def furthest(self, found: RowMarginals, *, sampled: bool = False) -> str:
        line, row = divmod(int(self._distances(found, sampled).argmax()), len(self.rows))
        subject, quantity = self._key(line, row)
        both = f"{self._table(found)[line, row]:.6g} in NumPyro and {self.values[line, row]:.6g} in the answer"
        return f"`{subject}` ({quantity}) is {both}"

    def quantities(self, found: RowMarginals, loglik: float, *, degenerate: bool) -> Quantities:
        """Return the numbers that are given, followed by the log likelihood.

        If the particles' paths are `degenerate`, every run may miss a history that matters in some row. A difference
        is then evidence only if it is large beside the spread of that quantity in any row.
        """
        scales, lines = self._scales(found), np.nonzero(self.given)[0]
        names = [f"`{self.lines[k].label}`" for k in lines] + ["the log likelihood"]

        def given(table: Floats, last: float) -> Floats:
            return np.append(np.broadcast_to(table, self.given.shape)[self.given], last)

        return Quantities(
            names,
            exact=given(self.values, loglik),
            sigma=given(scales.sigma, 1.0),
            tolerance=given(scales.tolerance, _LOGLIK_TOLERANCE),
            rounding=given(scales.rounding + rounding(self.values), float(rounding(loglik))),
            negligible=given(degenerate * scales.sigma.max(axis=1, keepdims=True) / 2, 0.0),
        )

    def sampled(self, runs: Sequence[RowMarginals]) -> Floats:
        """Return each run's estimates, of shape (runs, quantities)."""
        centred = _about_common_means(runs)
        return np.array([np.append(self._table(run)[self.given], run.logliks.sum()) for run in centred])

    def estimates(self, found: RowMarginals, errors: RowMarginals, *, worst: bool) -> dict[tuple[str, str], Estimate]:
        """Return estimates for the last row, the furthest one if `worst`, and the first and middle if they fit."""
        lines = [k for k, line in enumerate(self.lines) if not line.quantity.startswith("covariance with ")]
        last = len(self.rows) - 1
        sampled = bool(errors.logliks.any())
        furthest = [int(self._distances(found, sampled).max(axis=0).argmax())] if worst else []
        rows = list(dict.fromkeys([last, *furthest, 0, last // 2]))[: max(1 + len(furthest), _MOST_SHOWN // len(lines))]
        tables = self._table(found), self._table(errors), self.values, self._scales(found).tolerance
        cells = [(k, row) for row in sorted(rows) for k in lines if self.given[k, row]]
        return {self._key(*cell): Estimate(*(float(table[cell]) for table in tables)) for cell in cells}

    def _distances(self, found: RowMarginals, sampled: bool) -> Floats:
        """Rank the differences by a sampler's tolerance, so that a large error is named before a tiny probability."""
        scales = self._scales(found)
        distances = np.nan_to_num(np.abs(self._table(found) - self.values) / (scales.tolerance + scales.rounding))
        return distances if sampled else np.where(self.excess(found) > 1, distances, -1)

    def _key(self, number: int, row: int) -> tuple[str, str]:
        line = self.lines[number]
        step, sequence = self.window.position(self.rows[row])
        name = step_name(line.variable, step) if self.network.variables[line.variable].dynamic else line.variable
        return line.label.replace(line.variable, name, 1) + sequence, line.quantity

    def _table(self, answer: RowMarginals) -> Floats:
        marginals = (answer.marginals[target.label] for target in self.targets)
        parts = (part for own in marginals for part in ((own.mean, own.cov) if isinstance(own, Moments) else (own,)))
        return np.vstack([part.reshape(-1, len(self.rows)) for part in parts])

    def _scales(self, found: RowMarginals) -> _Scales:
        """Take the scales from NumPyro's answer, so that a wrong variance cannot widen its own tolerance."""
        blocks: list[Floats] = []
        for target in self.targets:
            if isinstance(marginal := found.marginals[target.label], Moments):
                blocks += _moment_scales(marginal)
                continue
            probs, start = np.atleast_2d(marginal), sum(block.shape[1] for block in blocks)
            claimed = self.values[start : start + len(probs)]  # particles may all miss a rare state
            sigma = np.sqrt(np.fmax(np.maximum(probs * (1 - probs), 0), claimed * (1 - claimed)))
            strict = np.minimum(_STRICTNESS * PROBABILITY_TOLERANCE, _RELATIVE * probs)
            least = _ROUNDING if target.range and target.name in self.network.non_gaussian else _SMALLEST
            blocks.append(np.array(np.broadcast_arrays(sigma, PROBABILITY_TOLERANCE, strict, least)))
        return _Scales(*np.concatenate(blocks, axis=1))


def at_rows(answer: RowMarginals, rows: Flags | Ints) -> RowMarginals:
    """Select the marginals of some rows, and keep the log likelihood of all."""
    marginals = {
        label: Moments(own.mean[..., rows], own.cov[..., rows]) if isinstance(own, Moments) else own[..., rows]
        for label, own in answer.marginals.items()
    }
    return replace(answer, marginals=marginals)


def pooled_runs(runs: Sequence[RowMarginals]) -> tuple[RowMarginals, RowMarginals]:
    """Return the average of the runs and its standard errors. Both have one entry of `logliks`, for all the rows."""

    def pooled(values: Sequence[Floats]) -> tuple[Floats, Floats]:
        return np.mean(values, axis=0), np.std(values, axis=0) / np.sqrt(max(1, len(values) - 1))

    runs = _about_common_means(runs)
    averages, errors = {}, {}
    for label in runs[0].marginals:
        own = [run.marginals[label] for run in runs]
        if moments := [one for one in own if isinstance(one, Moments)]:
            pairs = pooled([one.mean for one in moments]), pooled([one.cov for one in moments])
            averages[label], errors[label] = map(Moments, *pairs)
        else:
            averages[label], errors[label] = pooled([np.asarray(one) for one in own])  # type: ignore[assignment]
    loglik, error = pooled([run.logliks.sum(keepdims=True) for run in runs])
    return RowMarginals(averages, loglik), RowMarginals(errors, error)


def _may_be_censored(network: Network, rows: Rows, name: str) -> Flags:
    flags = np.zeros(rows.count, bool)
    for condition in (one.condition for case in network.nodes.get(name, ()) for one in case.distribution.censoring):
        ref, states = condition.ref, condition.states
        column = rows.columns.get(ref.name) if ref == Ref(ref.name) else None
        flags |= True if column is None else np.isin(column, [*states, MISSING_STATE])
    return flags & observed_mask(network, rows, name).any(axis=0)


def _about_common_means(runs: Sequence[RowMarginals]) -> list[RowMarginals]:
    """Take each run's covariance about the mean of all runs, since path degeneracy shrinks its own."""
    marginals = [dict(run.marginals) for run in runs]
    for label in marginals[0]:
        moments = [one for own in marginals if isinstance(one := own[label], Moments)]
        centre = sum(one.mean for one in moments) / len(runs)
        for own, one in zip(marginals, moments, strict=False):
            own[label] = Moments(one.mean, one.cov + (one.mean - centre) * (one.mean - centre)[:, None])
    return [replace(run, marginals=own) for run, own in zip(runs, marginals, strict=True)]


def _lines(network: Network, target: Target) -> Iterator[_Line]:
    name, variable = target.name, network.variables[target.name]
    if variable.states or target.range:
        yield from (_Line(name, target.label, state) for state in variable.states or ["prob"])
        return
    labels = target.labels(variable)
    yield from (_Line(name, label, "mean") for label in labels)
    for one, other in product(labels, repeat=2):
        yield _Line(name, one, "variance" if one == other else f"covariance with {other}")


def _moment_scales(marginal: Moments) -> Iterator[Floats]:
    """Yield the `_Scales` of the means and of the covariances, each as an array of shape (4, lines, rows)."""
    mean, cov = (np.where(np.isfinite(moment), moment, 0) for moment in (marginal.mean, marginal.cov))
    sds = np.sqrt(np.abs(cov.diagonal().T))
    sds = np.where(np.isfinite(marginal.cov.diagonal().T), sds, 1e-4 * np.abs(mean))  # a variance may not exist
    noise = _ROUNDING * (np.abs(mean) + sds).max(axis=1, keepdims=True)
    tolerance = MEAN_TOLERANCE * sds
    yield np.array(np.broadcast_arrays(sds, tolerance, _STRICTNESS * tolerance, noise))
    scale, widest = sds * sds[:, None], sds.max(axis=1, keepdims=True)
    sigma = np.hypot(scale, cov)
    noise = noise * noise[:, None] + 1e-15 * widest * widest[:, None]
    tolerance = variance_tolerance(scale, sigma)
    yield np.array(np.broadcast_arrays(sigma, tolerance, _STRICTNESS * tolerance, noise)).reshape(4, -1, sds.shape[1])
