"""The public interface of parameter learning. `posterior.conjugate` is public too, but apart, as it loads SciPy."""

from bndsl_compiler.exact.learning.canonical.alignment import align
from bndsl_compiler.exact.learning.degenerate.identification import Identification
from bndsl_compiler.exact.learning.derivatives.standard_errors import StandardErrors
from bndsl_compiler.exact.learning.dispatch import identify, learn, standard_errors
from bndsl_compiler.exact.learning.initialise.random_values import random_values
from bndsl_compiler.exact.learning.learn import without_learned_values
from bndsl_compiler.exact.learning.m_step.likelihood_rows import joined
from bndsl_compiler.exact.learning.source import EStep, LocalRows, RowSource, sample_indexes, source_of, subsequences
from bndsl_compiler.exact.learning.statistics.sufficient import LikelihoodRows, Statistics

__all__ = [
    "EStep",
    "Identification",
    "LikelihoodRows",
    "LocalRows",
    "RowSource",
    "StandardErrors",
    "Statistics",
    "align",
    "identify",
    "joined",
    "learn",
    "random_values",
    "sample_indexes",
    "source_of",
    "standard_errors",
    "subsequences",
    "without_learned_values",
]
