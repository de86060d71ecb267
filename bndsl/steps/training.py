"""The record that a fitted model keeps of its learning, for intervals and identifiability checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bndsl.core.inferred import Inferred
from bndsl.core.state import ModelState
from bndsl.render.numbers import number
from bndsl_compiler.exact.quadrature.methods import QUADRATURE
from bndsl_compiler.exact.threads import steady_sums
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.notes import WHOLE, Note
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.results import Fit
from bndsl_compiler.ir.steps import InferOptions, LearnOptions, Program
from bndsl_grammar.diagnostics import listing

if TYPE_CHECKING:
    from bndsl.data.datasets import Data
    from bndsl_compiler.exact.analysis.api import EquivalentFits
    from bndsl_compiler.exact.learning.api import Identification

TRAINING_DATA = "In the data that the model learned from: "
INTERVAL_DRAWS = 1000
_EM_NOISE = 2e-3  # the relative difference in answers that EM's stopping tolerance can explain

Quantities = Mapping[str, Floats]
BatchAnswer = Callable[[Sequence[Parameters]], Quantities]  # with a first axis for the sets of parameters


class Bounds(NamedTuple):
    level: float
    lower: Quantities
    upper: Quantities
    method: str


def unidentified_sentence(names: Sequence[str]) -> str:
    return f"The data cannot identify {listing(names)}: other values fit it just as well."


@dataclass(frozen=True, eq=False)
class Training:
    network: Network
    data: Data
    fit: Fit
    start: Program  # with the values that were written, before any fit
    options: LearnOptions
    kept_notes: Sequence[Note] = ()  # the earlier notes on values that this fit could not change
    _posteriors: dict[int, Inferred | list[Parameters]] = field(default_factory=dict)

    @cached_property
    def identification(self) -> Identification:
        from bndsl_compiler.exact.learning.api import identify

        with steady_sums(self.data.count):
            return identify(self.network, self.fit.parameters, self.data.source)

    @cached_property
    def notes(self) -> tuple[Note, ...]:
        """The caveats that answers from the fitted model must repeat."""
        fit, notes = self.fit, [*self.kept_notes, *self.fit.caveats]
        if not fit.converged:
            notes.append(Note("The model's `learn` step did not converge."))
        if fit.approximate and fit.approximate != QUADRATURE:  # which is as precise as the optimiser
            part = "its likelihood is by" if self.network.grouped else "its E step is"
            notes.append(Note(f"The model's `learn` step is approximate: {part} {fit.approximate}."))
        # A closed-form fit has already reported its unidentified parameters, unless a prior hid them.
        may_be_open = fit.iterations or any(parameter.has_prior for parameter in self.network.parameters.values())
        if may_be_open and (names := self.identification.unidentified):
            notes.append(Note(unidentified_sentence(names), dict.fromkeys(names, WHOLE)))
        table_notes = self.data.table.column_notes if self.data.table else ()
        return (*notes, *(Note(f"{TRAINING_DATA}{note}") for note in table_notes))

    def posterior(self, seed: int) -> Inferred | list[Parameters]:
        """Return what `infer` would have found in place of `learn`, for intervals.

        An answer may be identified where the parameters have no proper posterior, as in a factor model. The draws are
        then those of the estimates' normal approximation.
        """
        if seed not in self._posteriors:
            with steady_sums(self.data.count):
                self._posteriors[seed] = self._inferred(seed)
        return self._posteriors[seed]

    def _inferred(self, seed: int) -> Inferred | list[Parameters]:
        from bndsl_compiler.exact.posterior.api import Improper, infer

        options, declared = InferOptions(INTERVAL_DRAWS, self.options.restarts), self.network.parameters
        names = self.identification.unidentified if self.fit.iterations else ()
        if any(not declared[name].kind.is_probability for name in names) and (normal := self._normal_draws(seed)):
            return normal
        try:
            draws = infer(self.network, self.fit.parameters, self.data.source, options, seed)
        except Improper:
            if self.fit.iterations and (normal := self._normal_draws(seed)):
                return normal
            raise
        return Inferred(draws, self.data, self.start, options, seed)

    def _normal_draws(self, seed: int) -> list[Parameters]:
        from bndsl_compiler.exact.learning.api import standard_errors

        errors = standard_errors(self.network, self.fit, self.data.source, self.identification.unidentified)
        return [] if errors.reason else errors.draws(INTERVAL_DRAWS, np.random.default_rng(seed))

    def ambiguity(self, answer: BatchAnswer, scales: Quantities) -> str:
        """Return why the data does not identify the answer, or an empty string if it does."""
        for equivalent in self.equivalent_fits:
            answers = answer(equivalent.fits)
            for key, scale in scales.items():
                low, high = answers[key].min(axis=0), answers[key].max(axis=0)
                excess = high - low - (1e-9 if equivalent.exact else _EM_NOISE) * scale - 1e-12 * np.abs(high)
                if (excess > 0).any():
                    one, other = low.flat[excess.argmax()], high.flat[excess.argmax()]
                    figures = f"{number(one, other - one, 3)} and {number(other, other - one, 3)}"
                    return f"{equivalent.cause}, and values that fit equally well give {figures} for `{key}`"
        return ""

    @cached_property
    def equivalent_fits(self) -> list[EquivalentFits]:
        """Groups of other values that fit the data equally well."""
        from bndsl_compiler.exact.analysis.api import equivalent_fits

        return equivalent_fits(self.network, self.data.source, self.fit)


def training_of(model: ModelState) -> Training | None:
    """Return the record of the `learn` step that gave the model its values, if one did."""
    return model.training if isinstance(model.training, Training) else None
