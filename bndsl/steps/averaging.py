"""What the steps after `infer` share: how many draws they use, and the Monte Carlo error that this leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bndsl.core.state import AnyModel, ModelState
from bndsl_compiler.ir.limits import MIXTURE_COMPONENTS
from bndsl_compiler.ir.notes import Note
from bndsl_compiler.ir.parameters import Floats
from bndsl_compiler.ir.questions import Question
from bndsl_compiler.ir.transforms.unroll import unroll
from bndsl_grammar.diagnostics import Error

_FEWEST_DRAWS, _MOST_CELLS = 100, 20_000_000
_MOST_CASES = 500  # where each draw needs a case of its own
_ROWS_OF_LEVEL = 2  # what a known level costs, in passes over the table


def for_question(model: AnyModel, question: Question, rows: int = 1) -> AnyModel:
    """Return the model with as many draws in use as the question can afford, for each of so many rows."""
    if not (posterior := model.posterior) or posterior.chosen:
        return model
    from bndsl.engines.averaged import for_rows
    from bndsl_compiler.exact.static.cost import cost
    from bndsl_compiler.ir.transforms.averaging import reads_any

    network = unroll(model.acting[0], question.length)
    size = cost(network)
    most = min(_MOST_CELLS // max(size.cells * rows, 1), MIXTURE_COMPONENTS // size.components)
    factors = (factor for cases in network.nodes.values() for case in cases for factor in case.distribution.factors)
    if any(reads_any(factor, posterior.draws.values) for factor in factors):
        most = min(most, _MOST_CASES)
    if question.levels:
        posterior = for_rows(posterior, _ROWS_OF_LEVEL * posterior.data.count)
    posterior = posterior.thinned(max(most, _FEWEST_DRAWS))
    return replace(model, training=replace(posterior, chosen=posterior.sample))


def monte_carlo_error(model: AnyModel, figures: Callable[[AnyModel], Floats]) -> float | None:
    """Return the largest standard error of an answer's figures, by finding them again from batches of the draws."""
    from bndsl.engines.averaged import BATCHES, standard_error

    assert model.posterior
    try:
        return standard_error(np.array([figures(replace(model, training=b)) for b in model.posterior.batches(BATCHES)]))
    except Error:  # the evidence is impossible in a whole batch
        return None


def without_posterior(model: AnyModel) -> AnyModel:
    """Return the model in which to answer for one set of values at a time."""
    return replace(model, training=None) if model.posterior else model


def at_means(model: AnyModel, keyword: str) -> AnyModel:
    """Return the model for a step that has no average over the posterior, with a note that says so."""
    if not model.posterior:
        return model
    model.posterior.require_trust()
    note = Note(f"`{keyword}` is not averaged over the posterior: it uses the posterior means of the parameters.")
    return replace(model, training=None, program=replace(model.program, notes=(*model.notes, note)))


def averaged_answer(model: ModelState, found: Any, method: str, error: float | None) -> dict[str, Any]:
    """Return the `approximate` and `error` of an answer of the compiler, once it is known to be an average."""
    assert model.posterior
    return {
        "approximate": model.posterior.method(found.approximate or method),
        "error": None if error is None else error + (found.error or 0.0),
    }
