"""The grouped models and tables that cannot be solved, with their messages."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.node_scope import noise_cov_sqrts
from bndsl_compiler.exact.quadrature.gaps import may_be_censored
from bndsl_compiler.exact.static.errors import NotExact
from bndsl_compiler.ir.distributions import LINEAR_GAUSSIAN
from bndsl_compiler.ir.graph import descendants
from bndsl_compiler.ir.network import Network, term_refs
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.rows import Rows, lacking
from bndsl_grammar.diagnostics import Diagnostic, error, listing


def require_parents(network: Network, rows: Rows, latent: Collection[str]) -> None:
    """Refuse a censored group variable that has a child, and a missing input of a latent one."""
    for name, parents in network.parents.items():
        for parent in parents:
            if network.variables[parent].groups and may_be_censored(network, parent, rows).any():
                message = f"the group variable `{parent}` is censored, so `{name}` cannot depend on it"
                raise _refusal(network, name, message, "Remove the censored levels, or that term.")
            if name in latent and parent not in network.nodes and (gaps := lacking(rows, parent)).any():
                message = f"the input `{parent}` is missing for this row's level, and `{name}` depends on it"
                raise error(message, None, "Fill it in, or give it a distribution.", rows.place(int(gaps.argmax())))


def require_trials(network: Network, numeric: Collection[str]) -> None:
    """Refuse a latent number of trials: the rows rule out its lower values, among which quadrature may start."""
    for name, cases in network.nodes.items():
        trials = (case.distribution.arguments[0] for case in cases if case.distribution.family == "Binomial")
        for parent in (ref.name for argument in trials for term in argument.terms for ref in term_refs(term)):
            if parent in numeric:
                message = f"`{parent}` is the number of trials of `{name}`, so it must be observed in each level"
                raise _refusal(network, name, message, f"Give `{parent}` a column, or a fixed value.")


def require_densities(
    network: Network, parameters: Parameters, rows: Rows, discrete: Collection[str], numeric: Collection[str]
) -> None:
    """Refuse an observation without noise below the `numeric` variables, or whose noise the `discrete` ones remove."""
    below = descendants(network, numeric) if numeric else set()
    for name in (name for name in network.nodes if name in rows.columns):
        cases = [case for case in network.nodes[name] if case.distribution.role is LINEAR_GAUSSIAN]
        refs = (ref for case in cases for ref in (*case.distribution.noise.indexes, *(c.ref for c in case.guard)))
        if cases and (name in below or any(ref.name in discrete for ref in refs)):
            size = network.variables[name].size
            sqrts = (noise_cov_sqrts(network, case.distribution.noise, size, parameters) for case in cases)
            ranks = np.concatenate([sqrt.any(axis=-2).sum(axis=-1) for sqrt in sqrts], axis=None)
            if ranks.min() < (size if name in below else ranks.max()):
                message = f"`{name}` is observed without noise, so the group variables cannot be integrated out"
                raise _refusal(network, name, message, "Give it a variance above 0.")


def against_laplace(network: Network, numeric: Collection[str]) -> Iterator[NotExact]:
    """Yield the reasons why these variables cannot be integrated out together by Laplace's method."""
    for name, cases in network.nodes.items():
        parents = [parent for parent in network.parents[name] if parent in numeric]
        for parent in filter(network.non_gaussian.__contains__, parents):
            message = f"`{parent}` is not Gaussian, so it cannot be integrated out beside the effects of other groups"
            yield _refusal(network, parent, message, "Make it Gaussian, under a link if it must be positive.")
        smoothing = (p for p in network.parents[name] if p not in numeric and network.variables[p].hidden)
        if parents and not any(smoothing) and any(case.distribution.family in ("Within", "Uniform") for case in cases):
            message = (
                f"`{name}` jumps as {listing(parents)} changes, so effects of several groups cannot be integrated out"
            )
            yield _refusal(network, name, message, "Use a link such as `Phi` in place of the threshold.")


def too_wide(network: Network, discrete: Sequence[str]) -> NotExact:
    message = f"summing over {listing(discrete)} would take too long, since the rows tie too many levels together"
    hint = "Leave out one of the groups, or make the one with the fewest levels an `input`."
    return _refusal(network, discrete[0], message, hint)


def no_mode(network: Network, numeric: Sequence[str]) -> NotExact:
    message = f"Laplace's method found no mode of {listing(numeric)}"
    return _refusal(network, numeric[0], message, "Try other values of the parameters, or a simpler model.")


def _refusal(network: Network, name: str, message: str, hint: str) -> NotExact:
    return NotExact(Diagnostic(message, network.variables[name].span, hint))
