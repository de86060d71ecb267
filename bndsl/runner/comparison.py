"""Tables that compare the exact answers with the sampler's estimates."""

from __future__ import annotations

from bndsl.render.blocks import Bar, Block, Cell, Grid, Text, notes, without_repeats
from bndsl.render.numbers import number, probability
from bndsl.verification.record import Estimate, Status, Verdict
from bndsl_grammar.diagnostics import counted

_MAX_ROWS = 40
_MARKS = {Status.AGREE: "✓", Status.PARTIAL: "~", Status.INCONCLUSIVE: "?", Status.DISAGREE: "✗"}
# Any other quantity is a probability.
_NUMBERS = ("mean", "sd", "variance", "covariance", "log ", "total", "2.5%", "97.5%")
_INTERVAL = ("2.5%", "97.5%")

_Entries = list[tuple[tuple[str, str], Estimate]]


def comparison_blocks(verdict: Verdict) -> list[Block]:
    blocks: list[Block] = []
    subjects = {subject for subject, _ in verdict.estimates}
    if subjects and all((subject, _INTERVAL[0]) in verdict.estimates for subject in subjects):
        blocks += _posterior_blocks(verdict)
    elif subjects:
        blocks += _estimate_blocks(list(verdict.estimates.items()))
    return [*blocks, *notes(verdict.notes), status_text(verdict.status, verdict.reason)]


def status_text(status: Status | None, reason: str) -> Text:
    return Text(f"{_MARKS[status]} {status}: {reason}", status.value) if status else Text(reason, "quiet")


def _estimate_blocks(entries: _Entries) -> list[Block]:
    compared = any(estimate.exact is not None for _, estimate in entries)
    shown = _furthest_apart(entries) if compared else entries
    rows = [_estimate_row(key, estimate) for key, estimate in shown]
    sampled = any(estimate.se for _, estimate in entries)
    titles = ("", "", "exact", "MCMC" if sampled else "NumPyro", "± se", "R-hat", "")
    header = [title if any(row[i] for row in rows) else "" for i, title in enumerate(titles)]
    grid = Grid("llrrrrl", header, without_repeats(rows))
    if len(shown) == len(entries):
        return [grid]
    return [grid, *notes([f"These are the {len(shown)} furthest apart, of {len(entries):,}. `--json` has them all."])]


def _furthest_apart(entries: _Entries) -> _Entries:
    def distance(position: int) -> float:
        estimate = entries[position][1]
        if estimate.exact is None:
            return 0.0
        return abs(estimate.value - estimate.exact) / (estimate.tolerance or estimate.se or 1.0)

    return [entries[position] for position in sorted(sorted(range(len(entries)), key=distance)[-_MAX_ROWS:])]


def _estimate_row(key: tuple[str, str], estimate: Estimate) -> list[Cell]:
    is_probability = not key[1].startswith(_NUMBERS)

    def text(value: float | None) -> str:
        if value is None:
            return ""
        return probability(value) if is_probability else number(value, 10 * estimate.se)

    rhat = "" if estimate.rhat is None else f"{estimate.rhat:.2f}"
    bar = Bar(min(max(estimate.value, 0), 1)) if is_probability else ""
    se = number(estimate.se, digits=2) if estimate.se else ""
    return [*key, text(estimate.exact), text(estimate.value), se, rhat, bar]


def _posterior_blocks(verdict: Verdict) -> list[Block]:
    subjects = list(dict.fromkeys(subject for subject, _ in verdict.estimates))
    rows = [_posterior_row(verdict, subject) for subject in subjects[:_MAX_ROWS]]
    by = "approximate" if "approximate" in verdict.json.get("posterior", ()) else "MCMC"
    titles = ("posterior of", "exact mean", f"{by} mean", "exact sd", f"{by} sd", "2.5%", "97.5%", "R-hat")
    header = [title if any(row[i] for row in rows) else "" for i, title in enumerate(titles)]
    more = len(subjects) - len(rows)
    return [Grid("lrrrrrrr", header, rows), *notes([f"`--json` has {counted(more, 'more row')}."] if more else [])]


def _posterior_row(verdict: Verdict, subject: str) -> list[str]:
    mean, sd, lower, upper = (verdict.estimates.get((subject, quantity)) for quantity in ("mean", "sd", *_INTERVAL))
    places: list[float | None] = []
    for estimate in (mean, sd):
        places += [estimate.exact, estimate.value] if estimate else [None, None]
    places += [end.value if end else None for end in (lower, upper)]
    cells = ["" if value is None else number(value, sd.value if sd else 0, digits=4) for value in places]
    return [subject, *cells, f"{mean.rhat:.2f}" if mean and mean.rhat is not None else ""]
