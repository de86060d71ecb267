"""The public interface of `infer`."""

from bndsl_compiler.exact.posterior.inference import infer
from bndsl_compiler.exact.posterior.leave_one_out import leave_one_out, pointwise_logliks
from bndsl_compiler.exact.posterior.prior_values import prior_values
from bndsl_compiler.exact.posterior.propriety import Improper

__all__ = ["Improper", "infer", "leave_one_out", "pointwise_logliks", "prior_values"]
