"""Small grouped networks, solved with a variable for every level and row: enumeration, and a dense joint Gaussian."""

import itertools
from dataclasses import dataclass

import numpy as np

ROWS = 6
LEVELS = {"g": [0, 0, 0, 1, 1, 1], "inner": [0, 0, 1, 2, 2, 2], "across": [0, 1, 0, 1, 0, 0]}
WITHIN = {"g": ["g"], "inner": ["g", "inner"], "across": ["across"], "": ["g", "inner", "across", ""]}


@dataclass(frozen=True)
class Node:
    """A table, or N(m[indexes] + Σ W·parent + Σ V·parent·x, S[indexes]). `group` is empty if it varies by row."""

    name: str
    group: str
    size: int
    discrete: bool = False
    indexes: tuple[str, ...] = ()
    parents: tuple[str, ...] = ()
    slopes: tuple[str, ...] = ()
    hidden: bool = False


def text_of(nodes):
    written = {n.name: f"{n.name}[{n.group}]" if n.group else n.name for n in nodes}
    lines = [f"group {', '.join(dict.fromkeys(n.group for n in nodes if n.group))}"]
    lines += ["input x"] * any(n.slopes for n in nodes)
    for n in nodes:
        kind = f"1..{n.size}" if n.discrete else f"real[{n.size}]" if n.size > 1 else "real"
        lines.append(f"{'hidden ' * n.hidden}{n.name} : {kind}")
        index = f"[{', '.join(written[name] for name in n.indexes)}]" if n.indexes else ""
        terms = [f"m{n.name}{index}", *(f"W{n.name}{name}·{written[name]}" for name in n.parents)]
        terms += [f"V{n.name}{name}·{written[name]}·x" for name in n.slopes]
        family = f"Cat(p{n.name}{index})" if n.discrete else f"N({' + '.join(terms)}, S{n.name}{index})"
        lines.append(f"{written[n.name]} ~ {family}")
    return "\n".join(lines)


def random_nodes(rng):
    groups = [["g"], ["g"], ["g", "inner"], ["g", "across"], ["g", "inner", "across"]][rng.integers(5)]
    groups, nodes, share = [*groups, groups[-1], "", ""], [], rng.choice([0, 0.5, 0.5, 1])
    for number, group in enumerate(groups):
        discrete, last = rng.random() < share, number == len(groups) - 1
        read = [n for n in nodes if n.group in WITHIN[group] and rng.random() < (0.9 if last else 0.6)]
        discrete = discrete and not any(not n.discrete for n in read if last)
        numeric = [] if discrete else [n.name for n in read if not n.discrete]
        slopes = tuple(name for name in numeric if not group and rng.random() < 0.3)
        indexes = tuple(n.name for n in read if n.discrete)
        size = (3 if number == 0 else 2) if discrete else int(rng.integers(1, 3))
        hidden = not last and (group or not discrete) and rng.random() < 0.6
        nodes.append(Node(f"n{number}", group, size, discrete, indexes, tuple(numeric), slopes, bool(hidden)))
    return nodes


def random_values(nodes, rng):
    """Some hidden variables get a covariance of low rank, or of 0."""
    sizes, values = {n.name: n.size for n in nodes}, {}
    for n in nodes:
        cells = [sizes[name] for name in n.indexes]
        if n.discrete:
            values[f"p{n.name}"] = rng.dirichlet(np.ones(n.size), cells)
            continue
        sqrt = rng.normal(size=(*cells, n.size, rng.integers(n.size + 1) if n.hidden and rng.random() < 0.4 else 4))
        values |= {f"m{n.name}": rng.normal(size=(*cells, n.size)), f"S{n.name}": sqrt @ sqrt.mT / 4}
        for letter, names in (("W", n.parents), ("V", n.slopes)):
            values |= {f"{letter}{n.name}{name}": rng.normal(size=(n.size, sizes[name])) for name in names}
    return values


