"""Forward-backward and Viterbi, interpreted and compiled, against enumeration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bndsl_compiler.exact.dynamic import chain, frontier
from bndsl_compiler.exact.dynamic.hmm import HMM, ForwardBackward, Viterbi
from bndsl_compiler.exact.dynamic.series import decode_series, smooth_series
from bndsl_compiler.exact.kernels.compilation import kernel_mode
from bndsl_compiler.exact.static.propagation import LogTable
from bndsl_compiler.ir.network import Ref
from tests.compiler.exact.dynamic.support import model, table, targets
from tests.oracles import paths
from tests.oracles.enumeration import posterior
from tests.oracles.random_networks import Continuous, Discrete, RandomNetwork

A, B, A1, B1, A2 = Ref("A"), Ref("B"), Ref("A", 1), Ref("B", 1), Ref("A", 2)
SHAPES = {  # the scopes of the factors, the interface before a step and after it, the sizes of A and B, the steps
    "plain": ([(A1, A)], (A1,), (A,), (3, 1), 5),
    "wide": ([(A1, A)], (A1,), (A,), (9, 1), 3),
    "factorial": ([(B1, B), (A1, A)], (A1, B1), (A, B), (2, 3), 4),
    "coupled": ([(B1, A1, A), (A, B1, B)], (B1, A1), (B, A), (2, 3), 4),
    "second-order": ([(A2, A1, A)], (A1, A2), (A, A1), (2, 1), 5),
}
HAZARDS = {  # the logs that a cell may be multiplied by, and the share of cells that are point masses
    "mild": ([0], 0),
    "zeros": ([0, 0, 0, -np.inf], 0),
    "edge-of-underflow": ([0, -300, -570, -640, -690, -740], 0),
    "far": ([0, -2000, -5000, -np.inf], 0),
    "point-masses": ([0, 0, 0, -900, 800, -np.inf], 0.3),
}


@pytest.fixture(autouse=True)
def separate_tables(monkeypatch):
    monkeypatch.setattr(frontier, "_SMALL_TABLE", 1)


def random_chain(shape, hazard, seed):
    """Return the model, and its logs and densities as whole tables of shape (steps, previous state, state)."""
    (scopes, before, after, counts, steps), (levels, share) = SHAPES[shape], HAZARDS[hazard]
    rng, sizes = np.random.default_rng(seed), {slot: counts[slot.name == "B"] for slot in (A, B, A1, B1, A2)}
    plan, tables = frontier.plan_frontier(scopes, before, after, sizes), []
    previous, state = np.indices((plan.schedule.states, plan.schedule.states))
    old = dict(zip(before, np.unravel_index(previous, [sizes[slot] for slot in before]), strict=True))
    new = dict(zip(after, np.unravel_index(state, [sizes[slot] for slot in after]), strict=True))
    agree = np.all([old[slot] == new[slot] if slot in new else previous >= 0 for slot in before], axis=0)
    whole = np.zeros((2, steps, plan.schedule.states, plan.schedule.states))
    whole[0, :, ~agree] = -np.inf
    for scope in (*(transition.scope for transition in plan.transitions), after):
        size = (*(sizes[slot] for slot in scope), steps)
        logs, densities = rng.normal(size=size) + rng.choice(levels, size), -1.0 * (rng.random(size) < share)
        tables.append(LogTable(logs, densities if share else None))
        cells = tuple((new | old)[slot] for slot in scope)
        whole += np.moveaxis([logs[cells], densities[cells]], -1, 1)
    return HMM(plan, plan.places([np.arange(steps)] * len(tables)), tables, [None] * len(tables)), whole


@np.errstate(all="ignore")
def answers(hmm):
    passes, weights = ForwardBackward(hmm), 1.0 + np.arange(len(hmm.places))
    smoothed, first = passes.backward(weights)
    filtered = passes.backward(smooth=False)[0][-1]
    return passes.logliks, Viterbi(hmm).path(), first, filtered, *(own / weights for own in smoothed)


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_both_modes_give_the_same_bits_and_match_enumeration(shape, hazard):
    for seed in range(6):
        hmm, whole = random_chain(shape, hazard, seed)
        with kernel_mode("interpreted"):
            logliks, path, first, filtered, *transitions, smoothed = found = answers(hmm)
        with kernel_mode("compiled"):
            for one, other in zip(found, answers(hmm), strict=True):
                assert_array_equal(one, other)
        expected = [paths.log_likelihood(*whole[:, : step + 1]) for step in range(len(logliks))]
        assert_allclose(logliks.cumsum(), expected, rtol=1e-12, atol=1e-11)
        if expected[-1] == -np.inf:
            continue
        pairs, (every, weights) = paths.pair_posteriors(*whole), paths.weighed_paths(*whole)
        assert_array_equal(path, every[weights.argmax()])
        with np.errstate(all="ignore"):
            assert Viterbi(hmm).log_joint == pytest.approx(whole[0, range(len(logliks)), path[:-1], path[1:]].sum())
        assert_allclose(first, pairs[0].sum(axis=1), atol=1e-10)
        assert_allclose(smoothed.reshape(len(first), -1).T, pairs.sum(axis=1), atol=1e-10)
        assert_allclose(filtered[..., 1].ravel(), paths.pair_posteriors(*whole[:, :2])[1].sum(axis=0), atol=1e-10)
        if shape in ("plain", "wide"):
            assert_allclose(np.moveaxis(transitions[0], -1, 0), pairs, atol=1e-10)


@np.errstate(all="ignore")
@pytest.mark.parametrize("levels", [[0], [-np.inf], [-200, -330], [-360, -700, -2000]], ids=str)
@pytest.mark.parametrize("states", [2, 9], ids=["unrolled", "wide"])
def test_the_plain_kernels_are_right_or_give_up(states, levels, both_modes):
    """Two pieces, the second of which starts from the first one's logs and may revive a state that had underflowed."""
    plan, steps, plain = frontier.dense_frontier(states), 2 if states > 2 else 6, 0
    for seed in range(25):
        rng, shapes = np.random.default_rng(seed), [(states, states, steps), (states, steps)]
        moves, outputs = (rng.normal(size=shape) + rng.choice([0, 0, 0, 0, *levels], shape) for shape in shapes)
        whole = np.moveaxis(moves + outputs, -1, 0), np.zeros((steps, states, states))
        if (expected := paths.log_likelihood(*whole)) == -np.inf:
            continue
        places, halves = plan.places([np.arange(steps // 2)] * 2), np.split(np.arange(steps), 2)
        one, two = (HMM(plan, places, [LogTable(t[..., own]) for t in (moves, outputs)], [None] * 2) for own in halves)
        first = ForwardBackward(one, only_last=True)
        second = ForwardBackward(two, first.filtered(steps // 2), only_last=True)
        assert_allclose(first.logliks.sum() + second.logliks.sum(), expected, rtol=1e-12)
        (later, _), last = second.backward()
        found = np.concatenate([first.backward(last=last)[0][0], later], axis=-1)
        assert_allclose(np.moveaxis(found, -1, 0), paths.pair_posteriors(*whole), atol=1e-10)
        plain += first._plain + second._plain
    assert plain >= 3


@pytest.mark.parametrize("columns", [[0, 1, 1], [1, 0, 1]], ids=str)
def test_the_pairs_of_steps_that_share_a_wide_table_add_up(columns, both_modes):
    rng, plan, weights = np.random.default_rng(0), frontier.dense_frontier(9), np.array([2.0, 3, 5])
    moves, outputs, columns = rng.normal(size=(9, 9, 2)), rng.normal(size=(9, 3)), np.array(columns)
    hmm = HMM(plan, plan.places([columns, np.arange(3)]), [LogTable(moves), LogTable(outputs)], [columns, None])
    (found, _), _ = ForwardBackward(hmm, only_last=True).backward(weights)
    pairs = paths.pair_posteriors(np.moveaxis(moves[..., columns] + outputs, -1, 0), np.zeros((3, 9, 9)))
    assert_allclose(found, np.einsum("tij,t,tc->ijc", pairs, weights, np.eye(2)[columns]), atol=1e-12)


@pytest.mark.parametrize("piece", [1, 100])
@pytest.mark.parametrize("noise", [1.0, 0.0], ids=["densities", "point-mass"])
def test_variables_within_a_step_match_enumeration(noise, piece, both_modes, monkeypatch):
    """`F` lies between two steps of `Z`, and `M` below it. A component of `Y` may have no noise."""
    monkeypatch.setattr(chain, "_MOST_PIECE", piece)
    rng, values = np.random.default_rng(0), [0.3, 2.0, -1.0]
    f, a, w = (rng.dirichlet(np.ones(2), size) for size in (2, (2, 2), 2))
    mu, v = np.array([[0, 2.0], [1, -1]]), np.array([[1, noise], [4, 1]])
    network, parameters = model(
        "hidden Z : 1..2; hidden F : 1..2; hidden M : 1..2; Z[1] ~ Cat([0.3, 0.7]); F[1] ~ Cat([0.5, 0.5]);"
        "F[t] ~ Cat(f[Z[t-1]]); Z[t] ~ Cat(a[F[t], Z[t-1]]); M[t] ~ Cat(w[Z[t]]);"
        "Y[t] ~ N(mu[Z[t], M[t]], v[Z[t], M[t]])",
        f=f,
        a=a,
        w=w,
        mu=mu,
        v=v,
    )
    nodes = [Discrete("F0", (), np.array([0.5, 0.5])), Discrete("Z0", (), np.array([0.3, 0.7]))]
    for t in range(3):
        nodes += [Discrete(f"F{t}", (f"Z{t - 1}",), f), Discrete(f"Z{t}", (f"F{t}", f"Z{t - 1}"), a)] * (t > 0)
        nodes.append(Discrete(f"M{t}", (f"Z{t}",), w))
        nodes.append(Continuous(f"Y{t}", (f"Z{t}", f"M{t}"), mu[..., None], {}, np.sqrt(v)[..., None, None]))
    truth = posterior(RandomNetwork({node.name: node for node in nodes}), {f"Y{t}": [values[t]] for t in range(3)})
    found = smooth_series(network, parameters, table(Y=values), targets("Z", "F", "M"))
    assert found.logliks.sum() == pytest.approx(truth.log_evidence, abs=1e-12)
    for name, probs in found.marginals.items():
        assert_allclose(probs.T, [truth.probs(f"{name}{t}") for t in range(3)], atol=1e-12)
    path = decode_series(network, parameters, table(Y=values), targets("Z", "M"))
    joint = truth.probs(*(f"{name}{t}" for name in "ZM" for t in range(3)))
    assert (*path.states["Z"], *path.states["M"]) == np.unravel_index(joint.argmax(), joint.shape)
    assert path.log_prob == pytest.approx(np.log(joint.max()), abs=1e-12)
