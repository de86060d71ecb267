"""The posterior of a `RandomNetwork`: one dense joint Gaussian for every combination of all its discrete states."""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np


@dataclass(frozen=True)
class World:
    """One combination of states, with the posterior of all continuous components, stacked in the network's order."""

    states: dict[str, int]
    log_weight: float
    densities: int  # how many of the given components were not certain
    mean: np.ndarray
    cov: np.ndarray


@dataclass(frozen=True)
class Posterior:
    network: object
    worlds: list[World]  # the possible ones with the fewest densities; none where the evidence is impossible
    hit_point_mass: bool  # then `log_evidence` depends on the order in which the components are taken

    @property
    def log_evidence(self):
        return float(np.logaddexp.reduce([world.log_weight for world in self.worlds], initial=-np.inf))

    @property
    def weights(self):
        return np.exp(np.array([world.log_weight for world in self.worlds]) - self.log_evidence)

    def probs(self, *names):
        table = np.zeros([self.network.nodes[name].size for name in names])
        for weight, world in zip(self.weights, self.worlds, strict=True):
            table[tuple(world.states[name] for name in names)] += weight
        return table

    def mixture(self, *names):
        """Weights, means and covariances of the stacked variables, one for each world."""
        index = np.concatenate([places(self.network)[name] for name in names])
        means = np.array([world.mean[index] for world in self.worlds])
        return self.weights, means, np.array([world.cov[np.ix_(index, index)] for world in self.worlds])

    def moments(self, *names):
        weights, means, covs = self.mixture(*names)
        mean = weights @ means
        return mean, sum(w * (c + np.outer(m - mean, m - mean)) for w, m, c in zip(weights, means, covs, strict=True))

    def above(self, name, component, threshold):
        total = 0.0
        for weight, mean, cov in zip(*self.mixture(name), strict=True):
            gap, variance = threshold - mean[component], cov[component, component]
            total += weight * (math.erfc(gap / math.sqrt(2 * variance)) / 2 if variance > 0 else gap < 0)
        return total


def places(network):
    """Where each continuous variable's components stand in a world's mean."""
    ends = np.cumsum([network.nodes[name].size for name in network.continuous])
    return {
        name: np.arange(end - network.nodes[name].size, end) for name, end in zip(network.continuous, ends, strict=True)
    }


def posterior(network, given=None, likelihoods=None, do=None, rational=False):
    """`given` and `do` map names to a state (-1 for none) or to components (NaN for none).

    With `rational`, the Gaussians are computed in fractions, so that no variance is too small or too large.
    """
    given, likelihoods, do = given or {}, likelihoods or {}, do or {}
    number = np.vectorize(Fraction, otypes=[object]) if rational else np.asarray
    known = {name: state for name, state in (given | do).items() if name in network.discrete and state >= 0}
    choices = [[known[name]] if name in known else range(network.nodes[name].size) for name in network.discrete]
    values = {
        place: value
        for name, own in places(network).items()
        if name in given
        for place, value in zip(own, given[name], strict=True)
        if not math.isnan(value)
    }
    worlds = []
    for combination in itertools.product(*choices):
        states = dict(zip(network.discrete, combination, strict=True))
        chances = [weights[states[name]] for name, weights in likelihoods.items()]
        for node in (network.nodes[name] for name in network.discrete if name not in do):
            chances.append(node.table[(*(states[parent] for parent in node.parents), states[node.name])])
        if all(chances) and (found := _condition(*_prior(network, states, do, number), values, rational)):
            log_density, *gaussian = found
            worlds.append(World(states, sum(map(math.log, chances)) + log_density, *gaussian))
    fewest = min((world.densities for world in worlds), default=0)
    return Posterior(network, [world for world in worlds if world.densities == fewest], fewest < len(values))


def _prior(network, states, do, number):
    index = places(network)
    size = sum(map(len, index.values()))
    mean, root = number(np.zeros(size)), number(np.zeros((size, size)))
    for name, own in index.items():
        node = network.nodes[name]
        at = tuple(states[parent] for parent in node.parents)
        mean[own] = number(np.asarray(do.get(name, node.offset[at]), dtype=float))
        if name not in do:
            root[np.ix_(own, own)] = number(node.root[at])
            for parent, weights in node.weights.items():
                mean[own] += number(weights[at]) @ mean[index[parent]]
                root[own] += number(weights[at]) @ root[index[parent]]
    return mean, root @ root.T


def _condition(mean, cov, values, rational):
    """The log density, the count of densities, the mean and the covariance; None if a certain value is missed."""
    log_density, densities, tolerance = 0.0, 0, 0 if rational else 1e-9
    for place, value in values.items():
        variance, gap = cov[place, place], (Fraction(value) if rational else value) - mean[place]
        if variance <= tolerance:
            if abs(gap) > 100 * tolerance:
                return None
            continue
        log_density -= (math.log(2 * math.pi * variance) + gap * gap / variance) / 2
        densities += 1
        mean = mean + cov[place] * gap / variance
        cov = cov - np.outer(cov[place], cov[place]) / variance
    return log_density, densities, mean.astype(float), cov.astype(float)
