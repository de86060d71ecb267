"""Whole fits with default settings on both sides, on data that ships with statsmodels and scikit-learn."""

import logging
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from hmmlearn.hmm import GaussianHMM
from scipy.special import expit, ndtr
from sklearn import datasets
from sklearn.decomposition import FactorAnalysis
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import scale

from jobs import components, job, linear, whole_fit

MODELS = Path(__file__).parents[2] / "models"
LEVEL = "hidden level\nlevel[1] ~ N(0, 1e7)\nlevel[t] ~ N(level[t-1], drift)\ny[t] ~ N(level[t], noise)"
SEASON = """
hidden season
season[1..11] ~ N(0, 1e6)
season[t] ~ N(-sum(season[t-11..t-1]), wander)
y[t] ~ N(level[t] + season[t], noise)
"""
LEVEL_AND_SEASON = "hidden level\nlevel[1] ~ N(0, 1e6)\nlevel[t] ~ N(level[t-1], drift)" + SEASON
TREND_AND_SEASON = f"""
hidden level, slope
level[1] ~ N(0, 1e6)
slope[1] ~ N(0, 1e6)
level[t] ~ N(level[t-1] + slope[t-1], drift)
slope[t] ~ N(slope[t-1], bend)
{SEASON}"""
REGIMES = "hidden S : 1..{}\nS[1] ~ Cat(p)\nS[t] ~ Cat(A[S[t-1]])\ny[t] ~ N(mu[S[t]], v[S[t]])"
MIXTURE = "hidden K : 1..{}\nX : real[{}]\nK ~ Cat(p)\nX ~ N(mu[K], S[K])"
FACTORS = "hidden Z : real[{}]\nX : real[{}]\nZ ~ N(0, 1)\nX ~ N(m + W·Z, Psi)\ndiag Psi"
_VARIANCES = {"irregular": "noise", "level": "drift", "trend": "bend", "seasonal": "wander"}


def table(name):
    return getattr(sm.datasets, name).load_pandas().data


def monthly_co2():
    return table("co2").co2.resample("MS").mean().to_numpy()


def growth_of(name):
    return 100 * np.diff(np.log(table("macrodata")[name].to_numpy()))


def structural(text, y, *form, **parts):
    def variances(fit):
        pairs = zip(fit.param_names, fit.params, strict=True)
        return {_VARIANCES[name.removeprefix("sigma2.")]: value for name, value in pairs}

    return whole_fit(text, {"y": y}, lambda: sm.tsa.UnobservedComponents(y, *form, **parts).fit(disp=0), variances)


def regimes(y):
    def theirs():
        return sm.tsa.MarkovRegression(y, 2, switching_variance=True).fit().llf

    return whole_fit(REGIMES.format(2), {"y": y}, theirs)


def random_intercept(frame, y, inputs, group):
    terms = linear(inputs) + " + u"
    for name in inputs:
        terms = terms.replace(f"·{name} ", f"·{name}[t] ")
    text = f"hidden u\ninput {', '.join(inputs)}\nu ~ N(0, spread)\n{y}[t] ~ N({terms}, noise)"
    design = sm.add_constant(frame[inputs])
    return whole_fit(text, frame, lambda: sm.MixedLM(frame[y], design, frame[group]).fit(reml=False).llf, by=group)


def mixture(points, size):
    def theirs():
        return GaussianMixture(size, n_init=10, random_state=0).fit(points).score(points) * len(points)

    return whole_fit(MIXTURE.format(size, points.shape[1]), components(points), theirs, restarts=10)


def hmm(y, size, starts, **options):
    """The peer takes so many starts. Its default is to stop after ten steps, so it is allowed more."""
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)

    def theirs():
        fits = (GaussianHMM(size, n_iter=1000, random_state=seed).fit(y[:, None]) for seed in range(starts))
        return max(fit.score(y[:, None]) for fit in fits)

    return whole_fit(REGIMES.format(size), {"y": y}, theirs, **options)


def factors(points, size):
    def theirs():
        return FactorAnalysis(size).fit(points).loglike_[-1]

    return whole_fit(FACTORS.format(size, points.shape[1]), components(points), theirs)


def regression(frame, line, peer, **options):
    """The column `y` depends on all the others, through the `{}` of the model's line. Both start from the frame."""
    inputs = list(frame.columns.drop("y"))
    text = f"input {', '.join(inputs)}\n{line.format(linear(inputs))}"

    def theirs():  # the peer is quicker on arrays than on frames or formulas
        design = sm.add_constant(frame[inputs].to_numpy(float))
        return peer(frame["y"].to_numpy(), design).fit(**options).llf

    return whole_fit(text, frame, theirs)


@job("`learn` a local level: the Nile", "statsmodels")
def _():
    return structural(LEVEL, table("nile").volume.to_numpy(), "llevel")


@job("`learn` a trend and a season: monthly CO2", "statsmodels")
def _():
    return structural(TREND_AND_SEASON, monthly_co2(), "lltrend", seasonal=12)


@job("`learn` a level and a season whose best variance is 0: El Niño", "statsmodels")
def _():
    return structural(LEVEL_AND_SEASON, table("elnino").drop(columns="YEAR").to_numpy().ravel(), "llevel", seasonal=12)


