"""The `learn` step: maximum likelihood or MAP estimation of the parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from bndsl.core.state import AnyModel, ModelState
from bndsl.data.datasets import Data
from bndsl.render.arviz import LabelledDraws
from bndsl.render.blocks import Block, Grid, Text, notes
from bndsl.render.equations import equation_blocks, written_lines
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.caveats import relevant_notes
from bndsl.steps.result import Result, as_columns
from bndsl.steps.score import UNTESTED
from bndsl.steps.training import Training, training_of, unidentified_sentence
from bndsl.verification.answer import Answer
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.exact.learning.api import align
from bndsl_compiler.exact.learning.api import learn as learn_parameters
from bndsl_compiler.exact.threads import steady_sums
from bndsl_compiler.ir import results
from bndsl_compiler.ir.notes import WHOLE
from bndsl_compiler.ir.parameters import Flags, Kind, Parameter, Parameters, Structure, entry_label
from bndsl_compiler.ir.steps import LearnOptions, LearnStep
from bndsl_grammar.diagnostics import counted, error

if TYPE_CHECKING:
    from bndsl_compiler.exact.learning.api import Identification

_MAX_ROWS = 60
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
    start = earlier.start if (earlier := training_of(model)) else model.program
    training = Training(model.network, data, exact, start, options, kept)
    learned = tuple(name for name in model.network.parameters if name not in fixed)
    reading = data.options or model.program.reading
    program = replace(model.program, parameters=exact.parameters, reading=reading, learned=learned)
    return replace(model, program=program, revalued=True, training=training)


@dataclass(eq=False, repr=False)
class Fit(Result, Generic[AnyModel]):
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
    def parameters(self) -> Mapping[str, Any]:
        """The learned value of each parameter, by name."""
        return self.model.parameters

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
        return self._identification.unidentified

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
        return self.data.truth and align(self.model.network, self.data.truth, self.exact.parameters)

    def entry(self) -> dict[str, Any]:
        from bndsl.verification.learning.summaries import exact_posterior_summary

        with steady_sums(self.rows):
            posterior = exact_posterior_summary(self.model.network, self.data.source, self.exact)
        entry = {
            key: getattr(self, key) for key in ("rows", "iterations", "converged", "loglik", "trace", "parameters")
        }
        entry |= {"posterior": {"exact": posterior, "mcmc": None}, "unidentified": self.unidentified}
        entry |= {
            "identification_tested": self._identification.tested,
            "missing": self.data.missing,
            "approximate": self.exact.approximate or None,
        }
        return entry | ({"truth": {name: self.truth[name] for name in self.parameters}} if self.truth else {})

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        blocks: list[Block] = [
            Text(f"{self.data.summary}; {self._method()}; log likelihood {number(self.loglik, 0.01)}")
        ]
        if not self.converged:
            blocks.append(Text("It did not converge: `iterations` ended it first.", "inconclusive"))
        if self.exact.approximate:
            blocks.append(Text(f"Approximate: the E step is {self.exact.approximate}.", "inconclusive"))
        blocks += notes(self.data.notes)
        if verdict and (table := self._interval_table(verdict)):
            blocks += [*written_lines(self.model.network), table]
        else:
            recovery = self._recovery_blocks() if self.truth else []
            if verdict and len(recovery) == 1:  # the table is whole, so the equations would repeat it
                blocks += written_lines(self.model.network)
            else:
                blocks += equation_blocks(self.model.network, self.exact.parameters)
            blocks += recovery
            blocks += notes(["`--json` has the 95% intervals."] if verdict and verdict.estimates else [])
        if self.unidentified:
            blocks.append(Text(unidentified_sentence(self.unidentified), "inconclusive"))
        untested = [] if self._identification.tested else [f"{UNTESTED}."]
        return blocks + notes([*self.exact.notes, *untested])

    def columns(self) -> Mapping[str, Any]:
        rows = [(label, float(self.exact.parameters[name][index])) for name, index, label in self._entries()]
        return as_columns(("parameter", "value"), rows)

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.estimates import PlottedEntry, estimate_panel, trace_panel
        from bndsl_compiler.exact.learning.posterior.conjugate import conjugate_posterior

        if len(self.trace) > 1:
            yield trace_panel(self.trace)
        posterior = conjugate_posterior(self.model.network, self.data.source, self.exact)
        exact = posterior.marginals() if posterior else {}
        sampler = "MCMC" if verdict and verdict.draws else "approximate"

        def entry(parameter: Parameter, index: tuple[int, ...]) -> PlottedEntry:
            name, label = parameter.name, entry_label(parameter, index)
            ends = [verdict and verdict.estimates.get((label, end)) for end in ("2.5%", "97.5%")]
            return PlottedEntry(
                label=label.removeprefix(name)[1:-1],
                learned=self.exact.parameters[name][index],
                true=self.truth[name][index] if self.truth else np.nan,
                exact=(exact[name].lower[index], exact[name].upper[index]) if name in exact else (np.nan, np.nan),
                sampled=tuple(end.value if end else np.nan for end in ends),
            )

        for name, parameter in self.model.network.parameters.items():
            if len(indexes := np.argwhere(_learned_entries(parameter))):
                entries = [entry(parameter, tuple(index)) for index in indexes[:_MAX_PLOTTED]]
                yield estimate_panel(name, entries, len(indexes), sampler)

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

    def _entries(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        for name, parameter in self.model.network.parameters.items():
            if not parameter.literal:
                yield from ((name, index, entry_label(parameter, index)) for index in np.ndindex(parameter.shape))

    def _interval_table(self, verdict: Verdict) -> Grid | None:
        """Return the learned values with their exact intervals and MCMC's, if those were compared and are few."""
        declared, estimates = self.model.network.parameters, verdict.estimates
        shown = {name: _learned_entries(parameter) for name, parameter in declared.items()}
        compared = verdict.draws and any(estimate.exact is not None for estimate in estimates.values())
        if not compared or sum(map(np.count_nonzero, shown.values())) > _MAX_ROWS:
            return None
        rows = []
        for name, index, label in self._entries():
            if shown[name][index]:
                sd, lower, upper = (estimates.get((label, quantity)) for quantity in ("sd", "2.5%", "97.5%"))
                values = [self.exact.parameters[name][index], self.truth[name][index] if self.truth else None]
                values += [end and end.exact for end in (lower, upper)] + [end and end.value for end in (lower, upper)]
                cells = ["" if x is None else number(float(x), sd.value if sd else 0, digits=4) for x in values]
                rows.append([label, *cells])
        return Grid("lrrrrrr", ("", "learned", "true" * bool(self.truth), "2.5%", "97.5%", "MCMC 2.5%", "97.5%"), rows)

    def _recovery_blocks(self) -> list[Block]:
        assert self.truth
        rows = []
        for name, index, label in self._entries():
            parameter = self.model.network.parameters[name]
            mirrored = parameter.kind is Kind.VARIANCE and len(parameter.own_axes) == 2 and index[-2] > index[-1]
            true, learned = float(self.truth[name][index]), float(self.exact.parameters[name][index])
            if parameter.free[index] and not mirrored and (true or learned):
                rows.append((label, number(true, digits=4), number(learned, digits=4)))
        more = [f"`--json` has {counted(len(rows) - _MAX_ROWS, 'more row')}."] if len(rows) > _MAX_ROWS else []
        return [Grid("lrr", ("", "true", "learned"), rows[:_MAX_ROWS]), *notes(more)]


def _learned_entries(parameter: Parameter) -> Flags:
    from bndsl.verification.learning.summaries import distinct_entries

    shown = parameter.free & distinct_entries(parameter)
    if parameter.structure is Structure.DIAGONAL and len(parameter.own_axes) == 2:
        return shown & np.eye(parameter.shape[-1], dtype=bool)
    return shown if parameter.anchored is None else shown & ~parameter.anchored
