"""Splits a Gaussian node with many unobserved parents into a chain of partial sums.

A filter must hold every parent of a node at once, at a cost that is cubic in their number. Along the chain it holds
only a few and the sum so far.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Iterator
from dataclasses import replace

from bndsl_compiler.exact.node_scope import NodeScope, node_scope_of
from bndsl_compiler.ir.network import Case, Distribution, Ref, Term, Variable

_MOST_PARENTS = 64
_TERMS_IN_A_LINK = 8


def with_partial_sums(family: NodeScope, always_observed: Container[object]) -> Iterator[NodeScope]:
    """Yield the links of the chain, and then the node itself."""
    if len(family.continuous) <= _MOST_PARENTS or len(family.cases) > 1:
        yield family
        return
    (case,), variable = family.cases, family.variable
    unknown: dict[str, list[Term]] = {}
    kept = []
    for term in case.distribution.terms:
        if term.parent and (term.parent.name, term.parent.component or 0) not in always_observed:
            unknown.setdefault(term.parent.name, []).append(term)
        else:
            kept.append(term)
    # The parents of one member of a plate stay together, since they may depend on one another.
    members = {name: family.network.variables[name].member for name in unknown}
    places = {labels: at for at, labels in enumerate(dict.fromkeys(m and m.labels for m in members.values()))}
    parents = sorted(unknown, key=lambda name: places[(member := members[name]) and member.labels])
    links: dict[str, Variable] = {}
    network = replace(family.network, variables=ChainMap(links, family.network.variables))  # type: ignore[arg-type]
    noiseless, total = replace(case.distribution.noise, scale=0.0, factor=None), list[Term]()
    for start in range(0, len(parents), _TERMS_IN_A_LINK):
        name = (
            f" {variable.name}#+{start}"  # blocks are ordered by name, and the sum so far must precede the next terms
        )
        links[name] = Variable(name, components=variable.components, hidden=True, auxiliary=True)
        terms = (*total, *(term for parent in parents[start : start + _TERMS_IN_A_LINK] for term in unknown[parent]))
        yield node_scope_of(network, name, [Case(Distribution.gaussian(terms, noiseless), span=case.span)])
        total = [Term(parent=Ref(name))]
    whole = Distribution.gaussian((*kept, *total), case.distribution.noise)
    yield node_scope_of(network, variable.name, [replace(case, distribution=whole)])
