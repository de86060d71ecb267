"""Splits a series into a non-Gaussian state space model and the rest, which is independent of it given the data.

An *output* is a likelihood node below a hidden Gaussian. It reads the Gaussians only through its *signals*, the linear
predictors of its arguments (Durbin and Koopman, 2012, chapter 9). Each signal becomes a Gaussian node without noise.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bndsl_compiler.exact.dynamic.drawn_reader import DrawnReader
from bndsl_compiler.exact.dynamic.gaussian_slice import GaussianSlice
from bndsl_compiler.exact.dynamic.parts import part_of
from bndsl_compiler.exact.dynamic.state_space import StateSpacePlan
from bndsl_compiler.exact.dynamic.timeline import value_refs
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice
from bndsl_compiler.exact.node_scope import (
    NodeScope,
    case_eta,
    case_log_likelihood,
    case_log_table,
    case_numbers,
    component_refs,
    log_likelihood,
    log_table,
    term_columns,
)
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.errors import NotExactInSeries
from bndsl_compiler.ir.distributions import FAMILIES, Link, Support
from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.network import Argument, Case, Distribution, Network, Ref, Variable
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Kind, Parameter, Parameters
from bndsl_compiler.ir.rows import Rows
from bndsl_compiler.ir.transforms.intervene import intervene

_NO_NOISE = Parameter("no noise\n", Kind.VARIANCE, (), (), np.zeros((), dtype=bool))  # no user's name has a line break
_MOST_SIGNALS = 8  # of one output
_WITH_EDGES = ("Within", "Uniform")  # their likelihoods jump, so no Gaussian approximates them


class Line(NamedTuple):
    """One case of an output."""

    number: int
    scope: NodeScope  # of this case alone
    signals: dict[int, slice]  # by the number of the argument, its places among the output's signals
    parents: dict[Ref, int]  # the place of each hidden parent among the Gaussians


class Model:
    """Its `gaussians` are those of a network that holds only the signals and the Gaussians linked to them."""

    def __init__(self, network: Network, rows: Rows, wanted: Mapping[str, Flags]) -> None:
        self.slices = slices = TwoSlice(network, rows, wanted, exact=False)
        hidden = set(filter(slices.is_gaussian, slices.latent))
        nodes = [name for name in network.nodes if name in slices.phases]
        links = [(name, parent) for name in nodes for parent in network.parents[name] if parent in hidden]
        outputs = list(dict.fromkeys(name for name, _ in links if not slices.is_gaussian(name)))
        groups = (group for group in connected_components(nodes, links) if not set(group).isdisjoint(outputs))
        self.names = {name for group in groups for name in group}
        self.rest = intervene(network, self.names)
        for obstacle in _obstacles(slices, self.names, outputs):
            _refuse(network, rows, wanted, obstacle)

        signals = {name: _signals(network, name, hidden) for name in outputs}
        inner = self._gaussian_slices(network, signals)
        part = part_of(inner.structure, list(inner.phases))
        self.gaussians = own = GaussianSlice(inner, part.names, part.continuous)
        self.reported = list(dict.fromkeys([*own.outgoing, *range(len(own.slots))]))
        self.plan = StateSpacePlan(own, self.reported)
        self.outputs = [Output(slices, own, name, signals[name]) for name in outputs]

    def with_constants(self, parameters: Parameters) -> Parameters:
        return {**self.gaussians.slices.with_constants(parameters), _NO_NOISE.name: np.zeros(())}

    def _gaussian_slices(self, network: Network, signals: Mapping[str, Mapping[tuple[int, int], Variable]]) -> TwoSlice:
        slices, kept = self.slices, self.names - signals.keys()
        network = intervene(network, network.nodes.keys() - kept)
        variables, nodes = dict(network.variables), dict(network.nodes)
        wanted = {name: slices.needed[name] for name in kept}
        for name, own in signals.items():
            for key, signal in own.items():
                variables[signal.name], wanted[signal.name] = signal, slices.needed[name]
                nodes[signal.name] = tuple(
                    _signal_case(case, key, variables[name]) for case in slices.network.nodes[name]
                )
        data = slices.timeline.rows
        columns = {name: (data if name in kept else slices.rows).columns[name] for name in slices.observed}
        network = Network(variables, nodes, {**network.parameters, _NO_NOISE.name: _NO_NOISE})
        return TwoSlice(network, replace(data, columns=columns, likelihoods={}), wanted)


class Output:
    """Evaluates a likelihood node for given signals, which are at these `places` among the Gaussians."""

    def __init__(
        self, slices: TwoSlice, gaussians: GaussianSlice, name: str, signals: Mapping[tuple[int, int], Variable]
    ) -> None:
        self.name, self.rows, count = name, slices.rows, slices.rows.count
        self.places, self.lines = list[int](), list[Line]()
        spans = {}
        for key, signal in signals.items():
            spans[key] = slice(len(self.places), len(self.places) + signal.size)
            self.places += [gaussians.places[ref] for ref in component_refs(gaussians.slices.network, Ref(signal.name))]
        self.line_of = np.full(count, -1)
        self.start = np.zeros((count, len(self.places)))  # where the search for the mode begins
        self.unitless = np.ones(self.start.shape, dtype=bool)  # whether a signal is on a scale such as that of a log
        for _, reader, (phase,) in slices.split([name], slice(0, count)):
            if not (phase and phase.numbers):
                continue
            numbers = case_numbers(phase.family, phase.family.states_in(reader))
            for line, (number, case) in enumerate(zip(phase.numbers, phase.family.cases, strict=True)):
                rows = reader.indexes()[(numbers == line) & slices.needed[name][reader.at]]
                keys = (key for key in spans if _argument(case, key, phase.family.variable))
                own = {key[0]: spans[key] for key in keys}
                for epoch in np.unique(slices.timeline.epochs[rows]):
                    at = rows[slices.timeline.epochs[rows] == epoch]
                    parents = _hidden_parents(gaussians, case, signals, epoch)
                    self._add(Line(number, replace(phase.family, cases=(case,)), own, parents), at)
        self.observed = (self.line_of >= 0) & slices.complete(name)

    def _add(self, line: Line, rows: Ints) -> None:
        self.line_of[rows], distribution = len(self.lines), line.scope.cases[0].distribution
        self.lines.append(line)
        for number, span in line.signals.items():
            if distribution.arguments[number].link is Link.IDENTITY and not line.scope.variable.discrete:
                y = self.rows.columns[self.name][0, rows, None]  # a location, of the value or of its log
                positive = FAMILIES[distribution.family].support is Support.POSITIVE
                self.start[rows, span] = np.log(np.where(y > 0, y, 1.0)) if positive else y
                self.unitless[rows, span] = False

    def split(self, rows: Ints, counted: Flags) -> Iterator[tuple[Line, Ints]]:
        """Yield each line with its places among some `rows`, as far as they are `counted`."""
        numbers = np.where(counted[rows], self.line_of[rows], -1)
        for number, line in enumerate(self.lines):
            if len(places := np.flatnonzero(numbers == number)):
                yield line, places

    def reader(self, line: Line, rows: Ints, draws: Floats) -> DrawnReader:
        """Return a reader of some rows with `draws` of the line's hidden parents, of shape (rows, parents, draws)."""
        drawn = {ref: draws[:, number].ravel() for number, ref in enumerate(line.parents)}
        return DrawnReader(self.rows, rows.repeat(draws.shape[-1]), drawn=drawn)

    def log_likelihoods(self, parameters: Parameters, rows: Ints, signals: Floats) -> Floats:
        """Return log p(y | signals), (rows, points), from signals (rows, signals, points). It is 0 in a gap."""
        logs = np.zeros((len(rows), signals.shape[-1]))
        for line, places in self.split(rows, self.observed):
            reader = Reader(self.rows, rows[places])
            logs[places] = np.fmax(self._logs(line, parameters, reader, signals[places].transpose(2, 0, 1)), -np.inf).T
        return logs

    def _logs(self, line: Line, parameters: Parameters, reader: Reader, signals: Floats) -> Floats:
        scope, (case,), states = line.scope, line.scope.cases, line.scope.states_in(reader)
        y, eta = reader.cells(Ref(self.name)), None
        if line.signals:
            softmax = case.distribution.link is Link.SOFTMAX
            predictors = {
                number: signals[..., span if softmax else span.start] for number, span in line.signals.items()
            }
            eta = case_eta(scope, case, parameters, states, reader, True, predictors)
        if not scope.variable.discrete:
            if eta is None:
                return log_likelihood(scope, parameters, states, reader)[None]
            return case_log_likelihood(case, eta, y[0], states)
        table = log_table(scope, parameters, states, reader)[None] if eta is None else case_log_table(case, eta)
        return np.take_along_axis(table, y[None, :, None], -1)[..., 0]


