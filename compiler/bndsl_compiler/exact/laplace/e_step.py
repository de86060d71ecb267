"""The E step of Monte Carlo EM, by Laplace's method with importance sampling. Every call uses the same noise."""

from __future__ import annotations

import math

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Belief, frequencies
from bndsl_compiler.exact.dynamic.e_step import Collector, ExactExpectation, without_weightless
from bndsl_compiler.exact.laplace.approximation import Approximation
from bndsl_compiler.exact.laplace.importance import Accuracy, Sample, Sampler
from bndsl_compiler.exact.laplace.model import Model, Output
from bndsl_compiler.exact.learning.statistics.accumulate import accumulate
from bndsl_compiler.exact.learning.statistics.sufficient import Statistics, learned_layouts, row_penalties
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network, Ref
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows

_NUMBERS = 2**19  # that each call draws


class LaplaceExpectation:
    """The Gaussians get corrected moments. An output gets a weighted row for each draw of its hidden parents."""

    size = math.inf  # so that runs do not overlap

    def __init__(self, network: Network, rows: Rows) -> None:
        self._network, self._rows, self._layouts = network, without_weightless(rows), learned_layouts(network)
        self._model = model = Model(network, self._rows, {})
        self._rest = ExactExpectation(model.rest, self._rows)
        if any(output.name == name for output in model.outputs for name, _ in self._layouts):
            require_memory(2e4 * rows.count * len(model.outputs), f"the draws for learning from {rows.count:,} steps")
        self._collector = Collector(model.gaussians.slices, self._layouts)
        self._learned = tuple(dict.fromkeys(name for name, _ in self._layouts if name in model.gaussians.names))

    @np.errstate(all="ignore")
    def __call__(self, parameters: Parameters) -> Statistics:
        model, rows, accuracy, slots = self._model, self._rows, Accuracy(), self._model.gaussians.slots
        sampler = Sampler(Approximation(model, parameters, np.arange(rows.count), rows.sequence_bounds), accuracy)
        statistics, k = self._rest(parameters), len(slots)
        mean, cov = np.empty((k, rows.count)), np.empty((k, k, rows.count))
        for sample in sampler.smoothed(_NUMBERS):
            if self._learned:
                mean[:, sample.rows], cov[..., sample.rows] = sample.moments(sample.draws(range(k)))
            for output in model.outputs:
                self._add_rows(statistics, output, sample)
        weights = np.ones((1, rows.count)) * frequencies(rows, slice(None))
        belief = Belief(self._learned, slice(0, rows.count), weights, {}, slots, mean[None], cov[None], source=self)
        self._collector.add(statistics, belief)
        penalties = row_penalties(self._network, parameters)
        statistics.objective += rows.weighted_sum(sampler.logliks - (model.plan.penalty(penalties) if penalties else 0))
        statistics.approximate = " and ".join(filter(None, (accuracy.method, statistics.approximate)))
        return statistics

    def _add_rows(self, statistics: Statistics, output: Output, sample: Sample) -> None:
        for line, places in output.split(sample.rows, output.observed):
            if layout := self._layouts.get(key := (output.name, line.number)):
                own = sample.take(places)
                reader = output.reader(line, own.rows, own.draws([*line.parents.values()]))
                states = dict(line.scope.states_in(reader))
                if line.scope.variable.discrete:
                    states[Ref(output.name)] = reader.cells(Ref(output.name))
                weights = own.weights.ravel() * frequencies(self._rows, reader.indexes())
                accumulate(statistics, key, layout, reader, weights[None], states)