def random_table(nodes, rng):
    """The levels and the columns of shuffled rows. A missing cell is -1 or NaN."""
    order, columns = rng.permutation(ROWS), {"x": rng.normal(size=(1, ROWS))}
    levels = {group: np.array(codes)[order] for group, codes in LEVELS.items()}
    for n in (n for n in nodes if not n.hidden):
        missing = rng.random((n.size, ROWS)) < 0.2
        cells = np.where(missing[0], -1, rng.integers(n.size, size=ROWS)) if n.discrete else None
        cells = cells if n.discrete else np.where(missing, np.nan, rng.normal(size=missing.shape))
        columns[n.name] = cells[..., levels[n.group]] if n.group else cells
    return levels, columns


class Unrolled:
    def __init__(self, nodes, values, levels, columns):
        self.nodes, self.values, self.columns = {n.name: n for n in nodes}, values, columns
        self.levels = {**levels, "": np.arange(len(next(iter(levels.values()))))}
        self.rows = {self.key(n.name, row): row for n in nodes for row in self.levels[""]}
        self.places, self.size, choices = {}, 0, {}
        for key, row in self.rows.items():
            if (node := self.nodes[key[0]]).discrete:
                shown = columns[node.name][row] if node.name in columns else -1
                choices[key] = [shown] if shown >= 0 else range(node.size)
            else:
                self.places[key], self.size = np.arange(self.size, self.size + node.size), self.size + node.size
        self.states = [dict(zip(choices, own, strict=True)) for own in itertools.product(*choices.values())]
        logs, self.means, self.covs = map(np.array, zip(*map(self.world, self.states), strict=True))
        self.loglik = np.logaddexp.reduce(logs)
        self.weights = np.exp(logs - self.loglik)

    def key(self, name, row):
        return name, self.levels[self.nodes[name].group][row]

    def world(self, states):
        """The log probability of the states and the data, and the posterior mean and covariance."""
        log, offset, shown = 0.0, np.zeros(self.size), np.full(self.size, np.nan)
        weights, noise = np.zeros((2, self.size, self.size))
        for key, row in self.rows.items():
            n = self.nodes[key[0]]
            cell = tuple(states[self.key(name, row)] for name in n.indexes)
            if n.discrete:
                log += np.log(self.values[f"p{n.name}"][(*cell, states[key])])
                continue
            own = self.places[key]
            offset[own], noise[np.ix_(own, own)] = self.values[f"m{n.name}"][cell], self.values[f"S{n.name}"][cell]
            shown[own] = self.columns[n.name][:, row] if n.name in self.columns else np.nan
            for letter, name in [("W", name) for name in n.parents] + [("V", name) for name in n.slopes]:
                matrix = self.values[f"{letter}{n.name}{name}"] * (self.columns["x"][0, row] if letter == "V" else 1)
                weights[np.ix_(own, self.places[self.key(name, row)])] += matrix
        paths, seen = np.linalg.inv(np.eye(self.size) - weights), ~np.isnan(shown)
        mean, cov = paths @ offset, paths @ noise @ paths.T
        gap, among = (shown - mean)[seen], cov[np.ix_(seen, seen)]
        log -= (gap @ np.linalg.solve(among, gap) + np.linalg.slogdet(2 * np.pi * among)[1]) / 2
        gain = np.linalg.solve(among, cov[seen]).T
        return log, mean + gain @ gap, cov - gain @ cov[seen]

    def probability(self, row, wanted):
        """The posterior probability that a row's variables have the `wanted` states."""
        return self.weights @ [all(s[self.key(name, row)] == own for name, own in wanted.items()) for s in self.states]

    def moments(self, row, names):
        own = np.concatenate([self.places[self.key(name, row)] for name in names])
        offsets = self.means[:, own] - (mean := self.weights @ self.means[:, own])
        return mean, np.tensordot(self.weights, self.covs[:, own][:, :, own], 1) + self.weights * offsets.T @ offsets
