"""Writes out `X[1] ~ stationary` as ordinary cases, whose parameters are derived from those of the `[t]` lines.

The variables that the lines link form one process, whose state is a *window* of its last few steps. The window's
stationary distribution is factorised by the chain rule: each first step is conditioned on all that comes before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product

import numpy as np

from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN, TABLE
from bndsl_compiler.ir.expressions import with_derived
from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.network import (
    Along,
    Argument,
    Case,
    Condition,
    Distribution,
    Entry,
    Expression,
    Network,
    Operation,
    Ref,
    Term,
    case_refs,
    input_refs,
    reads_step_number,
)
from bndsl_compiler.ir.parameters import Axis, Kind, Parameter, Parameters
from bndsl_grammar.diagnostics import Error, error
from bndsl_grammar.spans import Span

Starts = Mapping[str, tuple[range, Span | None]]
States = Mapping[Ref, int]
Regressor = tuple[Ref | None, Expression | None]  # the parent and the factor of a term that is constant in time

_MOST_STATES = 64  # of a window, and of the static variables that a process reads
_OTHERWISE = "Give the first steps a distribution of their own, or condition on them with `input`."


def with_stationary(network: Network, values: Parameters, starts: Starts) -> tuple[Network, Parameters]:
    """Give the variables in `starts` their stationary distribution at those steps, in place of any case there."""
    if not starts:
        return network, values
    nodes = dict(network.nodes)
    for name, (steps, span) in starts.items():
        if steps.start != 1:
            raise error("only the first steps can be `stationary`", span, f"Write `{name}[1] ~ stationary`.")
        nodes[name] = tuple(case for case in nodes[name] if case.steps != steps)
    network, parameters = replace(network, nodes=dict(nodes)), dict(network.parameters)
    for names in _processes(network, starts):
        kind = _Chain if network.variables[names[0]].discrete else _Gaussians
        for name, case in kind(network, values, names, starts, parameters).cases():
            nodes[name] = (*(old for old in nodes[name] if old.steps), case, *_lines(network, name))
    network, values = replace(network, nodes=nodes, parameters=parameters), with_derived(parameters, values)
    require_stationary(network, values)
    return network, values


def require_stationary(network: Network, values: Parameters) -> None:
    """Refuse values under which a process has no stationary distribution, or several. Unset values pass."""
    for parameter in network.parameters.values():
        match parameter.formula:
            case Operation("lyapunov", (Entry(name), _)) if np.isfinite(values[name]).all():
                if (radius := np.abs(np.linalg.eigvals(values[name])).max()) > 1 - 1e-12:
                    message = f"there is no stationary distribution, since the lags have a root of size {radius:.4g}"
                    raise error(message, parameter.span, f"Every root must be below 1 in size. {_OTHERWISE}")
            case Operation("abs", (Operation("solve", (Entry(name), _)),)) if np.isfinite(values[name]).all():
                if np.linalg.matrix_rank(values[name]) < len(values[name]):
                    message = "there are several stationary distributions, since some states never reach the others"
                    raise error(message, parameter.span, _OTHERWISE)


def _lines(network: Network, name: str) -> list[Case]:
    return [case for case in network.nodes.get(name, ()) if case.steps is None]


def _reads(network: Network, name: str) -> list[Ref]:
    return [ref for case in _lines(network, name) for ref in case_refs(case)]


def _reach(network: Network, name: str) -> int:
    return max((ref.lag for ref in _reads(network, name)), default=0)


def _processes(network: Network, starts: Starts) -> list[list[str]]:
    """Group the variables that need a start with their ancestors in time, parents first."""
    links: list[tuple[str, str]] = []
    for name, (_, span) in starts.items():
        if not _lines(network, name):
            raise error(f"`stationary` needs a line for `{name}[t]`", span)
        found = [name] * bool(_reach(network, name))
        for member in found:
            if problem := _problem(network, member, network.variables[name].discrete):
                raise error(f"`{name}` cannot start `stationary`, since {problem}", span, _OTHERWISE)
            links.append((name, member))
            parents = (ref.name for ref in _reads(network, member) if network.variables[ref.name].dynamic)
            found += [parent for parent in dict.fromkeys(parents) if parent not in found]
    members = {member for _, member in links}
    return connected_components([name for name in network.nodes if name in members], links)


def _problem(network: Network, name: str, discrete: bool) -> str:
    """Return why a variable cannot be part of a stationary process, if there is a reason."""
    variable, lines = network.variables[name], _lines(network, name)
    if not lines:
        return "it varies with a cycle" if variable.period else f"it varies with the input `{name}`"
    if variable.discrete != discrete:
        return f"it depends on `{name}`, which is {variable.described} and changes from step to step"
    if any(case.distribution.role is not (TABLE if discrete else LINEAR_GAUSSIAN) for case in lines):
        return f"`{name}` is neither a table nor a linear Gaussian, so no closed form exists"
    if any(case.steps and case.steps.start <= max(1, _reach(network, name)) for case in network.nodes[name]):
        return f"`{name}` has first steps that are not stationary"
    if any(ref.step for ref in _reads(network, name)):
        return f"`{name}[t]` reads a fixed step"
    if any(reads_step_number(factor) for case in lines for factor in case.distribution.factors):
        return f"`{name}[t]` varies with `t`"
    return ""


def _apply(operator: str, *operands: Expression) -> Expression:
    return reduce(lambda left, right: Operation(operator, (left, right)), operands)


def _times(*factors: Expression | None) -> Expression:
    kept = [factor for factor in factors if factor is not None and factor != 1]
    return 0.0 if 0 in kept else _apply("*", *kept) if kept else 1.0


def _plus(*summands: Expression) -> Expression:
    kept = [summand for summand in summands if summand != 0]
    return _apply("+", *kept) if kept else 0.0


def _list(items: Iterable[Expression]) -> Expression:
    return Operation("list", tuple(items))


def _matrix(rows: Iterable[Iterable[Expression]]) -> Expression:
    return _list(map(_list, rows))


def _transposed(matrix: Expression) -> Expression:
    return Operation("transpose", (matrix,))


def _zeros(rows: int, columns: int) -> list[list[Expression]]:
    return [[0.0] * columns for _ in range(rows)]


class _Process:
    """The variables of one process. Its `window` lists them step by step, parents first; the last step has lag 0."""

    def __init__(
        self, network: Network, values: Parameters, names: list[str], starts: Starts, parameters: dict[str, Parameter]
    ) -> None:
        self.network, self.values, self.names, self.parameters = network, values, names, parameters
        self.spans = {name: starts[name][1] for name in names if name in starts}
        self.span, self.length = next(iter(self.spans.values())), max(_reach(network, name) for name in names)
        self.window = [Ref(name, lag) for lag in reversed(range(self.length)) for name in names]

    def cases(self) -> Iterator[tuple[str, Case]]:
        """Yield the first steps' cases, apart for each combination of the static discrete variables that are read."""
        reads = (ref for name in self.names for ref in _reads(self.network, name) if ref.name not in self.names)
        static = [ref for ref in dict.fromkeys(reads) if self.network.variables[ref.name].discrete]
        combinations = self.combinations(static)
        for states in combinations:
            guard = tuple(Condition(ref, (state,)) for ref, state in states.items() if states is not combinations[-1])
            for ref, distribution in self.conditionals(states):
                step = self.length - ref.lag
                yield ref.name, Case(distribution, guard, range(step, step + 1), self.spans[ref.name])

    def conditionals(self, static: States) -> Iterator[tuple[Ref, Distribution]]:
        """Yield the distribution of each first step, given the window before it."""
        raise NotImplementedError

    def is_first(self, ref: Ref) -> bool:
        """Whether the `[t]` line would reach back before step 1 at this place in the window."""
        return ref.name in self.spans and self.length - ref.lag <= _reach(self.network, ref.name)

    def size(self, ref: Ref) -> int:
        return self.network.variables[ref.name].size

    def combinations(self, refs: Sequence[Ref]) -> list[dict[Ref, int]]:
        if (count := math.prod(map(self.size, refs))) > _MOST_STATES:
            raise self.refusal(f"it has {count:,} combinations of states, and the limit is {_MOST_STATES}")
        return [dict(zip(refs, states, strict=True)) for states in product(*(range(self.size(ref)) for ref in refs))]

    def line(self, name: str, states: States) -> Distribution:
        holding = (case for case in _lines(self.network, name) if all(states[c.ref] in c.states for c in case.guard))
        return next(holding).distribution

    def axes(self, *refs: Ref) -> tuple[Axis, ...]:
        variables = (self.network.variables[ref.name] for ref in refs)
        return tuple(Axis(own.name, labels) for own in variables if (labels := own.states or own.components))

    def derived(
        self, formula: Expression, own: Sequence[Axis | int], kind: Kind = Kind.COEFFICIENT, by: tuple[Axis, ...] = ()
    ) -> Entry:
        """Add an anonymous parameter. An axis that belongs to no variable is given by its length."""
        name = f"{self.names[0]}#stationary{len(self.parameters)}"
        axes = tuple(a if isinstance(a, Axis) else Axis(self.names[0], tuple(map(str, range(1, a + 1)))) for a in own)
        fixed = np.zeros([len(axis.labels) for axis in by + axes], dtype=bool)
        self.parameters[name] = Parameter(name, kind, by, axes, fixed, literal=True, formula=formula, span=self.span)
        return Entry(name)

    def refusal(self, problem: str) -> Error:
        return error(f"`{next(iter(self.spans))}` cannot start `stationary`, since {problem}", self.span, _OTHERWISE)


