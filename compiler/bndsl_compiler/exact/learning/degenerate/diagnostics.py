"""The errors that explain why a likelihood has no maximum, or no unique one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bndsl_compiler.exact.learning.m_step.design import by_cell, index_shape
from bndsl_compiler.exact.learning.m_step.glm import GLMRegression
from bndsl_compiler.exact.learning.m_step.maximiser import Maximum, Problem
from bndsl_compiler.exact.learning.m_step.regression import Regression
from bndsl_compiler.exact.learning.m_step.scales import LIMITING_FAMILIES
from bndsl_compiler.exact.learning.m_step.univariate import UnivariateRegression
from bndsl_compiler.exact.learning.m_step.variances import covariances, free_pattern, is_bounded
from bndsl_compiler.ir.distributions import FAMILIES, LIKELIHOOD, Support
from bndsl_compiler.ir.network import Network, Ref, Term, case_parameters, input_refs
from bndsl_compiler.ir.parameters import Kind, Parameter, Parameters
from bndsl_grammar.diagnostics import Diagnostic, Error, error, listing

_ONCE_HINT = "Write a number in its place, such as 1e6 for a vague start, or give more sequences with `by`."


class Collapse(Error):
    """A variance shrinks to 0, and the likelihood grows without bound."""


def cell_name(parameter: Parameter, cell: int) -> str:
    """Return the label of one cell of a parameter, such as `T[no, red]`."""
    if not parameter.indexes or parameter.tied:
        return parameter.name
    states = zip(parameter.indexes, np.unravel_index(cell, index_shape(parameter)), strict=True)
    return f"{parameter.name}[{', '.join(axis.labels[state] for axis, state in states)}]"


def check_determined(network: Network, problem: Problem, maximum: Maximum) -> None:
    """Refuse collinear parents, and outcomes that are too few to settle a likelihood node."""
    for (node, _), part in problem.parts.items():
        if isinstance(part, UnivariateRegression) and (maximum.diverging.keys() | maximum.undetermined) & set(
            part.design.names
        ):
            _check_outcomes(network, node, part, maximum)
    if not maximum.undetermined or _lacks_anchor(network, problem, maximum):
        return
    for (node, _), part in problem.parts.items():
        flagged = []
        for own in part.design.learned_terms():
            if (entries := maximum.undetermined.get(str(own.term.coefficient))) is not None:
                by_column = entries.reshape(-1, own.size, len(own.columns))[own.places].any(axis=1)
                flagged.append((own.term, np.asarray(by_column)))
        if (cells := np.flatnonzero(sum(flags.sum(axis=1) for _, flags in flagged))).size:
            terms = [words for term, flags in flagged for words in _collinear_terms(network, term, flags[cells[0]])]
            raise _collinear(network, node, part, int(cells[0]) if len(cells) < len(part.count) else None, terms)


def check_enough_rows(network: Network, problem: Problem, maximum: Maximum) -> None:
    """Refuse a variance that is singular only because it has too few rows, and any other spread that collapsed."""
    likelihoods = (part for part in problem.parts.values() if isinstance(part, GLMRegression))
    spreads = {name for part in likelihoods for name in part.design.names}
    for name, collapsed in maximum.collapsed.items():
        parameter = network.parameters[name]
        if name in spreads:
            raise collapse(parameter, int(collapsed.argmax()), network)
        counts, needed = np.zeros(len(collapsed)), np.zeros(len(collapsed))
        for part in problem.parts.values():
            if isinstance(part, Regression) and part.noise.parameter == name:
                places = part.design.places(() if parameter.tied else part.noise.indexes)
                np.add.at(counts, places, part.count)
                np.maximum.at(needed, places, (part.design.unknown_ids >= 0).sum(axis=2).max(axis=1))
        needed += free_pattern(parameter).sum(axis=2).max(axis=1)
        if (short := collapsed & (counts > 0) & (counts < needed)).any():
            cell = int(short.argmax())
            message = f"`{cell_name(parameter, cell)}` cannot be learned from {_rows(counts[cell])}"
            cases = (c for cases in network.nodes.values() for c in cases if name in case_parameters(c))
            hint = _ONCE_HINT if all(case.steps for case in cases) else _variance_hint(parameter)
            raise error(f"{message}: it takes at least {needed[cell]:g}", parameter.span, hint)


def collapse(parameter: Parameter, cell: int = 0, network: Network | None = None) -> Error:
    """With the `network`, the message suits the spread of any family, and not only a linear Gaussian's variance."""
    cases = (case for own in network.nodes.values() for case in own) if network else ()
    users = [case.distribution for case in cases if parameter.name in case_parameters(case)]
    what, hint = "it shrinks", _variance_hint(parameter)
    if families := [FAMILIES[own.family].word for own in users if own.role is LIKELIHOOD]:
        what, hint = f"its `{families[0]}` shrinks", _spread_hint(parameter)
    message = f"`{cell_name(parameter, cell)}` collapsed: {what} onto a few values, so the likelihood has no maximum"
    causes = "An outlier, a constant column, repeated rows or too many hidden states can cause this."
    return Collapse(Diagnostic(message, parameter.span, f"{hint}\n{causes}"))


