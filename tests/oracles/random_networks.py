"""Random mixed networks, as plain arrays and as `.bn` text. Nothing here uses the product.

Gaussian numbers are multiples of a power of two, so that a drawn row hits a point mass with no rounding.
Columns are laid out with rows last: states (rows,) with -1 for an empty cell, or (components, rows) with NaN.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Discrete:
    name: str
    parents: tuple[str, ...]
    table: np.ndarray  # (*parents, states); the states are named s0, s1, …
    by_cases: bool = False  # written as lines with literals, rather than with the parameter `p_NAME`

    @property
    def size(self):
        return self.table.shape[-1]

    def declaration(self):
        return f"{self.name} : {{{', '.join(f's{state}' for state in range(self.size))}}}"

    def parameters(self):
        return {f"p_{self.name}": self.table}

    def distribution(self, spell):
        return f"Cat({spell(f'p_{self.name}')})"


@dataclass(frozen=True)
class Continuous:
    name: str
    parents: tuple[str, ...]  # the discrete ones
    offset: np.ndarray  # (*parents, size)
    weights: dict[str, np.ndarray]  # for each continuous parent: (*parents, size, its size)
    root: np.ndarray  # (*parents, size, size)
    by_cases: bool = False  # written as lines with literals, rather than with `m_NAME`, `w_NAME_PARENT` and `v_NAME`

    @property
    def size(self):
        return self.offset.shape[-1]

    @property
    def cov(self):
        return self.root @ self.root.swapaxes(-1, -2)

    def declaration(self):
        return f"{self.name} : real" + (f"[{self.size}]" if self.size > 1 else "")

    def parameters(self):
        """As the language shapes them: a scalar has no axis."""
        arrays = {f"m_{self.name}": self.offset, f"v_{self.name}": self.cov}
        arrays |= {f"w_{self.name}_{parent}": weights for parent, weights in self.weights.items()}
        own = len(self.parents)
        return {
            name: array.reshape(array.shape[:own] + tuple(size for size in array.shape[own:] if size > 1))
            for name, array in arrays.items()
        }

    def distribution(self, spell):
        terms = [spell(f"m_{self.name}"), *(f"{spell(f'w_{self.name}_{parent}')}·{parent}" for parent in self.weights)]
        return f"N({' + '.join(terms)}, {spell(f'v_{self.name}')})"


@dataclass(frozen=True)
class RandomNetwork:
    nodes: dict[str, Discrete | Continuous]  # parents first

    @property
    def discrete(self):
        return [name for name, node in self.nodes.items() if isinstance(node, Discrete)]

    @property
    def continuous(self):
        return [name for name, node in self.nodes.items() if isinstance(node, Continuous)]

    def text(self, shuffle=None):
        """The model, with its lines in an order drawn from the generator `shuffle`, if there is one."""
        lines = [line for node in self.nodes.values() for line in _lines(node)]
        return "\n".join(lines if shuffle is None else shuffle.permutation(lines)) + "\n"

    def sample(self, rng, count):
        columns = {}
        for name, node in self.nodes.items():
            index = tuple(columns[parent] for parent in node.parents)
            if isinstance(node, Discrete):
                chances = np.broadcast_to(node.table[index], (count, node.size))
                columns[name] = np.array([rng.choice(node.size, p=row) for row in chances])
                continue
            noise = np.round(rng.standard_normal((count, node.size, 1)) * 4096) / 4096
            values = node.offset[index] + (node.root[index] @ noise)[..., 0]
            for parent, weights in node.weights.items():
                values = values + (weights[index] @ columns[parent].T[..., None])[..., 0]
            columns[name] = values.T
        return columns

    def rescaled(self, units):
        """The same network, with each continuous variable multiplied by its number in `units`."""
        nodes = dict(self.nodes)
        for name in self.continuous:
            node, unit = nodes[name], units[name]
            weights = {parent: values * unit / units[parent] for parent, values in node.weights.items()}
            nodes[name] = replace(node, offset=node.offset * unit, weights=weights, root=node.root * unit)
        return RandomNetwork(nodes)


def random_network(rng, discrete=3, continuous=3, *, most_parents=2, vectors=True, cases=0.3, zeros=0.0):
    """`cases` is the share of nodes written as cases; `zeros`, of chances and of directions of noise that are 0."""
    nodes = {}

    def some(kind):
        names = [name for name, node in nodes.items() if isinstance(node, kind)]
        return tuple(map(str, rng.permutation(names)[: rng.integers(most_parents + 1)]))

    def quarters(*shape):
        return rng.integers(-6, 7, shape) / 4

    for number in rng.permutation(discrete):
        parents, size = some(Discrete), rng.integers(2, 4)
        table = rng.dirichlet(np.full(size, 2.0), [nodes[parent].size for parent in parents])
        table *= (rng.random(table.shape) >= zeros) | (table == table.max(axis=-1, keepdims=True))
        table /= table.sum(axis=-1, keepdims=True)
        nodes[f"Q{number}"] = Discrete(f"Q{number}", parents, table, rng.random() < cases)
    for number in rng.permutation(continuous):
        parents, size = some(Discrete), int(rng.choice([1, 1, 2, 3])) if vectors else 1
        shape = [nodes[parent].size for parent in parents]
        weights = {parent: quarters(*shape, size, nodes[parent].size) for parent in some(Continuous)}
        root = np.tril(quarters(*shape, size, size), -1) + np.eye(size) * rng.integers(2, 7, (*shape, size, 1)) / 4
        root *= rng.random((*shape, 1, size)) >= zeros
        offset = 2 * quarters(*shape, size)
        nodes[f"X{number}"] = Continuous(f"X{number}", parents, offset, weights, root, rng.random() < cases)
    return RandomNetwork(nodes)


def with_holes(columns, rng, share):
    """The columns, with about this share of their cells emptied."""
    return {
        name: np.where(rng.random(cells.shape) < share, -1 if cells.ndim == 1 else np.nan, cells)
        for name, cells in columns.items()
    }


def _lines(node):
    yield node.declaration()
    values = node.parameters()
    if not (node.by_cases and node.parents):
        indexes = f"[{', '.join(node.parents)}]" if node.parents else ""
        yield f"{node.name} ~ {node.distribution(lambda name: name + indexes)}"
        yield from (f"{name} = {array.tolist()}" for name, array in values.items())
        return
    shape = next(iter(values.values())).shape[: len(node.parents)]
    for states in itertools.product(*map(range, shape)):
        guard = ", ".join(f"{parent} = s{state}" for parent, state in zip(node.parents, states, strict=True))
        yield f"{node.name} | {guard} ~ {node.distribution(lambda name, at=states: f'({values[name][at].tolist()})')}"
