"""The public interface of influence diagrams: optimal strategies and the value of information."""

from bndsl_compiler.exact.decisions.solving import best_strategy, expected_utility, option_utilities, utility_std
from bndsl_compiler.exact.decisions.value_of_information import informed_strategy

__all__ = ["best_strategy", "expected_utility", "informed_strategy", "option_utilities", "utility_std"]