def _argument(case: Case, key: tuple[int, int], variable: Variable) -> Argument | None:
    """Return the case's argument of this number and size, if it has one that is a sum of terms."""
    for number, argument in enumerate(case.distribution.arguments):
        if argument.terms and key == (number, variable.size if argument.link is Link.SOFTMAX else 1):
            return argument
    return None


def _signals(network: Network, name: str, hidden: set[str]) -> dict[tuple[int, int], Variable]:
    """Return a variable for each argument that reads a hidden Gaussian, by its number and size."""
    variable, found = network.variables[name], {}
    for case in network.nodes[name]:
        for number, argument in enumerate(case.distribution.arguments):
            if any(term.parent and term.parent.name in hidden for term in argument.terms):
                components = variable.states if argument.link is Link.SOFTMAX else None
                key = number, len(components) if components else 1
                found[key] = Variable(f"signal {key} of {name}\n", components=components, dynamic=variable.dynamic)
    return found


def _signal_case(case: Case, key: tuple[int, int], variable: Variable) -> Case:
    argument = _argument(case, key, variable)
    return replace(
        case, distribution=Distribution.gaussian(argument.terms if argument else (), Argument(_NO_NOISE.name))
    )


def _hidden_parents(
    gaussians: GaussianSlice, case: Case, signals: Mapping[tuple[int, int], Variable], epoch: int
) -> dict[Ref, int]:
    slices = gaussians.slices
    phases = (slices.phases[signal.name][epoch] for signal in signals.values())
    slots = {ref: slot for phase in phases if phase for ref, slot in phase.slots.items()}
    return {r: gaussians.places[slots[r]] for r in term_columns(slices.network, case.distribution.terms) if r in slots}