@job("`learn` two regimes: GDP growth", "statsmodels")
def _():
    return regimes(growth_of("realgdp"))


@job("`learn` Hamilton's switching autoregression of order 4: GNP growth", "statsmodels")
def _():
    text, frame = (MODELS / "hamilton.bn").read_text(encoding="utf-8"), pd.read_csv(MODELS / "hamilton.csv")

    def theirs():
        return sm.tsa.MarkovAutoregression(frame.growth.to_numpy(), 2, 4, switching_ar=False).fit().llf

    return whole_fit(text.partition("\ndata ")[0], frame, theirs)


@job("`learn` a random intercept: Grunfeld", "statsmodels")
def _():
    return random_intercept(table("grunfeld"), "invest", ["value", "capital"], "firm")


@job("`learn` three Gaussians from ten starts: iris", "scikit-learn")
def _():
    return mixture(datasets.load_iris().data, 3)


@job("`learn` three factors of 30 columns: breast cancer", "scikit-learn")
def _():
    return factors(scale(datasets.load_breast_cancer().data), 3)


@job("`learn` a logistic regression, 6,366 rows: affairs", "statsmodels")
def _():
    frame = table("fair")
    frame = frame.assign(y=(frame.pop("affairs") > 0).astype(int))
    return regression(frame, "y : 0..1\ny ~ Cat(softmax({}))", sm.Logit, disp=0)


@job("`learn` a softmax of seven states, 944 rows: party", "statsmodels")
def _():
    frame = table("anes96")[["logpopul", "selfLR", "age", "educ", "income", "PID"]].rename(columns={"PID": "y"})
    return regression(frame, "y : 0..6\ny ~ Cat(softmax({}))", sm.MNLogit, disp=0)


@job("`learn` a Poisson regression, 20,190 rows: visits to a doctor", "statsmodels")
def _():
    return regression(table("randhie").rename(columns={"mdvis": "y"}), "y ~ Poisson(exp({}))", sm.Poisson, disp=0)


GLMS = {  # the line, a draw of the response from the linear predictor, and the peer
    "logistic": ("y : 0..1\ny ~ Bernoulli(logistic({}))", lambda rng, eta: rng.binomial(1, expit(eta)), sm.Logit),
    "probit": ("y : 0..1\ny ~ Bernoulli(Phi({}))", lambda rng, eta: rng.binomial(1, ndtr(eta)), sm.Probit),
    "Poisson": ("y ~ Poisson(exp({}))", lambda rng, eta: rng.poisson(np.exp(eta)), sm.Poisson),
    "binomial": (
        "y ~ Binomial(10, logistic({}))",
        lambda rng, eta: rng.binomial(10, expit(eta)),
        lambda y, design: sm.GLM(np.column_stack([y, 10 - y]), design, sm.families.Binomial()),
    ),
    "negative binomial": (
        "y ~ NegBinomial(mean = exp({}), shape = k)",
        lambda rng, eta: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        sm.NegativeBinomial,
    ),
    "gamma": (
        "y ~ Gamma(shape = k, mean = exp({}))",
        lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
        lambda y, design: sm.GLM(y, design, sm.families.Gamma(sm.families.links.Log())),
    ),
}


GLM_ROWS = (500, 20_000, 1_000_000)


@job("`learn` a GLM of five inputs: {}, {:,} rows", "statsmodels", product(GLMS, GLM_ROWS))
def _(family, rows):
    return glm(family, rows)


@job(
    "`learn` a GLM of five inputs, and read its standard errors: {}, {:,} rows",
    "statsmodels",
    product(["logistic"], GLM_ROWS),
)
def _(family, rows):
    race = glm(family, rows)  # the peer's fit includes them

    def ours():
        fit = race.ours()
        assert fit.standard_errors
        return fit

    return race._replace(ours=ours)


def glm(family, rows):
    (line, draw, peer), rng = GLMS[family], np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 5)), columns=[f"x{number}" for number in range(5)])
    frame["y"] = draw(rng, 0.5 + frame.to_numpy() @ [0.5, -0.4, 0.3, 0.2, 0])
    return regression(frame, line, peer, disp=0)


@job("`learn` a linear regression, 442 rows: diabetes", "statsmodels")
def _():
    frame = datasets.load_diabetes(as_frame=True).frame.rename(columns={"target": "y"})
    return regression(frame, "y ~ N({}, v)", sm.OLS)


@job("`learn` an autoregression: sunspots", "statsmodels")
def _():
    y = table("sunspots").SUNACTIVITY.to_numpy()

    def values(fit):
        return dict(zip(("b", "w1", "w2", "v"), (*fit.params, fit.sigma2), strict=True))

    text = "y[1..2] ~ N(0, 1e4)\ny[t] ~ N(b + w1·y[t-1] + w2·y[t-2], v)"
    return whole_fit(text, pd.DataFrame({"y": y}), lambda: sm.tsa.AutoReg(y, 2).fit(), values)


@job("`learn` an HMM of three states, against one start: sunspots", "hmmlearn")
def _():
    return hmm(table("sunspots").SUNACTIVITY.to_numpy(), 3, starts=1)


@job("`learn` an HMM of three states from ten starts: sunspots", "hmmlearn")
def _():
    return hmm(table("sunspots").SUNACTIVITY.to_numpy(), 3, starts=10, restarts=10)
