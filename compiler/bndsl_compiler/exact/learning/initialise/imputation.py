"""Imputation of the hidden variables, children before parents, which gives rows to fit a start of EM to."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

import numpy as np

from bndsl_compiler.exact.learning.initialise.features import Draft
from bndsl_compiler.exact.learning.initialise.hidden_states import clusters, matched_to_labels
from bndsl_compiler.exact.learning.initialise.hidden_values import ValueImputer
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows


def completed(draft: Draft, supplied: Parameters, attempt: int) -> Rows:
    """Impute the hidden variables that the draft still lacks, and return its rows."""
    rows, columns, imputer = draft.rows, draft.columns, ValueImputer(draft, supplied)
    variables = list(reversed(draft.hidden.values()))
    if attempt > 1:  # the parents of one child take turns to explain it first
        variables = _shuffled_siblings(draft, variables)
    for variable in variables:
        name = variable.name
        if name in draft.network.non_gaussian:  # it is barren wherever EM is exact, so any value will do
            columns[name] = np.ones((1, rows.count))
        elif variable.discrete:
            if name not in columns:
                columns[name] = clusters(draft, variable, variable.size, attempt)
            if name in rows.columns:
                columns[name] = matched_to_labels(columns[name], rows.columns[name], variable.size, draft.rng)
        elif not variable.auxiliary:
            columns[name] = imputer.values(variable, attempt)
    return replace(rows, columns=columns, likelihoods={})


def _shuffled_siblings(draft: Draft, variables: list[Variable]) -> list[Variable]:
    """Shuffle each run of discrete variables that have the same children."""
    shuffled: list[Variable] = []
    for children, run in groupby(variables, lambda variable: variable.discrete and draft.children[variable.name]):
        siblings = list(run)
        shuffled += [siblings[k] for k in draft.rng.permutation(len(siblings))] if children else siblings
    return shuffled
