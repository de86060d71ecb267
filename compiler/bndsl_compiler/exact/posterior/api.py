"""The public interface of `infer`."""

from bndsl_compiler.exact.posterior.inference import infer
from bndsl_compiler.exact.posterior.leave_one_out import leave_one_out, pointwise_logliks
from bndsl_compiler.exact.posterior.prior_values import prior_values

__all__ = ["infer", "leave_one_out", "pointwise_logliks", "prior_values"]
