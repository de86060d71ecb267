"""The inputs of a step, which are all that its check knows besides the answer, and the signature of a check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bndsl.core.state import ModelState
from bndsl.data.datasets import Data
from bndsl.verification.answer import Answer
from bndsl.verification.record import Sampling, Verdict
from bndsl_compiler.ir.parameters import Floats, Parameters
from bndsl_compiler.ir.results import ParameterDraws


@dataclass(frozen=True, eq=False)
class Problem:
    model: ModelState  # as the step found it
    step: Any  # an `ir.steps.Step`, of the kind that the check expects
    data: Data | None = None
    seed: int = 0  # of the step itself, as for its folds; the sampler has its own
    offered: ParameterDraws | None = None  # by `infer`: its priors, and draws from which chains may start
    draws: tuple[Parameters, Floats] | None = None  # of the parameters, with weights, for a check to average over


Check = Callable[[Problem, Answer, Sampling], Verdict]