def check_positive_start(learned: Iterable[Parameter], supplied: Parameters) -> None:
    """Refuse a learned variance that is given as 0. EM cannot leave that start, which looks like a collapse."""
    for parameter in (p for p in learned if p.kind.is_variance and not is_bounded(p)):
        name = parameter.name
        zeros = ((covariances(parameter, supplied[name]) == 0) & free_pattern(parameter)).diagonal(axis1=1, axis2=2)
        if zeros.any():
            cell = cell_name(parameter, int(zeros.any(axis=1).argmax()))
            hint = f"Start it above 0, or give it no value. To keep the value as given, write `clamp {name}`."
            raise error(f"`{cell}` starts with a variance of 0, which EM would never leave", parameter.span, hint)


def one_sequence(network: Network, names: Sequence[str], consequence: Collapse | None = None) -> Error:
    """Explain a variance that one sequence cannot identify. `consequence` is a collapse that its 0 caused."""
    message = f"one sequence cannot identify {listing(names)}, the variance of a value that occurs only once"
    if consequence is None:
        return error(f"{message}, so the likelihood has no maximum", network.parameters[names[0]].span, _ONCE_HINT)
    cause = consequence.diagnostics[0]
    hint = f"That is 0 at best, and then {cause.message}.\n{cause.hint.splitlines()[0]}"
    return error(message, network.parameters[names[0]].span, f"{hint}\nOr give more sequences, with `by`.")


def separation(network: Network, names: Sequence[str]) -> Error:
    """Explain why these parameters would grow without bound, though the likelihood stays finite."""
    coefficients = [name for name in names if network.parameters[name].kind is Kind.COEFFICIENT]
    ending = "would grow without bound" if coefficients else "would go to 0 or grow without bound"
    hint = f"Give it a value, and keep that with `clamp {names[-1]}`."
    if coefficients:
        hint = f"A prior keeps a coefficient finite: `prior {coefficients[-1]} ~ N(0, 100)`."
    return error(
        f"{cause_of_divergence(network, names)}, so {listing(names)} {ending}", network.parameters[names[0]].span, hint
    )


def cause_of_divergence(network: Network, names: Sequence[str]) -> str:
    nodes, wanted = _users(network, names), set(names)
    if not (numeric := [node for node in nodes if node in network.non_gaussian]):
        return (
            f"the states of {listing(nodes)} are separated: the parents rule some out for certain, or no row shows them"
        )
    cases = (case for node in numeric for case in network.nodes[node] if wanted & set(case_parameters(case)))
    distribution, subject = next(cases).distribution, listing(numeric)
    family = FAMILIES[distribution.family]
    for argument, signature in zip(distribution.arguments, family.arguments, strict=True):
        limit = LIMITING_FAMILIES.get((distribution.family, signature.name))
        if limit and wanted <= {term.coefficient for term in argument.terms}:
            return f"in some rows of {subject}, a {limit} distribution fits better than any `{family.word}`"
    causes = ["0"] * (family.support is Support.COUNT) + ["its number of trials"] * (distribution.family == "Binomial")
    if causes := causes + ["censored"] * bool(distribution.censoring):
        separated = "the rows are separated: " * (distribution.family == "Binomial")
        return f"{separated}{subject} is {' or '.join(causes)} in every row of some group"
    return f"the likelihood of {subject} has no maximum"


def no_rows(network: Network, names: Sequence[str]) -> Error:
    message = f"too few rows show {listing(_users(network, names))} to learn {listing(names)}"
    hint = f"Add rows that do, or give a value: `{names[0]} = …`."
    return error(message, network.parameters[names[0]].span, hint)


def _check_outcomes(network: Network, node: str, part: UnivariateRegression, maximum: Maximum) -> None:
    """Refuse a case whose every row is censored, or whose cuts have a state between them that no row shows."""
    case, variable = part.design.layout.case, network.variables[node]
    if (sides := {batch.side for batch in part.batches()}) in ({1}, {-1}):
        bounds = "a lower bound" if 1 in sides else "an upper bound"
        hint = "Is the condition reversed? It must hold in the rows where the value was not seen."
        raise error(
            f"every row of `{node}` is censored, and so only {bounds}: the likelihood has no maximum", case.span, hint
        )
    if (
        case.distribution.family != "Ordinal"
        or (cuts := case.distribution.arguments[1]).parameter not in maximum.diverging
    ):
        return
    parameter = network.parameters[cuts.parameter]
    places = part.design.places(() if parameter.tied else cuts.indexes)
    shown = np.zeros((places.max() + 1, variable.size), dtype=bool)
    for batch in part.batches():
        shown[places[batch.places, None], batch.response[:, 0].astype(int)] = True
    for cell in np.flatnonzero(shown.any(axis=1) & ~shown.all(axis=1)):
        absent = [state for state, seen in zip(variable.states or (), shown[cell], strict=True) if not seen]
        message = (
            f"no row of `{node}` is {listing(absent, 'or')}, so `{cell_name(parameter, int(cell))}` has no maximum"
        )
        sharing = f", or share the cuts with `tied {parameter.name}`" if len(shown) > 1 else ""
        hint = (
            f"Leave {'that state' if len(absent) == 1 else 'those states'} out of the declaration of `{node}`{sharing}."
        )
        raise error(message, parameter.span, hint)


