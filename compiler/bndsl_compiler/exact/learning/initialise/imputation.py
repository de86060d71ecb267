"""Imputation of the hidden variables, children before parents, which gives rows to fit a start of EM to."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

import numpy as np

from bndsl_compiler.exact.learning.initialise.features import Draft, standardised
from bndsl_compiler.exact.learning.initialise.hidden_states import clusters, matched_to_labels
from bndsl_compiler.exact.learning.initialise.hidden_values import ValueImputer
from bndsl_compiler.ir.distributions import Support
from bndsl_compiler.ir.network import Variable
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.rows import Rows


def completed(draft: Draft, supplied: Parameters, attempt: int) -> Rows:
    """Impute the hidden variables that the draft still lacks, and return its rows."""
    rows, columns, imputer = draft.rows, draft.columns, ValueImputer(draft, supplied)
    variables = list(reversed(draft.hidden.values()))
    if attempt > 1:  # the parents of one child take turns to explain it first
        variables = _shuffled_siblings(draft, variables)
    # A class of the levels is imputed from what they show, so that it explains that before their effects do.
    classes = [variable for variable in variables if variable.discrete and variable.groups and attempt % 3 < 2]
    for variable in dict.fromkeys([*classes, *variables]):
        name = variable.name
        if name in draft.network.non_gaussian:
            columns[name] = _in_support(variable.support, standardised(imputer.values(variable, attempt)))
        elif variable.discrete:
            if name not in columns:
                columns[name] = clusters(draft, variable, variable.size, attempt)
            if name in rows.columns:
                columns[name] = matched_to_labels(columns[name], rows.columns[name], variable.size, draft.rng)
        elif not variable.auxiliary:
            columns[name] = imputer.values(variable, attempt)
    return replace(rows, columns=columns, likelihoods={})


def _in_support(support: Support, scores: Floats) -> Floats:
    """Map standard scores to moderate values in the support, in the same order."""
    if support in (Support.REAL, Support.UNIT):
        return scores if support is Support.REAL else 1 / (1 + np.exp(-scores.clip(-5, 5)))
    positive = np.exp(scores.clip(-5, 5) / 2)
    return np.floor(2 * positive) if support is Support.COUNT else positive


def _shuffled_siblings(draft: Draft, variables: list[Variable]) -> list[Variable]:
    """Shuffle each run of discrete variables that have the same children."""
    shuffled: list[Variable] = []
    for children, run in groupby(variables, lambda variable: variable.discrete and draft.children[variable.name]):
        siblings = list(run)
        shuffled += [siblings[k] for k in draft.rng.permutation(len(siblings))] if children else siblings
    return shuffled