class _Chain(_Process):
    """A Markov chain. Its stationary distribution solves π·(I - T + 1·1ᵀ) = 1ᵀ (Resnick, 1992)."""

    def conditionals(self, static: States) -> Iterator[tuple[Ref, Distribution]]:
        count = math.prod(map(self.size, self.window))
        system = _apply("-", _matrix((np.eye(count) + 1).tolist()), _transposed(self._transitions(static)))
        solution = _apply("solve", self.derived(system, (count, count)), _list([1.0] * count))
        formula = Operation("abs", (solution,))  # a transient state's 0 may be rounded to either side
        joint = self.derived(formula, self.axes(*self.window[:1]) if len(self.window) == 1 else (count,))
        for place, ref in enumerate(self.window):
            if self.is_first(ref):
                earlier = self.window[:place]
                table = self._marginal(joint, place + 1, place)
                if earlier:
                    table = _apply("/", table, self._marginal(joint, place, place))
                parameter = self.derived(table, self.axes(ref), Kind.PROBABILITIES, self.axes(*earlier)).parameter
                yield ref, Distribution.categorical(parameter, tuple(Ref(e.name, e.lag - ref.lag) for e in earlier))

    def _marginal(self, joint: Entry, places: int, indexes: int) -> Expression:
        """Sum out all but the first places of the window, and index the result by the first of those."""
        if len(self.window) == 1:
            return joint
        kept, rest = (math.prod(map(self.size, part)) for part in (self.window[:places], self.window[places:]))
        # The least float gives a uniform row in place of 0/0, where the earlier states cannot occur.
        positive = _plus(joint, float(np.finfo(float).tiny) * bool(indexes))
        summed = _apply("@", self.derived(positive, (kept, rest)), _list([1.0] * rest))
        return Entry(
            self.derived(summed, self.axes(*self.window[:places])).parameter, tuple(map(Along, range(indexes)))
        )

    def _transitions(self, static: States) -> Expression:
        """Return the probability of each window (the column) given the one before it (the row)."""
        (name, *others), (line, *more) = self.names, _lines(self.network, self.names[0])
        table = line.distribution.table
        if not (others or more) and line.distribution.family == "Cat" and table.indexes == (Ref(name, 1),):
            return Entry(table.parameter)
        windows = self.combinations(self.window)
        befores = [{Ref(ref.name, ref.lag + 1): state for ref, state in window.items()} for window in windows]
        return _matrix([self._transition({**static, **before}, after) for after in windows] for before in befores)

    def _transition(self, before: States, after: States) -> Expression:
        if any(before.get(ref, state) != state for ref, state in after.items()):
            return 0.0
        return _times(*(self._probability(name, {**before, **after}) for name in self.names))

    def _probability(self, name: str, states: States) -> Expression:
        line, state = self.line(name, states), states[Ref(name)]
        entry = Entry(line.table.parameter, tuple(states[ref] for ref in line.table.indexes))
        if line.family == "Cat":
            return replace(entry, index=(*entry.index, state))
        return entry if state == line.success else _apply("-", 1.0, entry)


