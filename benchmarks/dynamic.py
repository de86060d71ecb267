"""Dynamic networks: bndsl beside hmmlearn and statsmodels, through the public API, in CPU time on one thread.

    python benchmarks/dynamic.py [hmm] [kalman] [scaling]

Answers are compared before times.
"""

from timing import report, run_chosen, seconds

# isort: split

import tracemalloc

import numpy as np
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

import bndsl

STEPS, EM_STEPS, STATES = 100_000, 10, 8
TRANSITIONS = 0.8 * np.eye(STATES) + 0.2 * np.random.default_rng(0).dirichlet(np.ones(STATES), STATES)
MEANS = 2.0 * np.arange(STATES)
HMM = f"""
hidden Z : 1..{STATES}
Z[1] ~ Cat(pi)
Z[t] ~ Cat(A[Z[t-1]])
Y[t] ~ N(mu[Z[t]], v[Z[t]])
pi = {[1 / STATES] * STATES}
A = {TRANSITIONS.tolist()}
mu = {MEANS.tolist()}
v = 1
"""
MOTION, SENSOR, SENSOR_NOISE = np.eye(4) + np.eye(4, k=2), np.eye(2, 4), np.array([[1, 0.3], [0.3, 0.5]])
TRACKER = f"""
hidden X : real[4]
Y : real[2]
X[1] ~ N(0, 10)
X[t] ~ N(A·X[t-1], 0.1)
Y[t] ~ N(C·X[t], R)
A = {MOTION.tolist()}
C = {SENSOR.tolist()}
R = {SENSOR_NOISE.tolist()}
"""


def series(model, steps, empty=0.0):
    """The columns of `Y`, with a share of the rows empty."""
    frame = model.sample(1, length=steps)
    holes = np.random.default_rng(0).random(steps) < empty
    return {name: np.where(holes, np.nan, frame[name].to_numpy()) for name in frame.columns if name[0] == "Y"}


def hmm():
    model = bndsl.loads(HMM)
    data = series(model, STEPS)

    def ours(steps=EM_STEPS):
        return model.learn(data, iterations=steps, tolerance=0).model.parameters

    def theirs(steps=EM_STEPS):
        peer = GaussianHMM(STATES, covars_prior=0, n_iter=steps, tol=-1, init_params="", implementation="scaling")
        peer.startprob_, peer.transmat_ = np.full(STATES, 1 / STATES), TRANSITIONS
        peer.means_, peer.covars_ = MEANS[:, None], np.ones((STATES, 1))
        return peer.fit(data["Y"][:, None])

    found, expected = ours(), theirs()
    assert_allclose(found["A"], expected.transmat_, atol=1e-7)
    assert_allclose([found["mu"], found["v"]], [expected.means_.ravel(), expected.covars_.ravel()], atol=1e-7)
    many, one = np.reshape(seconds(ours, theirs, lambda: ours(1), lambda: theirs(1), repeats=3), (2, 2))
    times = (many - one) / (EM_STEPS - 1)  # without what each does once
    report(f"HMM, {STATES} states, {STEPS:,} steps: one EM step", *times, "1.5×")


def kalman():
    for empty, label, target in ((0.0, "", "10×"), (0.1, ", a tenth empty", "5×")):
        report(f"Kalman smoother, {STEPS:,} steps{label}", *smoother_times(empty), target)


def smoother_times(empty):
    model = bndsl.loads(TRACKER)
    data = series(model, STEPS, empty)

    def ours():
        found = model.smooth(data)["X"]
        return found.mean, found.cov

    def theirs():
        peer = KalmanSmoother(2, 4, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)
        peer.bind(np.column_stack(list(data.values())))
        peer["design"], peer["obs_cov"], peer["transition"] = SENSOR, SENSOR_NOISE, MOTION
        peer["selection"], peer["state_cov"] = np.eye(4), 0.1 * np.eye(4)
        peer.initialize_known(np.zeros(4), 10 * np.eye(4))
        found = peer.smooth()
        return found.smoothed_state.T, found.smoothed_state_cov.T

    for found, expected in zip(ours(), theirs(), strict=True):
        assert_allclose(found, expected, rtol=1e-7, atol=1e-7)
    return seconds(ours, theirs)


def scaling():
    for label, text, empty in (("HMM", HMM, 0), ("Kalman", TRACKER, 0), ("Kalman, a tenth empty", TRACKER, 0.1)):
        model = bndsl.loads(text)
        works = [lambda m=model, d=series(model, steps, empty): m.smooth(d) for steps in (STEPS, 10 * STEPS)]  # noqa: B008
        check_sound(works[1]())
        (short, long), (little, much) = seconds(*works, repeats=3), map(peak_memory, works)
        ratios = f"{long / short:.1f}× the time and {much / little:.1f}× the memory of a tenth"
        print(f"{label + ', a million steps':<40} {long:>5.2f} s {much / 2**20:>5.0f} MiB: {ratios}   target 12×")


def check_sound(smoothed):
    assert np.isfinite(smoothed.loglik)
    for marginal in smoothed.values():
        if hasattr(marginal, "probs"):
            assert_allclose(sum(marginal.probs.values()), 1, rtol=1e-12)
        else:
            assert np.isfinite(marginal.mean).all()
            np.linalg.cholesky(marginal.cov)


def peak_memory(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    run_chosen(hmm, kalman, scaling)
