"""Gives each independent part of a series to the engine for its interface."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Engine, Listener, Outcome, Penalties, Request, ignore
from bndsl_compiler.exact.dynamic.chain import Chain
from bndsl_compiler.exact.dynamic.kalman import Kalman
from bndsl_compiler.exact.dynamic.parts import Part, independent_parts
from bndsl_compiler.exact.dynamic.switching import Switching
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice
from bndsl_compiler.exact.static.chunks import reuse_memory
from bndsl_compiler.ir.parameters import Floats, Parameters


class Inference:
    """Inference on a whole series. It is planned once, and run for any parameters."""

    def __init__(self, slices: TwoSlice, request: Request) -> None:
        self.slices, self.request = slices, request
        reuse_memory()
        self.engines = [_engine(slices, part, request) for part in independent_parts(slices.structure)]
        self.size = sum(engine.size for engine in self.engines)

    @property
    def weighs_states(self) -> bool:
        """Whether any answer depends on a comparison of likelihoods."""
        return any(map(self.slices.is_discrete, self.slices.latent))

    def run(self, parameters: Parameters, listener: Listener = ignore, penalties: Penalties | None = None) -> Outcome:
        parameters = self.slices.with_constants(parameters)
        logliks, approximate = np.zeros(self.slices.rows.count), ""
        parts: list[Floats] = []
        with np.errstate(all="ignore"):
            for engine in self.engines:
                outcome = engine.run(parameters, penalties or {}, listener)
                logliks += outcome.logliks
                parts += outcome.parts or [outcome.logliks]
                approximate = approximate or outcome.approximate
        return Outcome(logliks, approximate, parts)


def _engine(slices: TwoSlice, part: Part, request: Request) -> Engine:
    if not part.continuous:
        return Chain(slices, part, request)
    return Switching(slices, part, request) if part.choices else Kalman(slices, part, request)
