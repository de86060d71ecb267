"""Blocks that show a verdict: its status, what it leaves unchecked, and the table of all its estimates."""

from __future__ import annotations

from collections.abc import Sequence

from bndsl.render.blocks import Block, Grid, Text, notes, without_repeats
from bndsl.render.numbers import number
from bndsl.verification.record import Estimate, Status, UncheckedPart, Verdict
from bndsl_grammar.diagnostics import listing

_MAX_ROWS = 40
_MARKS = {Status.AGREE: "✓", Status.PARTIAL: "~", Status.INCONCLUSIVE: "?", Status.DISAGREE: "✗"}

_Entries = list[tuple[tuple[str, str], Estimate]]


def status_text(status: Status | None, reason: str) -> Text:
    return Text(f"{_MARKS[status]} {status}: {reason}", status.value) if status else Text(reason, "quiet")


def verdict_blocks(verdict: Verdict) -> list[Block]:
    """Return the lines that follow a step's answer."""
    unchecked = _unchecked_lines(verdict.unchecked) if verdict.status is Status.PARTIAL else []
    if verdict.status is None and verdict.unchecked:
        unchecked = [Text(f"Unchecked: {listing((part.path for part in verdict.unchecked), most=4)}.", "partial")]
    return [*notes(verdict.notes), status_text(verdict.status, verdict.reason), *unchecked]


def _unchecked_lines(parts: Sequence[UncheckedPart]) -> list[Block]:
    paths: dict[str, list[str]] = {}
    for part in parts:
        paths.setdefault(part.reason, []).append(part.path)
    return [Text(f"Unchecked: {listing(paths[reason], most=4)}, since {reason}.", "partial") for reason in paths]


def comparison_blocks(verdict: Verdict) -> list[Block]:
    """Return a table of the estimates beside the exact numbers that they check."""
    entries = list(verdict.estimates.items())
    return _table(entries, "exact", "MCMC" if any(estimate.se for _, estimate in entries) else "NumPyro")


def given_blocks(verdict: Verdict) -> list[Block]:
    """Return a table of a saved result's numbers beside those that decided: the sums, or else the estimates."""
    given = [(key, estimate) for key, estimate in verdict.estimates.items() if estimate.exact is not None]
    entries = [(key, e if e.summed is None else Estimate(e.summed, 0, e.exact, e.tolerance)) for key, e in given]
    return _table(entries, "given", "NumPyro")


def _table(entries: _Entries, checked: str, checking: str) -> list[Block]:
    shown = _furthest_apart(entries)
    rows = [_row(key, estimate) for key, estimate in shown]
    titles = ("", "", checked, checking, "± se", "R-hat")
    header = [title if any(row[i] for row in rows) else "" for i, title in enumerate(titles)]
    more = [f"These are the {len(shown)} furthest apart, of {len(entries):,}."] if len(shown) < len(entries) else []
    return [Grid("llrrrr", header, without_repeats(rows)), *notes(more)] if rows else []


def _furthest_apart(entries: _Entries) -> _Entries:
    def distance(position: int) -> float:
        estimate = entries[position][1]
        if estimate.exact is None or estimate.value is None:
            return 0.0
        return abs(estimate.value - estimate.exact) / (estimate.tolerance or estimate.se or 1.0)

    furthest = sorted(range(len(entries)), key=distance, reverse=True)[:_MAX_ROWS]
    return [entries[position] for position in sorted(furthest)]


def _row(key: tuple[str, str], estimate: Estimate) -> list[str]:
    se = estimate.se if (estimate.se or 0) > 1e-12 * abs(estimate.value or 0) else 0  # less is rounding error
    figures = ["" if value is None else number(value, 10 * se) for value in (estimate.exact, estimate.value)]
    return [*key, *figures, number(se, digits=2) if se else "", f"{estimate.rhat:.2f}" if estimate.rhat else ""]
