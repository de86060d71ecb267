"""The `infer` step: the posterior of the parameters, over which later steps average."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from bndsl.core.inferred import Inferred
from bndsl.core.readonly import read_only
from bndsl.core.state import AnyModel
from bndsl.data.datasets import Data
from bndsl.render.blocks import Block, Cell, Grid, Text, notes
from bndsl.render.numbers import number
from bndsl.render.plots.panel import Panel
from bndsl.steps.coefficients import shown_entries
from bndsl.steps.result import Result, as_columns, sampling_options
from bndsl.steps.score import ByLevel
from bndsl.steps.training import TRAINING_DATA
from bndsl.verification.problem import Problem
from bndsl.verification.record import Verdict
from bndsl_compiler.exact.posterior import api
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.exact.threads import steady_sums
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Floats, Parameter, entry_label
from bndsl_compiler.ir.parts import joined, whole_names
from bndsl_compiler.ir.results import LeaveOneOut, ParameterDraws, Summary
from bndsl_compiler.ir.steps import InferOptions, InferStep
from bndsl_grammar.diagnostics import counted, listing

if TYPE_CHECKING:
    from bndsl.steps.group_tables import LevelTable

_MAX_ROWS, _MAX_PLOTTED, _MAX_DENSITIES = 100, 18, 12
_TITLES = {"pareto_k": "Pareto k", "r_hat": "R-hat", "ess_bulk": "bulk ess", "ess_tail": "tail ess"}


def infer(model: AnyModel, data: Data, options: InferOptions, seed: int, engine: str = "exact") -> Inference[AnyModel]:
    start = model.posterior.start if model.posterior else model.program
    model = replace(model, program=start, training=None) if model.posterior else model
    problem, network = Problem(model, InferStep(options), data, seed), model.network
    with steady_sums(data.count):
        draws = api.infer(network, start.parameters, data.source, options, seed)
    if engine == "mcmc":
        from bndsl.verification.learning.whole_posterior import sampled_posterior

        draws = sampled_posterior(network, data, draws, seed)
    problem = replace(problem, offered=draws)
    caveats = [f"{TRAINING_DATA}{note}" for note in (data.table.column_notes if data.table else ())]
    if draws.approximate and draws.approximate != QUADRATURE:  # whose error is far below that of the draws
        caveats.append(f"The posterior is approximate: its likelihood is by {draws.approximate}.")
    start = replace(start, reading=data.options or start.reading)
    posterior = Inferred(draws, data, start, options, seed, tuple(map(Note, caveats)))
    learned = tuple(name for name, parameter in network.parameters.items() if parameter.any_free)
    central = replace(model, program=replace(start, learned=learned, reml=False)).revalue(_means(draws))
    return Inference(replace(central, training=posterior, table=data if network.groups else None), data, problem)


def _means(draws: ParameterDraws) -> dict[str, Floats]:
    """Return the posterior means. An entry that has none takes a central value."""
    means = {name: np.where(np.isfinite(s.mean), s.mean, draws.point[name]) for name, s in draws.summaries.items()}
    return {**draws.point, **means}


@dataclass(eq=False, repr=False)
class Inference(Result, ByLevel, Generic[AnyModel]):
    """The result of `infer`.

    Attributes:
        model: The model with its posterior, over which its answers are averaged.
    """

    model: AnyModel
    data: Data
    _problem: Problem
    keyword = "infer"

    @property
    def exact(self) -> ParameterDraws:
        assert self.model.posterior
        return self.model.posterior.draws

    @property
    def method(self) -> str:
        """The name of the method that gave the posterior."""
        return self.exact.method

    @property
    def converged(self) -> bool:
        """Whether the draws can be trusted. If not, `problems` says why, and nothing is summarised."""
        return not self.exact.problems

    @property
    def problems(self) -> tuple[str, ...]:
        """Why the draws cannot be trusted, each with its likely cause."""
        return self.exact.problems

    @property
    def diagnostics(self) -> Mapping[str, float]:
        """The sampler's diagnostics, such as `pareto_k`, `r_hat` and `divergences`."""
        return self.exact.diagnostics

    @property
    def summary(self) -> dict[str, dict[str, Any]]:
        """For each parameter, its `mean` and `sd`, and the `lower` and `upper` ends of its 95% interval."""
        self._require_trust()
        return self._by_figure(self.exact.summaries)

    @property
    def ess(self) -> dict[str, Any]:
        """The effective number of draws of each parameter."""
        return {name: read_only(value) for name, value in self._named(self.exact.ess).items()}

    @cached_property
    def draws(self) -> dict[str, Floats]:
        """Each parameter's draws, along a first axis. They have the `weights`."""
        values, first = self.exact.values, self._named(self.exact.at(0))
        if not self.model.network.template:
            return {name: read_only(values[name]) for name in self._named(values)}
        each = [self._named(self.exact.at(place)) for place in range(len(self.weights))]
        names = whole_names(self.model.network, values)
        return {name: np.array([one[name] for one in each]) for name in names if name in first}

    @property
    def weights(self) -> Floats:
        """The weight of each draw. They add up to 1, and differ only after importance sampling."""
        return read_only(self.exact.weights)

    @property
    def log_evidence(self) -> float | None:
        """The log marginal likelihood, or None unless every prior is proper."""
        return self.exact.log_evidence if self.converged else None

    @property
    def log_evidence_error(self) -> float | None:
        """The Monte Carlo standard error of `log_evidence`."""
        return self.exact.log_evidence_error if self.converged else None

    @property
    def loo(self) -> LeaveOneOut | None:
        """Leave-one-out cross-validation, with its `elpd`, `se`, `p_loo`, `pointwise` and `pareto_k`; or None."""
        return None if isinstance(self._loo, str) else self._loo

    @cached_property
    def _loo(self) -> LeaveOneOut | str:
        if not self.converged:
            return "The draws cannot be trusted."
        with steady_sums(self.data.count):
            return api.leave_one_out(self.model.network, self.exact, self.data.source)

    @property
    def default_priors(self) -> dict[str, str]:
        """The prior of each parameter that the model gives none."""
        return {whole_names(self.model.network, [name])[0]: p.text for name, p in self.exact.default_priors.items()}

    @cached_property
    def groups(self) -> dict[str, LevelTable]:
        """For each unobserved variable of a group, by name, its posterior in every level. It is found on first use."""
        if not (self.model.network.grouped and self.model.posterior and self.converged):
            return {}
        from bndsl.steps.group_tables import averaged_level_tables

        with steady_sums(self.data.count):
            return averaged_level_tables(self.model.network, self.model.posterior, self.data.rows)

    def own_notes(self) -> list[str]:
        return [*(self.data.table.notes if self.data.table else ()), *self.exact.notes, *self.problems]

    def entry(self) -> dict[str, Any]:
        exact, loo, trusted = self.exact, self.loo, self.converged
        entry = {"rows": self.data.count, "method": self.method, "exact": None, "approximate": None}
        entry |= {"exact" if exact.closed_form else "approximate": self.summary} if trusted else {}
        entry |= {"mcse": self._by_figure(exact.mcse)} if exact.mcse is not None and trusted else {}
        keys = ("ess", "diagnostics", "converged", "problems", "default_priors", "log_evidence", "log_evidence_error")
        entry |= {key: getattr(self, key) for key in keys}
        entry["loo"] = loo and {
            **{key: getattr(loo, key) for key in ("unit", "elpd", "se", "p_loo", "threshold")},
            "max_pareto_k": np.max(loo.pareto_k),
            "unreliable": int((loo.pareto_k > loo.threshold).sum()),
        }
        return entry | self._groups_entry()

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        exact = self.exact
        figures = [
            f"{_TITLES.get(key, key.replace('_', ' '))} {number(value, digits=3)}"
            for key, value in exact.diagnostics.items()
        ]
        count = [] if exact.closed_form else [counted(len(exact.weights), "draw")]
        blocks: list[Block] = [Text(f"{self.data.summary}; {', '.join([self.method, *count, *figures])}")]
        remarks = [*self.data.notes, *self._prior_notes(), *exact.notes]
        if not self.converged:
            problems = ["The draws cannot be trusted, so they are not summarised.", *self.problems]
            return [*blocks, *(Text(problem, "inconclusive") for problem in problems), *notes(remarks)]
        return [*blocks, *self._table(verdict), *self._group_blocks(), *self._score_blocks(), *notes(remarks)]

    def columns(self) -> Mapping[str, Any]:
        summary, ess = self.summary, self.ess
        rows = []
        for name, own in summary.items():
            parameter = self.model.network.written.parameters[name]
            for index in np.ndindex(parameter.shape):
                figures = _at(index, *own.values(), ess[name])
                rows.append((entry_label(parameter, index), *(None if math.isnan(x) else x for x in figures)))
        return as_columns(("parameter", *Summary._fields, "ess"), rows)

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        from bndsl.render.plots.estimates import PlottedEntry, estimate_panel, posterior_panel

        if not self.converged:
            return
        summary, sampled, by_name = self.summary, self._sampled(verdict), dict[str, list[PlottedEntry]]()
        for parameter, index in self._entries():
            name = parameter.name
            mean, _, *ends = _at(index, *summary[name].values())
            label = entry_label(parameter, index).removeprefix(name)[1:-1]
            others = _at(index, *(sampled.get(name, {}).get(side) for side in ("lower", "upper")))
            by_name.setdefault(name, []).append(PlottedEntry(label, mean, math.nan, tuple(ends), tuple(others)))
        for place, (name, entries) in enumerate(by_name.items()):
            if self.draws[name].ndim == 1 and place < _MAX_DENSITIES:
                yield posterior_panel(name, self.draws[name], self.exact.weights, entries[0])
            else:
                yield estimate_panel(name, entries[:_MAX_PLOTTED], len(entries), "MCMC", "mean")
        yield from self._group_panels()

    def to_arviz(self, seed: int = 0, draws: int | None = None) -> Any:
        """Return the posterior for ArviZ, as equally weighted draws.

        Args:
            seed: The seed for the latent variables and the replicates.
            draws: The number of draws in each of the chains. By default, 250.

        Returns:
            ArviZ's inference data, with the groups `posterior`, `posterior_predictive`, `log_likelihood` and
                `observed_data`. A state is its number, from 0.
        """
        from bndsl.render.arviz import to_arviz
        from bndsl.steps.replicates import arviz_groups

        self._require_trust()
        options = sampling_options(seed, draws)
        return to_arviz(lambda: arviz_groups(self.model, self.draws, options.draws, options.seed))

    @property
    def problem(self) -> Problem:
        return self._problem

    def _require_trust(self) -> None:
        assert self.model.posterior
        self.model.posterior.require_trust()

    def _named(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the parameters that users can name, in the model's order, with an axis for each plate."""
        network = self.model.network
        named = (name for name, parameter in network.parameters.items() if name in by_name and not parameter.literal)
        return joined(network, {name: by_name[name] for name in named})

    def _by_figure(self, summaries: Mapping[str, Summary]) -> dict[str, dict[str, Any]]:
        found = self._named({name: summary._asdict() for name, summary in summaries.items()})
        return {name: {key: read_only(value) for key, value in own.items()} for name, own in found.items()}

    def _entries(self) -> Iterator[tuple[Parameter, tuple[int, ...]]]:
        network = self.model.network.written
        for parameter in sorted(map(network.parameters.__getitem__, self.summary), key=lambda p: p.formula is not None):
            yield from ((parameter, tuple(index)) for index in np.argwhere(shown_entries(network, parameter)).tolist())

    def _sampled(self, verdict: Verdict | None) -> Mapping[str, Mapping[str, Any]]:
        """Return NumPyro's summaries, unless they are the answer itself."""
        return joined(self.model.network, verdict.json.get("mcmc") or {}) if verdict and verdict.status else {}

    def _table(self, verdict: Verdict | None) -> list[Block]:
        summary, ess, sampled, entries = self.summary, self.ess, self._sampled(verdict), self._entries()
        rows: list[list[Cell]] = []
        for parameter, index in islice(entries, _MAX_ROWS):
            name, label = parameter.name, entry_label(parameter, index)
            if parameter.anchored is not None and parameter.anchored[index]:
                rows.append([label, Text("reference", "quiet"), *[""] * 8])
                continue
            own, other = _at(index, *summary[name].values()), _at(index, *map(sampled.get(name, {}).get, summary[name]))
            spread, [size] = np.nan_to_num(own[3] - own[2]) / 4, _at(index, ess[name])
            cells = ["" if math.isnan(x) else number(x, spread, digits=4) for x in (*own, *other)]
            rows.append([label, *cells[:4], "" if self.exact.closed_form or math.isnan(size) else f"{size:,.0f}"])
            rows[-1] += cells[4:]
        header = ("", "mean", "sd", "2.5%", "97.5%", "ess", "MCMC mean", "sd", "2.5%", "97.5%")
        kept = [column for column in range(len(header)) if column < 5 or any(row[column] for row in rows)]
        grid = Grid("l" + "r" * (len(kept) - 1), [header[c] for c in kept], [[row[c] for c in kept] for row in rows])
        more = sum(1 for _ in entries)
        return [grid, *notes([f"`--json` has {counted(more, 'more row')}."] * bool(more))]

    def _score_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        if self.log_evidence is not None:
            error = f" ± {self.log_evidence_error:.1g}" if self.log_evidence_error else ""
            blocks.append(Text(f"log marginal likelihood {number(self.log_evidence, 0.1, 2)}{error}"))
        if isinstance(loo := self._loo, str):
            return blocks + notes([f"There is no LOO. {loo}"])
        elpd = f"elpd {loo.elpd:.1f} ± {loo.se:.1f}, with {loo.p_loo:.1f} effective parameters"
        blocks.append(Text(f"LOO, leaving out each {loo.unit}: {elpd}"))
        if count := int((loo.pareto_k > loo.threshold).sum()):
            above = f"the Pareto k of {count:,} of its {len(loo.pareto_k):,} terms is above {loo.threshold:.2g}"
            blocks.append(Text(f"LOO may be too high: {above}. `score folds = 10` refits instead.", "inconclusive"))
        return blocks

    def _prior_notes(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, text in self.default_priors.items():
            names.setdefault(text, []).append(name)
        parts = [f"{text} for {listing(own)}" for text, own in names.items()]
        return [f"Default priors: {'; '.join(parts)}."] * bool(parts)


def _at(index: tuple[int, ...], *arrays: Any) -> list[float]:
    """Return one entry of each array, with NaN where an array or an entry is None."""
    return [math.nan if array is None else float(np.asarray(array, float)[index]) for array in arrays]
