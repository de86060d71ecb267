"""Plans where each parameter goes in the arrays of the Kalman kernels, so that an EM step only copies numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import Penalties
from bndsl_compiler.exact.dynamic.gaussian_slice import GaussianSlice
from bndsl_compiler.exact.dynamic.structure import Phase
from bndsl_compiler.exact.gaussian.systems import group_rows, noise_penalty
from bndsl_compiler.exact.kernels.kalman import Equations, Steps
from bndsl_compiler.exact.node_scope import (
    States,
    case_numbers,
    component_refs,
    noise_cov_sqrts,
    noise_factor_sqrt,
    term_coefficient,
)
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Expression,
    Operation,
    Ref,
    StepNumber,
    Term,
    expression_parameters,
)
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters

_NOISE = -1  # stands for the noise among the numbers of a case's terms


class _Line(NamedTuple):
    """A case of a node, in the rows where it applies."""

    phase: Phase
    case: Case
    reader: Reader
    states: States  # of the discrete parents, which are all observed


class _Block(NamedTuple):
    """The entries that one term, or one noise, fills in the kinds of step to which it applies."""

    source: Term | Argument
    states: States  # each (kinds,)
    scales: Floats | Callable[[Parameters], Floats] | None  # (kinds, 1, 1), or a square root of a noise's matrix
    entries: Ints  # (kinds, size, width), in the flattened array


class StateSpacePlan:
    """Steps are of one kind if they share their epoch, observed discrete parents, and factors of a weight or noise."""

    def __init__(self, nodes: GaussianSlice, reported: Sequence[int]) -> None:
        slices = nodes.slices
        self._nodes, self._network = nodes, slices.network
        self._variables = np.array(nodes.observed, dtype=np.int64), np.array(reported, dtype=np.int64)
        self._lines = [line for name in nodes.names for line in self._lines_of(name)]
        self._inputs: dict[tuple[Ref | None, Expression | None], Floats] = {(None, None): np.ones(slices.rows.count)}
        factors = [self._read(line) for line in self._lines]
        kinds = self._kinds_of_steps(factors)
        self.kinds = int(kinds.max()) + 1
        self._k, self._q = len(nodes.slots), len(self._inputs)  # the numbers of variables and of inputs
        require_memory(64.0 * self.kinds * self._k * (self._k + self._q), f"the matrices of {len(kinds):,} steps")

        self._weights: list[_Block] = []
        self._input_weights: list[_Block] = []
        self._noises: list[_Block] = []
        self._unused = np.zeros((self.kinds, self._k, self._k))  # any noise will do for a node that nothing reads
        self._unused.reshape(self.kinds, -1)[:, nodes.size * (self._k + 1) :: self._k + 1] = 1.0
        for line, own in zip(self._lines, factors, strict=True):
            self._place(line, own, kinds[line.reader.at])

        missing = np.isnan(nodes.values)
        repeats = np.zeros(len(kinds), dtype=bool)  # whether a step has the kind and the gaps of the one before
        repeats[1:] = (kinds[1:] == kinds[:-1]) & (missing[:, 1:] == missing[:, :-1]).all(axis=0)
        inputs = np.ascontiguousarray(np.array(list(self._inputs.values())).T)
        self.steps = Steps(np.ascontiguousarray(nodes.values.T), inputs, kinds, repeats)
        nodes.values, self._inputs = self.steps.values.T, {}  # so that a long series is held once

    def equations(self, parameters: Parameters) -> Equations:
        weights, input_weights = np.zeros(self._unused.shape), np.zeros((self.kinds, self._k, self._q))
        noise_sqrt = self._unused.copy()
        for array, blocks in (weights, self._weights), (input_weights, self._input_weights):
            for block in blocks:
                array.reshape(-1)[block.entries] += self._values(block, parameters)
        for block in self._noises:
            noise_sqrt.reshape(-1)[block.entries] = self._values(block, parameters)
        return Equations(weights, input_weights, noise_sqrt, *self._variables)

    def singular(self, equations: Equations) -> Flags:
        """Flag the variables of each node whose noise lacks full rank, (kinds, k)."""
        flags = np.zeros((self.kinds, self._k), dtype=bool)
        for block in self._noises:
            if not (columns := np.logical_or.reduce(equations.noise_sqrt.take(block.entries) != 0, axis=1)).all():
                flags.reshape(-1)[block.entries[:, :, 0] // self._k] = ~columns.all(axis=1, keepdims=True)
        return flags

    def penalty(self, penalties: Penalties) -> Floats:
        """Return what `regularize` takes from the log density of each row."""
        slices = self._nodes.slices
        total = np.zeros(slices.rows.count)
        for phase, _, reader, states in self._lines:
            if (counted := slices.counted.get(phase.family.variable.name)) is not None:
                total[reader.at] += noise_penalty(phase.family, penalties, states) * counted[reader.at]
        return total

    def _kinds_of_steps(self, factors: Sequence[dict[int, Expression]]) -> Ints:
        """Return the kind of each step, given the factors that `_read` found for each line."""
        slices = self._nodes.slices
        keys = [self._spread(line, states) for line in self._lines for states in line.states.values()]
        for line, own in zip(self._lines, factors, strict=True):
            leaves = dict.fromkeys(leaf for factor in own.values() for leaf in _leaves(factor))
            keys += [self._spread(line, np.unique(line.reader.evaluate(x), return_inverse=True)[1]) for x in leaves]
            if leaves:
                keys.append(self._spread(line, self._needed(line, line.reader)))
        kinds = group_rows([slices.timeline.epochs, *keys], slices.rows.count)[1] if keys else slices.timeline.epochs
        return kinds.astype(np.int32, copy=False)

    def _values(self, block: _Block, parameters: Parameters) -> Floats:
        source, states, scales, entries = block
        if isinstance(source, Term):
            values = term_coefficient(source, entries.shape[1], entries.shape[2], parameters, states)
        else:
            values = noise_cov_sqrts(self._network, source, entries.shape[1], parameters)
            values = values[tuple(states[ref] for ref in source.indexes)] if source.indexes else values
        if scales is None:
            return values
        scales = scales(parameters) if callable(scales) else scales
        return values * scales if scales.shape[-1] == 1 else scales @ values

    def _lines_of(self, name: str) -> Iterator[_Line]:
        slices = self._nodes.slices
        for _, reader, (phase,) in slices.split([name], slice(0, slices.rows.count)):
            if not phase:
                continue
            states = slices.states(phase, reader, {})
            if len(phase.family.cases) == 1:
                yield _Line(phase, phase.family.cases[0], reader, states)
                continue
            numbers = np.broadcast_to(case_numbers(phase.family, states), reader.count)
            for number, case in enumerate(phase.family.cases):
                if len(rows := reader.indexes()[numbers == number]):
                    own = Reader(slices.rows, rows)
                    yield _Line(phase, case, own, slices.states(phase, own, {}))

    def _read(self, line: _Line) -> dict[int, Expression]:
        """Fill in the line's inputs. Return the factors that go into the matrices, by the number of the term."""
        _, case, reader, _ = line
        slices, noise = self._nodes.slices, case.distribution.noise
        factors = {} if noise.factor is None else {_NOISE: noise.factor}
        for number, term in enumerate(case.distribution.terms):
            hidden = term.parent and term.parent.name in slices.latent
            if term.factor is not None and (hidden or _has_parameters(term.factor)):
                factors[number] = term.factor
            factor = None if number in factors else term.factor
            if not hidden and (term.parent or factor is not None):
                scale = 1.0 if factor is None else reader.evaluate(factor, term.span, self._needed(line, reader))
                for ref in self._parents(term):
                    column = self._inputs.setdefault((ref, factor), np.zeros(slices.rows.count))
                    column[reader.at] = (reader.cells(ref) if ref else 1.0) * scale
        return factors

    def _needed(self, line: _Line, reader: Reader) -> Flags:
        return self._nodes.slices.needed[line.phase.family.variable.name][reader.at]

    def _scales(self, case: Case, number: int, reader: Reader, needed: Flags, parameters: Parameters) -> Floats:
        if number == _NOISE:
            return noise_factor_sqrt(case, parameters, reader, needed)
        term = case.distribution.terms[number]
        assert term.factor is not None
        return reader.evaluate(term.factor, term.span, needed, parameters)[:, None, None]

    def _place(self, line: _Line, factors: dict[int, Expression], kinds: Ints) -> None:
        """Plan the blocks of a line, whose rows are of these `kinds`."""
        phase, case, reader, states = line
        places, k = self._nodes.places, self._k
        chosen = np.sort(group_rows([kinds], len(kinds))[0])  # one row of each kind
        present = kinds[chosen].astype(np.int64)
        states = {ref: own[chosen] for ref, own in states.items()}
        scales: dict[int, Floats | Callable[[Parameters], Floats]] = {}
        for number, factor in factors.items():
            examples = Reader(reader.rows, reader.indexes()[chosen])
            evaluated = partial(self._scales, case, number, examples, self._needed(line, examples))
            scales[number] = evaluated if _has_parameters(factor) else evaluated({})
        first, size = places[Ref(phase.family.variable.name, component=0)], phase.family.variable.size
        rows = present[:, None, None] * k + np.arange(first, first + size)[:, None]  # of the stacked matrices
        inputs = list(self._inputs)

        def entries(width: int, columns: Iterable[int]) -> Ints:
            return rows * width + np.fromiter(columns, dtype=np.int64)

        own = entries(k, range(first, first + size))
        self._noises.append(_Block(case.distribution.noise, states, scales.get(_NOISE), own))
        for number, term in enumerate(case.distribution.terms):
            if term.parent and term.parent.name in self._nodes.slices.latent:
                columns = (places[phase.slots[ref]] for ref in component_refs(self._network, term.parent))
                self._weights.append(_Block(term, states, scales.get(number), entries(k, columns)))
            else:
                in_input = None if number in factors else term.factor
                columns = (inputs.index((ref, in_input)) for ref in self._parents(term))
                self._input_weights.append(_Block(term, states, scales.get(number), entries(self._q, columns)))

    def _parents(self, term: Term) -> Sequence[Ref | None]:
        return component_refs(self._network, term.parent) if term.parent else [None]

    def _spread(self, line: _Line, labels: Ints | Flags) -> Ints:
        whole = np.zeros(self._nodes.slices.rows.count, dtype=np.int64)
        whole[line.reader.at] = labels
        return whole


def _has_parameters(factor: Expression) -> bool:
    return any(expression_parameters(factor))


def _leaves(factor: Expression) -> Iterator[Ref | StepNumber]:
    if isinstance(factor, Operation):
        yield from (leaf for operand in factor.operands for leaf in _leaves(operand))
    elif isinstance(factor, Ref | StepNumber):
        yield factor
