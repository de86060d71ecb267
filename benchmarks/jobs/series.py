"""The steps of dynamic networks, with known parameters or a fixed number of EM steps."""

import numpy as np
import statsmodels.api as sm
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother

import bndsl
from jobs import Race, job, unplanned
from jobs.fits import LEVEL, REGIMES, TREND_AND_SEASON, monthly_co2, table

STATE_SPACE = """
hidden X : real[{states}]
y : real[{sensors}]
X[1] ~ N(0, P)
X[t] ~ N(A·X[t-1], Q)
y[t] ~ N(C·X[t], R)
"""


def hmm(states):
    transitions = 0.8 * np.eye(states) + 0.2 * np.random.default_rng(0).dirichlet(np.ones(states), states)
    return bndsl.loads(REGIMES.format(states)).with_values(
        p=np.full(states, 1 / states), A=transitions, mu=2.0 * np.arange(states), v=np.ones(states)
    )


def peer_hmm(model):
    values, states = model.parameters, len(model.parameters["p"])
    peer = GaussianHMM(states, covars_prior=0, n_iter=10, tol=-np.inf, init_params="", implementation="scaling")
    peer.startprob_, peer.transmat_ = values["p"], values["A"]
    peer.means_, peer.covars_ = values["mu"][:, None], values["v"][:, None]
    return peer


def state_space(**matrices):
    sensors, states = matrices["C"].shape
    return bndsl.loads(STATE_SPACE.format(states=states, sensors=sensors)).with_values(matrices)


def tracker(states, noise=1.0):
    """Positions and their speeds, of which the positions are measured."""
    sensors, identity = states // 2, np.eye(states)
    motion, errors = identity + np.eye(states, k=sensors), np.diag(np.linspace(0.7, 0.2, sensors)) + 0.3
    return state_space(A=motion, C=identity[:sensors], P=10 * identity, Q=0.1 * identity, R=noise * errors)


def seasons(start):
    """A local linear trend and a monthly season: 13 states, of which only three have noise."""
    motion = np.eye(13, k=-1)
    motion[:3] = [[1, 1, *[0] * 11], [0, 1, *[0] * 11], [0, 0, *[-1] * 11]]
    design, noise = np.array([[1.0, 0, 1, *[0] * 10]]), np.diag([0.1, 0.01, 0.05, *[0] * 10])
    return state_space(A=motion, C=design, P=start * np.eye(13), Q=noise, R=np.eye(1))


def simulated(model, steps, missing=0.0):
    frame = model.sample(1, length=steps)
    gaps = np.random.default_rng(0).random(steps) < missing
    return {name: np.where(gaps, np.nan, frame[name].to_numpy()) for name in frame.columns if name[0] == "y"}


def smoother(model, steps, missing=0.1):
    data, values = simulated(model, steps, missing), model.parameters
    sensors, states = values["C"].shape

    def theirs():
        peer = KalmanSmoother(sensors, states, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)
        peer.bind(np.column_stack(list(data.values())))
        peer["design"], peer["obs_cov"], peer["transition"] = values["C"], values["R"], values["A"]
        peer["selection"], peer["state_cov"] = np.eye(states), values["Q"]
        peer.initialize_known(np.zeros(states), values["P"])
        return peer.smooth()

    def ours():
        found = model.smooth(data)["X"]
        return found.mean, found.cov

    def check(ours, theirs):  # a vague start costs the peer digits in the first rows
        for found, expected in zip(ours, (theirs.smoothed_state.T, theirs.smoothed_state_cov.T), strict=True):
            assert_allclose(found[50:], expected[50:], rtol=1e-5, atol=1e-5)

    return Race(ours, theirs, check)


@job(
    "`learn` by ten EM steps: an HMM of {} states, {:,} steps",
    "hmmlearn",
    ((4, 3000), (2, 100_000), (8, 100_000), (32, 30_000)),
)
def _(states, steps):
    data = simulated(model := hmm(states), steps)
    return Race(
        lambda: model.learn(data, iterations=10, tolerance=0).parameters["A"],
        lambda: peer_hmm(model).fit(data["y"][:, None]).transmat_,
    )


@job("`decode`: an HMM of {} states, {:,} steps", "hmmlearn", ((4, 3000), (8, 100_000)))
def _(states, steps):
    data = simulated(model := hmm(states), steps)

    def check(ours, theirs):
        assert [int(state) - 1 for state in ours["S"]] == theirs.tolist()

    return Race(lambda: model.decode(data), lambda: peer_hmm(model).predict(data["y"][:, None]), check)


@job("`score`: an HMM of 4 states, 30,000 steps", "hmmlearn")
def _():
    data = simulated(model := hmm(4), 30_000)
    return Race(lambda: model.score(data).loglik, lambda: peer_hmm(model).score(data["y"][:, None]))


@job("`smooth`: an HMM of 4 states, 30,000 steps in sequences of {:,}", "hmmlearn", (100, 30_000))
def _(length):
    data = simulated(model := hmm(4), 30_000) | {"id": np.arange(30_000) // length}
    return Race(
        lambda: np.column_stack(list(model.smooth(data, by="id")["S"].probs.values())),
        lambda: peer_hmm(model).predict_proba(data["y"][:, None], [length] * (30_000 // length)),
    )


@job(
    "`smooth`, a tenth missing: {} states, {:,} steps",
    "statsmodels",
    ((2, 200), (4, 3000), (4, 30_000), (16, 10_000), (50, 1000)),
)
def _(states, steps):
    return smoother(tracker(states), steps)


@job("`smooth`, a tenth missing: a trend and a season of first variance {:g}, 500 steps", "statsmodels", (10, 1e6))
def _(start):
    return smoother(seasons(start), 500)


@job("`smooth`, a tenth missing: 4 states observed without noise, 30,000 steps", "statsmodels")
def _():
    return smoother(tracker(4, noise=0.0), 30_000)


@job("`smooth`: 4 states, 100,000 steps", "statsmodels")
def _():
    return smoother(tracker(4), 100_000, missing=0.0)


@job("`filter` a local level: the Nile", "statsmodels")
def _():
    y, model = table("nile").volume.to_numpy(), bndsl.loads(LEVEL).with_values(noise=15099, drift=1469)
    return Race(
        lambda: unplanned(model).filter({"y": y})["level"].mean[50:],
        lambda: sm.tsa.UnobservedComponents(y, "llevel").filter([15099, 1469]).filtered_state[0, 50:],
    )


@job("`forecast` a trend and a season: monthly CO2", "statsmodels")
def _():
    y, variances = monthly_co2(), {"noise": 0.02, "drift": 0.05, "bend": 1e-5, "wander": 1e-4}
    model, values = bndsl.loads(TREND_AND_SEASON).with_values(variances), list(variances.values())
    return Race(
        lambda: unplanned(model).forecast({"y": y}, "y", horizon=24)["y"].mean,
        lambda: sm.tsa.UnobservedComponents(y, "lltrend", seasonal=12).filter(values).forecast(24),
    )
