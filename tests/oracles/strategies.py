"""Random influence diagrams, and their best strategy by trying every one on the full joint table."""

import itertools
import math
from dataclasses import dataclass

import numpy as np


@dataclass
class Diagram:
    sizes: dict  # name -> number of states, parents first
    parents: dict
    tables: dict  # of the chance variables
    utilities: list  # (variables, table)

    @property
    def decisions(self):
        return [name for name in self.sizes if name not in self.tables]

    def situations(self, name):
        return [self.sizes[parent] for parent in self.parents[name]]

    @property
    def strategies(self):
        return math.prod(self.sizes[name] ** math.prod(self.situations(name)) for name in self.decisions)

    @property
    def text(self):
        lines = []
        for name, size in self.sizes.items():
            parents = ", ".join(self.parents[name])
            if name in self.tables:
                lines += [f"{name} : 1..{size}", f"{name} ~ Cat(p{name}{f'[{parents}]' * bool(parents)})"]
                lines.append(f"p{name} = {self.tables[name].tolist()}")
            else:
                lines.append(f"decision {name} : 1..{size}{f' | {parents}' * bool(parents)}")
        for i, (variables, table) in enumerate(self.utilities):
            lines += [f"utility Gain{i} = pay{i}[{', '.join(variables)}]", f"pay{i} = {table.tolist()}"]
        return "\n".join(lines)


def random_diagram(seed, remembering=False, zeros=True, most_strategies=5000):
    """Some chances are 0, and utilities are small integers, so that impossible situations and ties occur."""
    rng = np.random.default_rng(seed)
    while True:
        diagram, known = Diagram({}, {}, {}, []), []
        for i in range(rng.integers(4, 9)):
            deciding = rng.random() < 0.45
            name = f"{'D' if deciding else 'C'}{i}"
            parents = [str(other) for other in rng.permutation(list(diagram.sizes))[: rng.integers(0, 3)]]
            if deciding and remembering:
                parents = list(dict.fromkeys(known + parents))
                known = [*parents, name]
            diagram.sizes[name], diagram.parents[name] = int(rng.choice([2, 2, 3])), parents
            if not deciding:
                table = rng.dirichlet(np.ones(diagram.sizes[name]), diagram.situations(name))
                table = np.where(table < 0.12 * zeros, 0, table)
                diagram.tables[name] = table / table.sum(axis=-1, keepdims=True)
        for _ in range(rng.integers(1, 4)):
            variables = [str(name) for name in rng.permutation(list(diagram.sizes))[: rng.integers(2, 5)]]
            diagram.utilities.append((variables, rng.integers(-9, 10, [diagram.sizes[name] for name in variables])))
        if len(diagram.decisions) >= 2 and diagram.strategies <= most_strategies:
            return diagram


def expected_utility(diagram, policy):
    """`policy` gives each decision's action numbers, with an axis for each variable that it sees."""
    return best_expected_utility(diagram, {name: [actions] for name, actions in policy.items()})


def best_expected_utility(diagram, choices=None):
    worlds = dict(zip(diagram.sizes, np.indices(diagram.sizes.values()).reshape(len(diagram.sizes), -1), strict=True))

    def look_up(table, variables):
        return table[(..., *(worlds[name] for name in variables))]

    chances = math.prod(look_up(table, [*diagram.parents[name], name]) for name, table in diagram.tables.items())
    gains = chances * sum(look_up(table, variables) for variables, table in diagram.utilities)
    for name in diagram.decisions:
        situations = diagram.situations(name)
        every = itertools.product(range(diagram.sizes[name]), repeat=math.prod(situations))
        policies = np.reshape(choices[name] if choices else list(every), (-1, *situations))
        followed = look_up(policies, diagram.parents[name]).reshape(len(policies), -1) == worlds[name]
        gains = gains[..., None, :] * followed  # one more axis, for this decision's policies
    return float(gains.sum(axis=-1).max())
