"""The numerics of each family of distributions. `ir.distributions` has their signatures."""

from __future__ import annotations

from bndsl_compiler.exact.distributions.base import Numeric, TableFamily, Univariate
from bndsl_compiler.exact.distributions.categorical import Bernoulli, BinaryLogit, Categorical, Ordinal
from bndsl_compiler.exact.distributions.counts import Binomial, NegBinomial, Poisson
from bndsl_compiler.exact.distributions.positive import Beta, BetaByMean, Exponential, Gamma, LogNormal, Weibull
from bndsl_compiler.exact.distributions.real import Normal, StudentT, Uniform

# The keys are those of `FAMILIES`. The linear Gaussian role has one family, which is `node_scope.linear_gaussian`.
TABLES: dict[str, TableFamily] = {"Cat": Categorical(), "Bernoulli": Bernoulli()}
NUMERIC: dict[str, Numeric] = {
    "Normal": Normal(),
    "Binomial": Binomial(),
    "Poisson": Poisson(),
    "NegBinomial": NegBinomial(),
    "StudentT": StudentT(),
    "LogNormal": LogNormal(),
    "Gamma": Gamma(),
    "GammaByRate": Gamma(by_rate=True),
    "Exponential": Exponential(),
    "ExponentialByRate": Exponential(by_rate=True),
    "Weibull": Weibull(),
    "Beta": Beta(),
    "BetaByMean": BetaByMean(),
    "Uniform": Uniform(),
}
ORDINAL = Ordinal()
UNIVARIATE: dict[str, Univariate] = {**NUMERIC, "Bernoulli": BinaryLogit(), "Ordinal": ORDINAL}
