"""Evaluates a node's conditional distribution as a dense table, a linear Gaussian or a likelihood.

Each function takes the `States` of the discrete parents: integer arrays that broadcast together into a *batch*, whose
last axis is the rows. `NodeScope.grid()` gives every combination; a column gives each row's own; they can be mixed.
A result's batch axes have length 1 wherever it does not vary.
"""

from bndsl_compiler.exact.node_scope.arguments import argument_multiplier, argument_value, case_eta, case_family
from bndsl_compiler.exact.node_scope.discrete import case_log_table, log_table, no_policy, table
from bndsl_compiler.exact.node_scope.linear import (
    linear_gaussian,
    linear_terms,
    noise_cov_sqrts,
    noise_factor_sqrt,
    term_coefficient,
)
from bndsl_compiler.exact.node_scope.numeric import (
    case_log_likelihood,
    censored,
    density_counts,
    log_likelihood,
    numeric_mixture,
    recorded,
    require_moderate_arguments,
    sample_numeric,
)
from bndsl_compiler.exact.node_scope.scope import (
    NodeScope,
    States,
    case_numbers,
    component_refs,
    node_scope_of,
    term_columns,
)

__all__ = [
    "NodeScope",
    "States",
    "argument_multiplier",
    "argument_value",
    "case_eta",
    "case_family",
    "case_log_likelihood",
    "case_log_table",
    "case_numbers",
    "censored",
    "component_refs",
    "density_counts",
    "linear_gaussian",
    "linear_terms",
    "log_likelihood",
    "log_table",
    "no_policy",
    "node_scope_of",
    "noise_cov_sqrts",
    "noise_factor_sqrt",
    "numeric_mixture",
    "recorded",
    "require_moderate_arguments",
    "sample_numeric",
    "table",
    "term_coefficient",
    "term_columns",
]
