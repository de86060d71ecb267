"""One step of the textbook's EM on a `RandomNetwork`: raw moments, summed over every world of every row."""

import numpy as np

from tests.oracles.enumeration import places, posterior


def em_step(network, columns, frequencies):
    """The log likelihood before the step, and the parameters after it, by their names in the network's text."""
    index, loglik = places(network), 0.0
    counts = {name: np.zeros(network.nodes[name].table.shape) for name in network.discrete}
    families = {
        name: np.concatenate([[0], *(1 + index[v] for v in (*network.nodes[name].weights, name))])
        for name in network.continuous
    }
    moments = {
        name: np.zeros((*network.nodes[name].offset.shape[:-1], len(family), len(family)))
        for name, family in families.items()
    }
    for row, frequency in enumerate(frequencies):
        found = posterior(network, {name: column[..., row] for name, column in columns.items()})
        loglik += frequency * found.log_evidence
        for weight, world in zip(frequency * found.weights, found.worlds, strict=True):
            mean = np.append(1, world.mean)
            products = np.outer(mean, mean) + np.pad(world.cov, (1, 0))
            for name, node in network.nodes.items():
                cell = tuple(world.states[parent] for parent in node.parents)
                if name in counts:
                    counts[name][(*cell, world.states[name])] += weight
                else:
                    moments[name][cell] += weight * products[np.ix_(families[name], families[name])]
    parameters = {f"p_{name}": table / table.sum(axis=-1, keepdims=True) for name, table in counts.items()}
    for name, sums in moments.items():
        parameters |= _regression(network.nodes[name], sums)
    return loglik, parameters


def _regression(node, sums):
    inputs, outputs = slice(-node.size), slice(-node.size, None)
    weights = sums[..., outputs, inputs] @ np.linalg.inv(sums[..., inputs, inputs])
    found = {
        f"m_{node.name}": weights[..., 0],
        f"v_{node.name}": (sums[..., outputs, outputs] - weights @ sums[..., inputs, outputs]) / sums[..., :1, :1],
    }
    start = 1
    for parent, old in node.weights.items():
        found[f"w_{node.name}_{parent}"] = weights[..., start : (start := start + old.shape[-1])]
    return {name: found[name].reshape(old.shape) for name, old in node.parameters().items()}
