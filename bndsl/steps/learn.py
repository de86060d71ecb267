"""The `learn` step: maximum likelihood or MAP estimation of the parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from bndsl.core.readonly import read_only
from bndsl.core.state import AnyModel, ModelState
from bndsl.data.censoring import censored_counts
from bndsl.data.datasets import Data
from bndsl.render.arviz import LabelledDraws
from bndsl.render.blocks import Block, Text, notes
from bndsl.render.equations import equation_blocks, written_lines
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.caveats import relevant_notes
from bndsl.steps.coefficients import CoefficientTable, Ends, shown_entries, wald_interval
from bndsl.steps.result import Result, as_columns
from bndsl.steps.score import UNTESTED, ByLevel
from bndsl.steps.training import Training, training_of, unidentified_sentence
from bndsl.verification.answer import Answer
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.exact.learning.api import align
from bndsl_compiler.exact.learning.api import learn as learn_parameters
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.exact.threads import steady_sums
from bndsl_compiler.ir import results
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.notes import WHOLE
from bndsl_compiler.ir.parameters import Parameter, Parameters, entry_label
from bndsl_compiler.ir.parts import as_written, joined, whole_names
from bndsl_compiler.ir.steps import LearnOptions, LearnStep
from bndsl_grammar.diagnostics import counted, error

if TYPE_CHECKING:
    from bndsl_compiler.exact.learning.api import Identification, StandardErrors

_MAX_ROWS = 60
_MAX_SCALAR_ROWS = 200
_MAX_PLOTTED = 18


def learn(model: AnyModel, data: Data, options: LearnOptions, seed: int) -> Fit[AnyModel]:
    with steady_sums(data.count):
        exact = learn_parameters(model.network, model.program.parameters, data.source, options, seed)
    return Fit(_fitted(model, data, options, exact), data, exact, Problem(model, LearnStep(options), data, seed))


def restore(problem: Problem, answer: Answer) -> ModelState:
    """Return the model with the parameters of a saved entry, without fitting it again."""
    from bndsl.verification.learning.claims import broken_constraint, claimed_fit

    assert problem.data
    model, fit = problem.model, claimed_fit(problem, answer)
    if broken := broken_constraint(model.network, model.program.parameters, fit.parameters):
        raise error(f"the steps after `learn` cannot use its parameters: {broken}")
    return _fitted(model, problem.data, problem.step.options, fit)


def _fitted(model: AnyModel, data: Data, options: LearnOptions, exact: results.Fit) -> AnyModel:
    fixed = {name: WHOLE for name, parameter in model.network.parameters.items() if not parameter.any_free}
    kept = [note for note in relevant_notes(model.program.notes, fixed) if note.subjects]
    start = earlier.start if (earlier := model.posterior or training_of(model)) else model.program
    training = Training(model.network, data, exact, start, options, kept)
    learned = tuple(name for name in model.network.parameters if name not in fixed)
    reading = data.options or model.program.reading
    program = replace(model.program, parameters=exact.parameters, reading=reading, learned=learned, reml=options.reml)
    table = data if model.network.groups else None
    return replace(model, program=program, revalued=True, training=training, table=table)


@dataclass(eq=False, repr=False)
class Fit(Result, ByLevel, Generic[AnyModel]):
    """The result of `learn`.

    Attributes:
        model: The model with its learned values.
    """

    model: AnyModel
    data: Data
    exact: results.Fit
    _problem: Problem
    keyword = "learn"
    has_chains = True

    @property
    def loglik(self) -> float:
        """The log likelihood of the data at the learned values."""
        return self.exact.loglik

    @property
    def restricted_loglik(self) -> float | None:
        """The restricted log likelihood that REML maximised, or None for any other fit."""
        return self.exact.restricted_loglik

    @property
    def error_estimate(self) -> float | None:
        """An approximation's estimate of its error in the log likelihood, if it has one."""
        return self.exact.error

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The learned value of each parameter, by name."""
        return self.model.parameters

    @property
    def derived(self) -> Mapping[str, Any]:
        """The value of each derived parameter, by name."""
        return self.model.derived

    @property
    def standard_errors(self) -> dict[str, Any]:
        """The standard errors of the parameters and derived parameters, from the observed information.

        Each has the shape of its value, with NaN where an entry is fixed, on a boundary or not identified.
        """
        return {name: read_only(self._errors.values[name]) for name in (*self.parameters, *self.derived)}

    @property
    def intervals(self) -> dict[str, dict[str, Any]]:
        """The `lower` and `upper` ends of each 95% interval: exact where the posterior is conjugate, or else Wald's."""
        ends = {name: self._intervals[name]._asdict() for name in (*self.parameters, *self.derived)}
        return {name: {side: read_only(end) for side, end in sides.items()} for name, sides in ends.items()}

    @cached_property
    def _errors(self) -> StandardErrors:
        from bndsl_compiler.exact.learning.api import standard_errors

        with steady_sums(self.rows):
            found = standard_errors(self.model.network, self.exact, self.data.source, self._identification.unidentified)
        return replace(found, values=joined(self.model.network, found.values))

    @cached_property
    def _written(self) -> tuple[Network, Parameters]:
        """The network and the learned values as users see them, with an axis for each plate."""
        return as_written(self.model.network, self.exact.parameters)

    @cached_property
    def _censored(self) -> dict[str, int]:
        return censored_counts(self.model.network, self.data)

    @cached_property
    def _posterior(self) -> dict[str, Any] | None:
        from bndsl.verification.learning.summaries import exact_posterior_summary

        with steady_sums(self.rows):
            summary = exact_posterior_summary(self.model.network, self.data.source, self.exact)
        return summary and joined(self.model.network, summary)

    @cached_property
    def _intervals(self) -> dict[str, Ends]:
        exact, values, errors = self._posterior or {}, self._written[1], self._errors.values
        return {
            name: Ends(*(np.array(exact[name][side], dtype=float) for side in Ends._fields))
            if name in exact
            else wald_interval(parameter, np.asarray(values[name]), np.asarray(errors[name]))
            for name, parameter in self._written[0].parameters.items()
            if name in errors or not parameter.literal
        }

    @property
    def rows(self) -> int:
        """The number of rows in the data."""
        return self.data.count

    @property
    def method(self) -> str:
        """The name of the optimiser that ran, such as `closed form`, `Fisher scoring` or `EM`."""
        return self.exact.method.value

    @property
    def iterations(self) -> int:
        """The number of iterations, which is 0 for an estimate in closed form."""
        return self.exact.iterations

    @property
    def converged(self) -> bool:
        """Whether the optimiser converged before it reached the limit on iterations."""
        return self.exact.converged

    @property
    def trace(self) -> list[float]:
        """The objective before each iteration."""
        return list(self.exact.trace)

    @property
    def unidentified(self) -> tuple[str, ...]:
        """The names of the parameters that the data does not identify."""
        return tuple(whole_names(self.model.network, self._identification.unidentified))

    @property
    def _identification(self) -> Identification:
        training = training_of(self.model)
        assert training
        return training.identification

    def own_notes(self) -> list[str]:
        return [*(self.data.table.notes if self.data.table else ()), *self.exact.notes]

    @cached_property
    def truth(self) -> Parameters | None:
        """The true values of simulated data, with hidden states permuted to match the learned ones, or None."""
        network = self.model.network
        return self.data.truth and joined(network, align(network, self.data.truth, self.exact.parameters))

    def entry(self) -> dict[str, Any]:
        keys = ("rows", "method", "iterations", "converged", "loglik", "trace", "parameters", "derived")
        entry = {key: getattr(self, key) for key in (*keys, "standard_errors")}
        entry["intervals"] = {
            name: ends for name, ends in self.intervals.items() if name not in (self._posterior or ())
        }
        entry |= {"posterior": {"exact": self._posterior, "mcmc": None}, "unidentified": self.unidentified}
        entry |= {
            "identification_tested": self._identification.tested,
            "missing": self.data.missing,
            "censored": self._censored,
            "approximate": self.exact.approximate or None,
        }
        extras = {key: getattr(self, key) for key in ("restricted_loglik", "error_estimate")}
        entry |= {key: value for key, value in extras.items() if value is not None} | self._groups_entry()
        return entry | ({"truth": {name: self.truth[name] for name in self.parameters}} if self.truth else {})

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        summary = f"{self.data.summary}; {self._method()}; log likelihood {number(self.loglik, 0.01)}"
        if self.restricted_loglik is not None:
            summary += f"; by REML, restricted log likelihood {number(self.restricted_loglik, 0.01)}"
        blocks: list[Block] = [Text(summary)]
        if not self.converged:
            cause = ": `iterations` ended it first" * (self.iterations >= self._problem.step.options.iterations)
            blocks.append(Text(f"It did not converge{cause}.", "inconclusive"))
        if self.exact.approximate == QUADRATURE:
            blocks += notes([f"What is unobserved is integrated out by {QUADRATURE}."])
        elif self.exact.approximate and self.model.network.grouped:
            blocks.append(Text(f"Approximate: the likelihood is by {self.exact.approximate}.", "inconclusive"))
        elif self.exact.approximate:
            blocks.append(Text(f"Approximate: the E step is {self.exact.approximate}.", "inconclusive"))
        censored = ", ".join(f"{name} {count:,}" for name, count in self._censored.items())
        blocks += notes(self.data.notes + [f"Censored rows: {censored}."] * bool(censored))
        blocks += self._estimate_blocks(verdict)
        if self.model.network.grouped:
            from bndsl.steps.group_tables import spread_blocks

            blocks += spread_blocks(self.model.network, self.exact.parameters) + self._group_blocks()
        if self.unidentified:
            blocks.append(Text(unidentified_sentence(self.unidentified), "inconclusive"))
        untested = [] if self._identification.tested else [f"{UNTESTED}."]
        return blocks + notes([*self.exact.notes, *untested])

    def columns(self) -> Mapping[str, Any]:
        rows = []
        for name in (*self.parameters, *self.derived):
            parameter, value = self._written[0].parameters[name], self._written[1][name]
            arrays = value, self._errors.values[name], *self._intervals[name]
            for index in np.ndindex(parameter.shape):
                numbers = (float(array[index]) for array in arrays)
                rows.append((entry_label(parameter, index), *(None if math.isnan(x) else x for x in numbers)))
        return as_columns(("parameter", "value", "se", "lower", "upper"), rows)

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.estimates import PlottedEntry, estimate_panel, trace_panel

        if len(self.trace) > 1:
            yield trace_panel(self.trace, self.method)
        sampler = "MCMC" if verdict and verdict.draws else "approximate"

        def entry(parameter: Parameter, index: tuple[int, ...]) -> PlottedEntry:
            name, label = parameter.name, entry_label(parameter, index)
            ends = [verdict and verdict.estimates.get((label, end)) for end in ("2.5%", "97.5%")]
            return PlottedEntry(
                label=label.removeprefix(name)[1:-1],
                learned=self._written[1][name][index],
                true=self.truth[name][index] if self.truth else np.nan,
                exact=(self._intervals[name].lower[index], self._intervals[name].upper[index]),
                sampled=tuple(end.value if end else np.nan for end in ends),
            )

        for name, parameter in self._written[0].parameters.items():
            learned = np.True_ if parameter.anchored is None else ~parameter.anchored
            if len(indexes := np.argwhere(shown_entries(self._written[0], parameter) & learned)):
                entries = [entry(parameter, tuple(index)) for index in indexes[:_MAX_PLOTTED]]
                yield estimate_panel(name, entries, len(indexes), sampler)
        yield from self._group_panels()

    def chains(self, draws: Mapping[str, Any]) -> LabelledDraws:
        for name, parameter in self.model.network.parameters.items():
            if name in draws and parameter.any_free:
                yield name, np.asarray(draws[name]), parameter.axes

    @property
    def problem(self) -> Problem:
        return self._problem

    def _method(self) -> str:
        if self.exact.method in (results.Method.CLOSED_FORM, results.Method.NEWTON):
            return self.method
        starts = f", best of {self.exact.restarts} starts" if self.exact.restarts > 1 else ""
        return f"{counted(self.iterations, 'iteration')} of {self.method}{starts}"

    def _estimate_blocks(self, verdict: Verdict | None) -> list[Block]:
        """Return the coefficient table. In a large model, tables and vectors are shown as equations instead."""
        network, values = self._written
        counts = {name: int(shown_entries(network, own).sum()) for name, own in network.parameters.items()}
        names = [name for name, count in counts.items() if count]
        if sum(counts.values()) > _MAX_ROWS and not self.truth:
            names = [name for name in names if _is_scalar(network.parameters[name])]
        others = [name for name, count in counts.items() if count and name not in names]
        without = [name for name in network.parameters if name not in others] if any(counts.values()) else []
        blocks = equation_blocks(network, values, without) if others or not names else []
        if not names:
            return blocks + notes(["`--json` has the standard errors and intervals."] * bool(others))
        sampled = verdict.estimates if verdict and verdict.draws else {}
        table = CoefficientTable(network, values, self._errors.values, self._intervals, self.truth, sampled)
        more = sum(counts[name] for name in names) - (most := _MAX_ROWS if self.truth else _MAX_SCALAR_ROWS)
        remarks = [f"`--json` has {counted(more, 'more row')}."] if more > 0 else []
        remarks += [self._errors.reason] if self._errors.reason else []
        return [*blocks, *written_lines(network, names), table.grid(names, most), *notes(remarks)]


def _is_scalar(parameter: Parameter) -> bool:
    """Return whether it holds one number for each index, or is a list of cuts or a softmax's weights."""
    is_matrix = parameter.kind.is_variance and bool(parameter.own_axes)
    return not (parameter.kind.is_probability or is_matrix or len(parameter.own_axes) > 1)