def _users(network: Network, names: Sequence[str]) -> list[str]:
    wanted = set(names)
    return [node for node, cases in network.nodes.items() if any(wanted & set(case_parameters(c)) for c in cases)]


def _lacks_anchor(network: Network, problem: Problem, maximum: Maximum) -> bool:
    """Return whether only the split of a sum of intercepts is open, because the anchored state is never observed."""
    unobserved = {
        name: np.array([cell.all() for cell in by_cell(parameter, parameter.anchored)])
        for name in maximum.undetermined
        if (parameter := network.parameters[name]).anchored is not None
    }
    products = set()
    for (node, _), part in problem.parts.items():
        for term, columns, places, _ in part.design.learned_terms():
            if term.coefficient in unobserved:
                unobserved[term.coefficient][places] = False
            if term.coefficient in maximum.undetermined:
                products.add((node, *columns))
    one_product_each = len(products) == len({product[0] for product in products})
    return one_product_each and any(cells.any() for cells in unobserved.values())


def _collinear_terms(network: Network, term: Term, flags: Sequence[bool]) -> Iterator[str]:
    if not any(flags):
        return
    if network.parameters[str(term.coefficient)].kind is not Kind.COEFFICIENT:
        yield f"`{term.coefficient}`"
    elif term.factor is not None:
        names = "·".join(ref.name for ref in (*input_refs(term.factor), *filter(None, [term.parent])))
        yield f"`{term.span.text if term.span else names}`"
    elif term.parent is None:
        indexes = f"[{', '.join(ref.name for ref in term.indexes)}]" if term.indexes else ""
        yield f"the intercept `{term.coefficient}{indexes}`"
    else:
        labels = network.variables[term.parent.name].labels
        own = labels if term.parent.component is None else [labels[term.parent.component]]
        yield from (f"`{label}{_lag(term.parent)}`" for label, flag in zip(own, flags, strict=True) if flag)


def _collinear(
    network: Network, node: str, part: Regression | GLMRegression, cell: int | None, terms: list[str]
) -> Error:
    layout, where = part.design.layout, ""
    count = part.count.sum() if cell is None else part.count[cell]
    if cell is not None:
        states = zip(layout.scope, np.unravel_index(part.design.cells[cell], layout.shape), strict=True)
        words = (
            f"{ref.name}{_lag(ref)} = {(network.variables[ref.name].states or ())[state]}" for ref, state in states
        )
        where = f" where {', '.join(words)}"
    if len(terms) > 12:
        terms[11:] = [f"{len(terms) - 11:,} more"]
    if len(terms) > 1:
        problem = f"{', '.join(terms[:-1])} and {terms[-1]} are collinear"
    else:
        problem = f"{terms[0]} is 0, or collinear with another term,"
    message = f"{problem} in the {_rows(count)} of `{node}`{where}, so their coefficients cannot be told apart"
    few = "There are fewer rows than coefficients. " if count < len(part.design.learned_columns) else ""
    return error(
        message, layout.case.span, f"{few}Drop one of these terms, `clamp` its coefficient or give it a `prior`."
    )


def _variance_hint(parameter: Parameter) -> str:
    sharing = f", or share it with `tied {parameter.name}`" if parameter.indexes and not parameter.tied else ""
    return f"Keep it above 0 with `regularize {parameter.name}, weight = 0.01` (a variance in your units){sharing}."


def _spread_hint(parameter: Parameter) -> str:
    name = parameter.name
    sharing = f", or share it with `tied {name}`" if parameter.indexes and not parameter.tied else ""
    if parameter.kind is Kind.COEFFICIENT:
        return f"Keep it finite with `prior {name} ~ N(0, 100)`{sharing}."
    if parameter.kind.is_variance:
        return f"Keep it above 0 with `prior {name} ~ InvGamma(1, 0.01)`{sharing}."
    return f"Give it a value and keep that with `clamp {name}`{sharing}."


def _lag(ref: Ref) -> str:
    return f"[t-{ref.lag}]" if ref.lag else f"[{ref.step}]" if ref.step else ""


def _rows(count: float) -> str:
    """Weights and hidden states make a count fractional."""
    shown = f"{count:,.0f}" if count >= 10 else f"{count:.2g}"
    return f"{shown} row{'' if shown == '1' else 's'}"