class _Gaussians(_Process):
    """A vector autoregression in companion form: K·window[t] = F·window[t-1] + C·regressors + noise.

    With A = K⁻¹·F, the stationary covariance solves the Lyapunov equation P = A·P·Aᵀ + K⁻¹·Q·K⁻ᵀ (Hamilton, 1994).
    """

    def conditionals(self, static: States) -> Iterator[tuple[Ref, Distribution]]:
        slots = [slot for ref in self.window for slot in self._components(ref)]
        lines, n = {name: self.line(name, static) for name in self.names}, len(slots)
        identity = self.derived(_matrix(np.eye(n).tolist()), (n, n))
        cov, means = self._moments(slots, lines, static)

        def picked(*refs: Ref) -> Expression:
            return _list(replace(identity, index=(slots.index(s),)) for ref in refs for s in self._components(ref))

        earlier: list[Ref] = []
        for ref in self.window:
            if self.is_first(ref):
                residual = picked(ref)  # the combination of the window that is left after the regression
                if earlier:
                    cross = _apply("@", picked(*earlier), cov)
                    weights = _apply("solve", _apply("@", cross, _transposed(picked(*earlier))), cross)
                    residual = _apply("-", residual, _apply("@", residual, _transposed(weights), picked(*earlier)))
                residual = self.derived(residual, (self.size(ref), n))
                terms = [
                    Term(1.0, self.derived(_apply("@", residual, mean), self.axes(ref)).parameter, (), parent, factor)
                    for (parent, factor), mean in means.items()
                ]
                for parent in earlier:
                    weight = self.derived(_apply("@", residual, _transposed(picked(parent))), self.axes(ref, parent))
                    terms.append(Term(-1.0, weight.parameter, parent=Ref(parent.name, parent.lag - ref.lag)))
                left = _apply("@", residual, cov, _transposed(residual))
                left = Operation("abs", (left,)) if self.size(ref) == 1 else _times(0.5, _plus(left, _transposed(left)))
                variance = self.derived(left, self.axes(ref, ref), Kind.VARIANCE)
                yield ref, Distribution.gaussian(tuple(terms), Argument(variance.parameter))
            if self.is_first(ref) or not self._is_noiseless(lines[ref.name].noise):  # else it adds nothing new
                earlier.append(ref)

    def _moments(
        self, slots: list[Ref], lines: Mapping[str, Distribution], static: States
    ) -> tuple[Entry, dict[Regressor, Entry]]:
        """Return the window's stationary covariance, and the weight of each regressor in its mean."""
        n = len(slots)
        within, lagged, noise = _zeros(n, n), _zeros(n, n), _zeros(n, n)
        constants: dict[Regressor, list[Expression]] = {}
        for row, slot in enumerate(slots):
            within[row][row] = 1.0
            if slot.lag:
                lagged[row][slots.index(replace(slot, lag=slot.lag - 1))] = 1.0
                continue
            line = lines[slot.name]
            for other in self._components(Ref(slot.name)):
                noise[row][slots.index(other)] = self._covariance(line.noise, slot, other, static)
            for term in line.terms:
                for parent, weight in self._weights(term, slot, static):
                    if not parent or parent.name not in self.names:
                        column = constants.setdefault((parent, term.factor), [0.0] * n)
                        column[row] = _plus(column[row], weight)
                        continue
                    weight = _times(weight, self._constant(term.factor), 1.0 if parent.lag else -1.0)
                    cells = (lagged if parent.lag else within)[row]
                    place = slots.index(replace(parent, lag=max(parent.lag - 1, 0)))
                    cells[place] = _plus(cells[place], weight)
        K, F = (self.derived(_matrix(rows), (n, n)) for rows in (within, lagged))
        solve = partial(_apply, "solve", K)
        equation = _apply("lyapunov", self.derived(solve(F), (n, n)), solve(_transposed(solve(_matrix(noise)))))
        means = {key: _apply("solve", _apply("-", K, F), _list(column)) for key, column in constants.items()}
        return self.derived(equation, (n, n)), {key: self.derived(mean, (n,)) for key, mean in means.items()}

    def _components(self, ref: Ref) -> list[Ref]:
        return [ref] if ref.component is not None else [replace(ref, component=i) for i in range(self.size(ref))]

    def _weights(self, term: Term, slot: Ref, static: States) -> Iterator[tuple[Ref | None, Expression]]:
        """Yield the weight of each component of the term's parent in one component of the node, without the factor."""
        parents: Sequence[Ref | None] = self._components(term.parent) if term.parent else [None]
        row = slot.component or 0
        for column, parent in enumerate(parents):
            weight: Expression = float(len(parents) != self.size(slot) or row == column)
            if term.coefficient:
                own = self.parameters[term.coefficient].shape[len(term.indexes) :]
                cell = map(int, np.unravel_index(row * len(parents) + column, own))
                weight = Entry(term.coefficient, (*(static[ref] for ref in term.indexes), *cell))
            yield parent, _times(term.scale, weight)

    def _covariance(self, noise: Argument, one: Ref, other: Ref, static: States) -> Expression:
        parameter, cell = self.parameters[noise.parameter], (one.component or 0, other.component or 0)
        rank = len(parameter.shape) - len(noise.indexes)
        entry = Entry(noise.parameter, (*(static[ref] for ref in noise.indexes), *cell[:rank]))
        squared = entry if parameter.kind is Kind.STD else None
        return _times(noise.scale, self._constant(noise.factor), entry, squared, float(rank == 2 or one == other))

    def _constant(self, factor: Expression | None) -> Expression | None:
        if factor is not None and (ref := next(input_refs(factor), None)):
            raise self.refusal(f"a variance or the weight of a lag varies with the input `{ref.name}`")
        return factor

    def _is_noiseless(self, noise: Argument) -> bool:
        parameter = self.parameters[noise.parameter]
        return not (parameter.any_free or parameter.formula is not None or self.values[noise.parameter].any())
