"""Static inference that is exact where it can be, and integrates otherwise. The signatures are those of `static/`."""

from bndsl_compiler.exact.quadrature.batch import row_logliks, row_marginals
from bndsl_compiler.exact.quadrature.query import can_integrate, joint, marginals, most_probable

__all__ = ["can_integrate", "joint", "marginals", "most_probable", "row_logliks", "row_marginals"]
