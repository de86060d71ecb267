"""The public interface of `infer`."""

from bndsl_compiler.exact.posterior.inference import infer
from bndsl_compiler.exact.posterior.leave_one_out import leave_one_out, pointwise_logliks

__all__ = ["infer", "leave_one_out", "pointwise_logliks"]
