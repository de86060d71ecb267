"""Exact inference in a dynamic network whose interface is discrete or empty, by reducing it to an HMM.

The factors of a step are shared out among a few transition tables and one emission table. Each table comes from a
junction tree that sums out the variables which no other step reads. Forward-backward then gives the posterior of each
table's scope, and the same trees distribute it to the factors.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bndsl_compiler.exact.dynamic.beliefs import (
    Listener,
    Outcome,
    Penalties,
    Request,
    require_possible,
)
from bndsl_compiler.exact.dynamic.factors import (
    EvidenceFactor,
    GaussianFactor,
    NodeFactor,
    StepFactor,
    TableColumns,
    columns_of,
)
from bndsl_compiler.exact.dynamic.frontier import Sizes, Slots, cells, plan_frontier
from bndsl_compiler.exact.dynamic.hmm import HMM, ForwardBackward, Viterbi
from bndsl_compiler.exact.dynamic.parts import Part, handed_on, linked, slot_states
from bndsl_compiler.exact.dynamic.two_slice import TwoSlice, count_of, pieces, take_rows
from bndsl_compiler.exact.precision import keys_of, perturbed
from bndsl_compiler.exact.static.junction_tree import Scope, plan_tree
from bndsl_compiler.exact.static.propagation import Collected, LogTable, collect_to_kept
from bndsl_compiler.ir.graph import connected_components
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Floats, Ints, Parameters
from bndsl_compiler.ir.progress import report_progress
from bndsl_grammar.diagnostics import listing

# A long series is cut into pieces, so that the tables of a piece stay in the processor's cache.
_PIECE_CELLS = 2**20
_LEAST_PIECE = 2**10  # steps
_MOST_PIECE = 2**17
_FAR = -1e3  # a factor's largest log density, below which it is kept apart from the other factors


@dataclass(frozen=True, slots=True, eq=False)
class _Evaluated:
    """A `_Product` on one piece of the series."""

    collected: Collected | None  # None where the product is one factor
    columns: TableColumns
    moments: dict[StepFactor, tuple[Floats, ...]]  # as from `StepFactor.evaluate`


class _Product:
    """One table of the HMM: the product of some factors, with all but the `kept` slots summed out or maximised."""

    def __init__(
        self, factors: Sequence[StepFactor], kept: Slots, sizes: Sizes, decoded: Collection[str], rows: int
    ) -> None:
        self.factors, self.wanted = factors, [factor for factor in factors if factor.wanted]
        self.maximised = {slot.name for f in factors for slot in f.scope if slot.name in decoded and slot not in kept}
        scopes = [factor.scope for factor in factors if factor.informative]
        self.tree, self.cells = None, cells(kept, sizes)  # one factor over the kept slots needs no tree
        if scopes != [kept] or any(factor.scope != kept for factor in self.wanted):
            wanted = list(dict.fromkeys(_names(factor.scope) for factor in self.wanted))
            named = dict(zip(_names(tuple(sizes)), sizes.values(), strict=True))
            self.tree = plan_tree(list(map(_names, scopes)), named, wanted, self.maximised, rows, _names(kept))
            self.cells = self.tree.cells
        self.row_cells = self.cells - (0 if any(factor.by_row for factor in factors) else cells(kept, sizes))

    def evaluate(
        self,
        parameters: Parameters,
        penalties: Penalties,
        columns: TableColumns,
        trial: int,
        levels: dict[StepFactor, Floats],
    ) -> tuple[LogTable, _Evaluated]:
        """Return the table. The level that is taken out of a far factor is written to `levels`, for each row."""
        tables, moments = [], {}
        for factor in self.factors:
            table, moments[factor] = factor.evaluate(parameters, penalties, columns)
            if factor.marks is None and (level := _level(table.values)) is not None:  # a lookup is never far
                if factor not in levels:
                    levels[factor] = np.zeros(factor.slices.rows.count)
                levels[factor][columns.at] = take_rows(level, columns.of_row)
                table = table._replace(values=table.values - level)
            if factor.informative:
                tables.append(table)
        if self.tree is None:
            collected, (logs, densities) = None, tables[0]
        else:
            collected = collect_to_kept(self.tree, tables, self.maximised)
            logs, densities = collected.log_total, collected.densities
            collected = replace(collected, log_total=np.zeros(0), densities=None)
        if logs.shape != (shape := (*logs.shape[:-1], count_of(columns.examples))):
            logs = np.broadcast_to(logs, shape)
        if trial:  # each cell moves apart, since a large log in it rounds away any small one that is added
            logs = perturbed(logs, trial, keys_of(np.arange(logs[..., 0].size).reshape(*shape[:-1], 1)))
        return LogTable(logs, densities), _Evaluated(collected, columns, moments)

    def report(self, evaluated: _Evaluated, posterior: Floats, listener: Listener) -> None:
        """From the posterior of the kept slots, tell the listener that of each wanted factor."""
        beliefs = evaluated.collected.distribute(posterior)[0] if evaluated.collected else {}
        for factor in self.wanted:
            own = beliefs[_names(factor.scope)] if beliefs else posterior
            listener(factor.belief(evaluated.columns, own, evaluated.moments[factor]))


class Chain:
    """The engine for one independent part of a series. `decode` maximises over the `decoded` variables."""

    def __init__(self, slices: TwoSlice, part: Part, request: Request, decoded: Collection[str] = ()) -> None:
        self.slices, self.request, self._decoded = slices, request, decoded
        self.before, self.after = part.discrete, handed_on(part.discrete)
        count, gaussians = slices.rows.count, [name for name in part.names if slices.is_gaussian(name)]
        subject = f"following {listing(part.choices or part.names)} through {count:,} steps"
        hint = "Fewer hidden variables in a step, fewer states or shorter lags would take less."
        require_memory(64.0 * part.states, subject, hint=hint)
        factors: list[StepFactor] = [
            *(NodeFactor(slices, name, request) for name in part.names if not slices.is_gaussian(name)),
            *(EvidenceFactor(slices, name, request) for name in part.choices),
            *(GaussianFactor(slices, own, request) for own in linked(slices.structure, gaussians, set(gaussians))),
        ]
        factors = [factor for factor in factors if factor.informative or factor.wanted]
        sizes = {slot: slices.size(slot) for slot in (*self.before, *map(Ref, part.choices))}
        groups, boundaries = _joined_within_step(factors, {*self.before, *self.after})
        self.frontier = plan_frontier(boundaries, self.before, self.after, sizes)
        shares = [(transition.members, transition.scope) for transition in self.frontier.transitions]
        taken = {number for members, _ in shares for number in members}
        shares.append(([number for number in range(len(groups)) if number not in taken], self.after))
        self.products = [
            _Product([factor for number in members for factor in groups[number]], scope, sizes, decoded, count)
            for members, scope in shares
        ]
        self._factors, self._wanted = factors, any(factor.wanted for factor in factors)
        length, self.size = self._piece_length(whole=self._wanted or bool(decoded))
        require_memory(self.size, subject, hint=hint)
        columns = [[columns_of(product.factors, at) for product in self.products] for at in pieces(0, count, length)]
        self.pieces = [(own, self.frontier.places([each.numbers for each in own])) for own in columns]

    def run(self, parameters: Parameters, penalties: Penalties, listener: Listener) -> Outcome:
        rows, start, kept = self.slices.rows, None, []
        logliks, levels = np.empty(rows.count), dict[StepFactor, Floats]()
        for at, model, evaluated in self._models(parameters, penalties, levels):
            passes = None
            if self.before:
                passes = ForwardBackward(model, start, only_last=True)
                logliks[at], start = passes.logliks, passes.filtered(count_of(at)) if at.stop < rows.count else None
            else:
                logliks[at] = take_rows(model.tables[0].values, evaluated[0].columns.of_row)
            require_possible(sum((level[at] for level in levels.values()), logliks[at]), rows, at.start)
            if self._wanted:
                kept.append((at, passes, evaluated))
        last = None
        while kept:
            at, passes, evaluated = kept.pop()
            report_progress("smoothing", 1 - at.stop / rows.count)
            weights = None if rows.weights is None else rows.weights[at]
            if passes:
                posteriors, last = passes.backward(weights, last, self.request.smooth)
            else:
                posteriors = [np.bincount(evaluated[0].columns.numbers, weights).astype(float)]
            for product, own, posterior in zip(self.products, evaluated, posteriors, strict=True):
                if product.wanted:
                    product.report(own, posterior, listener)
        parts = [logliks, *(levels[factor] for factor in self._factors if factor in levels)]
        return Outcome(sum(parts[1:], logliks), parts=parts)

    @np.errstate(all="ignore")
    def decode(self, parameters: Parameters) -> tuple[dict[str, Ints], float]:
        """Return the `decoded` variables along the best path of them and the interface, and log p(path, data)."""
        start, kept, levels, log_joint = None, [], dict[StepFactor, Floats](), 0.0
        for at, model, evaluated in self._models(parameters, {}, levels):
            search = Viterbi(model, start) if self.before else None
            if search:
                start, log_joint = search.scores, log_joint + search.log_joint
            else:
                log_joint += model.tables[0].values.take(evaluated[0].columns.numbers).sum()
            kept.append((at, search, evaluated))
        found, last = list[dict[str, Ints]](), None
        for at, search, evaluated in reversed(kept):
            path = search.path(last) if search else np.zeros(count_of(at) + 1, dtype=int)
            slots = slot_states(self.slices, self.before, path[:-1]) | slot_states(self.slices, self.after, path[1:])
            states, last = dict(zip(_names(tuple(slots)), slots.values(), strict=True)), int(path[0])
            for product, own in zip(self.products, evaluated, strict=True):
                if own.collected and product.maximised:
                    states = own.collected.best(own.columns.numbers, states)
            found.append(states)
        whole = {name: np.concatenate([states[name] for states in reversed(found)]) for name in self._decoded}
        return whole, log_joint + sum(level.sum() for level in levels.values())

    def _models(
        self, parameters: Parameters, penalties: Penalties, levels: dict[StepFactor, Floats]
    ) -> Iterator[tuple[slice, HMM, list[_Evaluated]]]:
        for columns, places in self.pieces:
            at = columns[0].at
            report_progress("filtering", at.start / self.slices.rows.count)
            found = [
                product.evaluate(parameters, penalties, own, self.request.trial, levels)
                for product, own in zip(self.products, columns, strict=True)
            ]
            model = HMM(self.frontier, places, [table for table, _ in found], [own.of_row for own in columns])
            yield at, model, [own for _, own in found]

    def _piece_length(self, whole: bool) -> tuple[int, float]:
        """Return the steps in a piece, and the bytes of a run. A backward pass keeps the `whole` series in memory."""
        count, messages = self.slices.rows.count, len(self.frontier.schedule.sources)
        tables = sum(product.row_cells for product in self.products)
        row_cells = max(tables, messages, *(factor.row_cells for factor in self._factors))
        length = min(_MOST_PIECE, max(_PIECE_CELLS // row_cells, min(_LEAST_PIECE, 16 * _PIECE_CELLS // row_cells), 1))
        kept = count if whole else min(count, length)
        largest = max(product.cells for product in self.products)
        size = 8.0 * (4 * largest + kept * (messages + row_cells) + 4 * min(count, length) * row_cells)
        return length + length // 4, size  # a few steps more make no second piece


def _joined_within_step(
    factors: Sequence[StepFactor], interface: set[Ref]
) -> tuple[list[list[StepFactor]], list[Slots]]:
    """Group the factors that share a slot outside the interface. Also return the interface slots of each group."""
    holders: dict[Ref, int] = {}
    links = [
        (number, holders.setdefault(slot, number))
        for number, factor in enumerate(factors)
        for slot in factor.scope
        if slot not in interface
    ]
    groups = [[factors[number] for number in group] for group in connected_components(range(len(factors)), links)]
    return groups, [tuple(dict.fromkeys(s for f in group for s in f.scope if s in interface)) for group in groups]


def _names(slots: Slots) -> Scope:
    return tuple([f"{slot.name}[t-{slot.lag}]" if slot.lag else slot.name for slot in slots])


def _level(logs: Floats) -> Floats | None:
    """Return the largest log of each column where it is so far below zero that it would round other factors away."""
    logs = logs.reshape(-1, logs.shape[-1])
    if logs[0].min() >= _FAR or not (peaks := logs.max(axis=0)).min() < _FAR:  # the first test is the quicker
        return None
    levels = np.where((peaks < _FAR) & (peaks > -np.inf), peaks, 0.0)
    return levels if levels.any() else None
