"""Whole fits on which nothing may be tuned. They show whether a gain on those of `fits.py` is general."""

import numpy as np
import statsmodels.api as sm
from sklearn import datasets
from sklearn.preprocessing import scale

from jobs import JOBS, job
from jobs.fits import (
    LEVEL,
    TREND_AND_SEASON,
    factors,
    growth_of,
    mixture,
    random_intercept,
    regimes,
    regression,
    structural,
    table,
)

JOBS.clear()  # of the fits that the import has listed


@job("`learn` a local level: inflation", "statsmodels")
def _():
    return structural(LEVEL, table("macrodata").infl.to_numpy(), "llevel")


@job("`learn` a trend and a season: the last 20 years of El Niño", "statsmodels")
def _():
    y = table("elnino").drop(columns="YEAR").to_numpy()[-20:].ravel()
    return structural(TREND_AND_SEASON, y, "lltrend", seasonal=12)


@job("`learn` two regimes: investment growth", "statsmodels")
def _():
    return regimes(growth_of("realinv"))


@job("`learn` a random intercept: the costs of 210 travellers", "statsmodels")
def _():
    return random_intercept(table("modechoice"), "gc", ["invt", "ttme"], "individual")


@job("`learn` two Gaussians from ten starts: six columns of breast cancer", "scikit-learn")
def _():
    return mixture(scale(np.log(datasets.load_breast_cancer().data[:, [0, 1, 4, 5, 8, 9]])), 2)


@job("`learn` two factors of 13 columns: wine", "scikit-learn")
def _():
    return factors(scale(datasets.load_wine().data), 2)


@job("`learn` a logistic regression, 944 rows: votes", "statsmodels")
def _():
    frame = table("anes96")[["selfLR", "ClinLR", "DoleLR", "age", "educ", "income", "vote"]]
    return regression(frame.rename(columns={"vote": "y"}), "y : 0..1\ny ~ Cat(softmax({}))", sm.Logit, disp=0)


@job("`learn` a Poisson regression, 303 rows: pupils above the median", "statsmodels")
def _():
    frame = table("star98")[["LOWINC", "PERASIAN", "PERBLACK", "AVSALK", "NABOVE"]].rename(columns={"NABOVE": "y"})
    return regression(frame, "y ~ Poisson(exp({}))", sm.Poisson, disp=0)