def _obstacles(slices: TwoSlice, names: set[str], outputs: list[str]) -> Iterator[str]:
    """Yield the reasons why no single Gaussian approximates the posterior."""
    network, timeline = slices.timeline.network, slices.timeline
    for name, case in ((name, case) for name, cases in network.nodes.items() for case in cases):
        readers = slices.needed[name] & timeline.applying(name, case)
        for ref in value_refs(network, case):
            beside = slices.is_discrete(ref.name) and (name in names or ref.name in outputs)
            if beside and (timeline.read_by(ref, readers) & ~slices.complete(ref.name)).any():
                yield f"the discrete `{ref.name}` is not always observed either"
        if name in outputs:
            if name in slices.rows.likelihoods or not (network.variables[name].dynamic or slices.complete(name).all()):
                yield f"`{name}` is not observed either"
            if sum(size for _, size in _signals(network, name, names)) > _MOST_SIGNALS:
                yield f"`{name}` has more than {_MOST_SIGNALS} linear predictors"
            edged = case.distribution.family in _WITH_EDGES
            if edged and (readers & slices.complete(name) & _reads_gap(slices, case)).any():
                yield f"the likelihood of `{name}` is not smooth"


def _refuse(network: Network, rows: Rows, wanted: Mapping[str, Flags], obstacle: str) -> None:
    """Raise the exact engines' refusal, which names the row, and add why this method cannot help."""
    try:
        TwoSlice(network, rows, wanted)
    except NotExactInSeries as refusal:
        cause = replace(refusal.cause, hint=f"Laplace's method does not apply, since {obstacle}. {refusal.cause.hint}")
        raise NotExactInSeries(cause, refusal.row, rows.place(refusal.row), refusal.lag) from None


def _reads_gap(slices: TwoSlice, case: Case) -> Flags:
    """Return the rows in which the case reads a number that is not observed."""
    found, data = np.zeros(slices.rows.count, dtype=bool), slices.timeline.rows
    rows = np.flatnonzero(slices.timeline.steps >= (case.steps.start if case.steps else 1))
    for ref in term_columns(slices.network, case.distribution.terms):
        found[rows] |= np.isnan(Reader(data, rows).cells(ref)) if ref.name in data.columns else True
    return found
