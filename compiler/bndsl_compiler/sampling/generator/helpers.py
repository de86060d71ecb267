"""Functions and classes that are copied, as text, into each generated module that calls them."""

import warnings
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import special

STATES: dict[str, tuple[str, ...]] = {}
COMPONENTS: dict[str, tuple[str, ...]] = {}
SERIES: tuple[str, ...] = ()
NODES: tuple[str, ...] = ()
PLATES: dict[str, tuple[str, ...]] = {}
PLATED: dict[str, tuple[str, ...]] = {}


def row_shape(data: dict, rows: int | None) -> tuple[int, ...]:
    """Return the batch shape: (rows,), as requested or as the data has it, or () for a single draw."""
    shapes = [
        np.shape(column)[name in SERIES : np.ndim(column) - (name in COMPONENTS)] for name, column in data.items()
    ]
    return np.broadcast_shapes(() if rows is None else (rows,), *shapes)


def observations(data: dict) -> dict:
    """Return, for each variable, the arguments of `numpyro.sample` that observe its column, except missing values."""
    given: dict = defaultdict(dict)
    for name, column in data.items():
        is_traced = isinstance(column, jax.core.Tracer)
        if name in STATES and not is_traced and np.isnan(column).any():
            column = np.nan_to_num(column, nan=-1)
        given[name]["obs"] = jnp.asarray(column, int if name in STATES else float)
        if is_traced:
            continue
        missing = np.asarray(column) < 0 if name in STATES else np.isnan(column)
        if name in COMPONENTS:
            if (missing.any(-1) != missing.all(-1)).any():
                raise ValueError(f"NumPyro cannot condition on a part of the vector {name!r}")
            missing = missing.all(-1)
        if missing.any():
            given[name]["obs_mask"] = jnp.asarray(~missing)
    return given


def complete(given: dict, *names: str) -> bool:
    return all(set(given[name]) == {"obs"} for name in names)


def draw(name: str, d: Any, obs: Any = None, obs_mask: Any = None, counted: Any = True, impute: bool = True) -> Any:
    """Return a random variable's value. A missing one is latent, or without `impute` adds nothing to the density."""
    if obs is None:
        return numpyro.sample(name, uncensored(d).mask(counted))
    if obs_mask is None or not impute:
        return numpyro.sample(name, d.mask(counted if obs_mask is None else obs_mask & counted), obs=obs)
    numpyro.sample(f"{name}_observed", d.mask(obs_mask & counted), obs=obs)
    drawn = numpyro.sample(f"{name}_unobserved", uncensored(d).mask(~obs_mask & counted))
    if not d.support.is_discrete:  # NUTS also moves the entries that are not used, so they need a proper density
        transform = dist.biject_to(d.support)
        free = transform.inv(drawn)
        logs = -(free**2).sum(tuple(range(-d.event_dim, 0))) / 2 - transform.log_abs_det_jacobian(free, drawn)
        numpyro.factor(f"{name}_unused", jnp.where(obs_mask, logs, 0))
    return numpyro.deterministic(name, jnp.where(obs_mask[..., *[None] * d.event_dim], obs, drawn))


def uncensored(d: Any) -> Any:
    """Remove the censoring, which concerns only a recorded value."""

    def is_censored(part: Any) -> bool:
        return hasattr(part, "above")

    return jax.tree.map(lambda part: part.base_dist if is_censored(part) else part, d, is_leaf=is_censored)


def determine(
    name: str, d: Any, shape: tuple, obs: Any = None, obs_mask: Any = None, counted: Any = True, always: bool = True
) -> Any:
    """Return a value that the parents determine, always or in some cases. Where it is observed, it constrains them.

    Only what is random about it is latent, so that a sampler can move the parents and this value together.
    """
    observed = jnp.broadcast_to(obs is not None if obs_mask is None else obs_mask, shape)
    is_random = not always and (obs is None or obs_mask is not None)
    if d.support.is_discrete:
        value, logs = determined_state(name, d, observed, obs, is_random)
    else:
        value, logs = determined_number(name, d, observed, obs, is_random)
    if obs is not None:
        numpyro.factor(f"{name}_observed", jnp.where(observed & counted, logs, 0))
        value = jnp.where(observed[..., *[None] * d.event_dim], obs, value)
    return numpyro.deterministic(name, jnp.broadcast_to(value, shape + d.event_shape))


def determined_state(name: str, d: Any, observed: Any, obs: Any, is_random: bool) -> tuple[Any, Any]:
    """Return the state where it is not observed, and the log probability where it is."""
    value, certain, size = d.probs.argmax(-1), d.probs.max(-1) == 1, d.probs.shape[-1]
    if is_random:
        probs = jnp.where((certain | observed)[..., None], 1 / size, d.probs)
        value = jnp.where(certain, value, numpyro.sample(f"{name}_unobserved", dist.Categorical(probs)))
    if obs is None:
        return value, None
    prob = (d.probs * jax.nn.one_hot(obs, size)).sum(-1)
    return value, jnp.where(prob > 0, jnp.log(jnp.where(prob > 0, prob, 1)), -np.inf)


def determined_number(name: str, d: Any, observed: Any, obs: Any, is_random: bool) -> tuple[Any, Any]:
    """Return a Gaussian's value where it is not observed, and the log density where it is."""
    loc, root = (
        (d.loc, d.scale_tril) if d.event_dim else (jnp.expand_dims(d.loc, -1), jnp.expand_dims(d.scale, (-2, -1)))
    )
    value, size = loc, loc.shape[-1]
    if is_random:
        value += jnp.matvec(root, numpyro.sample(f"{name}_noise", dist.Normal(jnp.zeros(size)).to_event(1)))
    value = value if d.event_dim else value[..., 0]
    if obs is None:
        return value, None
    obs, certain = jnp.nan_to_num(obs if d.event_dim else obs[..., None]), (root == 0).all((-2, -1))
    root = jnp.where((certain | ~observed)[..., None, None], jnp.eye(size), root)
    point_mass = jnp.where(jnp.isclose(obs, loc).all(-1), 0, -np.inf)
    return value, jnp.where(certain, point_mass, dist.MultivariateNormal(loc, scale_tril=root).log_prob(obs))


def is_state(value: Any, name: str, *states: str) -> jax.Array:
    return jnp.asarray(sum(value == STATES[name].index(state) for state in states) > 0)


def first_case(*cases: tuple[Any, Any]) -> Any:
    """Return, from pairs (condition, distribution), the first distribution whose condition holds."""
    chosen = cases[-1][1]
    for holds, case in reversed(cases[:-1]):
        if isinstance(case, dist.MultivariateNormal):
            scale_tril = jnp.where(holds[..., None, None], case.scale_tril, chosen.scale_tril)
            chosen = dist.MultivariateNormal(jnp.where(holds[..., None], case.loc, chosen.loc), scale_tril=scale_tril)
        elif isinstance(case, dist.CategoricalProbs | dist.CategoricalLogits):
            chosen = dist.Categorical(jnp.where(holds[..., None], case.probs, chosen.probs))
        else:
            pairs = {name: (getattr(case, name), getattr(chosen, name)) for name in case.arg_constraints}
            chosen = type(case)(**{name: jnp.where(holds, *pair) for name, pair in pairs.items()})
    return chosen


class Cases(dist.Distribution):
    """From pairs (condition, distribution), the first distribution whose condition holds. They may differ in kind."""

    pytree_data_fields = ("conditions", "parts", "zeros")
    arg_constraints = dict.fromkeys(["zeros"], dist.constraints.real)  # from which `scan` finds the batch shape

    def __init__(self, *cases: tuple[Any, Any]) -> None:
        conditions, parts = zip(*cases, strict=True)
        self.zeros, aligned = of_one_rank(*conditions, *parts)
        self.conditions, self.parts = aligned[: len(cases)], aligned[len(cases) :]
        super().__init__(self.zeros.shape)

    @property
    def support(self) -> Any:
        if self.parts[0].support.is_discrete:
            return dist.constraints.nonnegative_integer
        positive = all(part.support is dist.constraints.positive for part in self.parts)
        return dist.constraints.positive if positive else dist.constraints.real

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self._chosen([part.expand(self.batch_shape).sample(key, sample_shape) for part in self.parts])

    def log_prob(self, value: Any) -> Any:
        return self._chosen(
            [p.log_prob(value) if hasattr(p, "above") else within_support(p, value) for p in self.parts]
        )

    def _chosen(self, values: list) -> Any:
        return jnp.select(self.conditions[:-1], values[:-1], values[-1])


class Censored(dist.Distribution):
    """Where `above` holds, the variable is at least the recorded value, and where `below` holds it is at most that.

    A draw is of the variable itself, and is never cut off.
    """

    pytree_data_fields = ("base_dist", "above", "below", "zeros")
    arg_constraints = dict.fromkeys(["zeros"], dist.constraints.real)  # from which `scan` finds the batch shape

    def __init__(self, base_dist: Any, above: Any = None, below: Any = None) -> None:
        self.zeros, (self.base_dist, self.above, self.below) = of_one_rank(base_dist, above, below)
        super().__init__(self.zeros.shape)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.base_dist.expand(self.batch_shape).sample(key, sample_shape)

    def log_prob(self, value: Any) -> Any:
        logs = within_support(self.base_dist, value)
        for holds, side in ((self.below, -1), (self.above, 1)):
            if holds is not None:
                logs = jnp.where(holds, log_tail(self.base_dist, value, side), logs)
        return logs


def of_one_rank(*parts: Any) -> tuple[Any, list]:
    """Give arrays and distributions as many batch axes each, so that they still broadcast once `scan` stacks them.

    Return zeros of their common batch shape, and the parts.
    """
    shapes = [part.batch_shape if hasattr(part, "batch_shape") else np.shape(part) for part in parts]
    zeros = jnp.zeros(np.broadcast_shapes(*shapes))

    def aligned(part: Any, shape: tuple[int, ...]) -> Any:
        added = tuple(range(zeros.ndim - len(shape)))
        return jax.tree.map(lambda array: jnp.expand_dims(array, added), part) if added else part

    return zeros, list(map(aligned, parts, shapes))


def within_support(distribution: Any, value: Any) -> Any:
    """Return the log density, which outside the support is -inf and has no gradient."""
    value = value + jnp.zeros(distribution.batch_shape)
    inside = value >= 0 if isinstance(distribution, dist.Exponential) else distribution.support(value)
    logs = distribution.log_prob(jnp.where(inside, value, distribution.support.feasible_like(value)))
    return jnp.where(inside, logs, -np.inf)


def log_tail(distribution: Any, value: Any, side: int) -> Any:
    """Return log P(X ≥ value) if `side` is 1, and log P(X ≤ value) if it is -1, without forming 1 - cdf."""
    d, above = distribution, side > 0

    def log(probability: Any) -> Any:
        return jnp.where(probability > 0, jnp.log(jnp.where(probability > 0, probability, 1)), -np.inf)

    if isinstance(d, dist.Normal):
        return special.log_ndtr(side * (d.loc - value) / d.scale)
    if isinstance(d, dist.StudentT):
        return log_beta_cdf(d.df / 2, d.df / 2, 2 * jnp.arcsinh(side * (d.loc - value) / d.scale / jnp.sqrt(d.df)))
    if isinstance(d, dist.Uniform):
        return log(jnp.minimum(1, (d.high - value if above else value - d.low) / (d.high - d.low)))
    if isinstance(d, dist.BinomialProbs | dist.BinomialLogits):
        count = value if above else d.total_count - value
        return log_beta_cdf(count, d.total_count - count + 1, side * d.logits)
    if isinstance(d, dist.NegativeBinomial2):
        shapes = (value, d.concentration) if above else (d.concentration, value + 1)
        return log_beta_cdf(*shapes, -side * jnp.log(d.rate))
    if isinstance(d, dist.Poisson):
        rate = jnp.maximum(d.rate, float(jnp.finfo(jnp.result_type(float)).tiny))  # the gradient at 0 would be NaN
        if above:
            return jnp.where(value > 0, log((d.rate > 0) * special.gammainc(jnp.maximum(value, 1.0), rate)), 0)
        return log(special.gammaincc(value + 1.0, rate))
    inside = (value > 0) & (value < (1 if isinstance(d, dist.Beta) else np.inf))
    x = jnp.where(inside, value, 0.5)
    if isinstance(d, dist.Beta):
        shapes = (d.concentration0, d.concentration1) if above else (d.concentration1, d.concentration0)
        logs = log_beta_cdf(*shapes, -side * special.logit(x))
    elif isinstance(d, dist.LogNormal):
        logs = special.log_ndtr(side * (d.loc - jnp.log(x)) / d.scale)
    elif isinstance(d, dist.Gamma):
        logs = log((special.gammaincc if above else special.gammainc)(d.concentration, d.rate * x))
    else:
        hazard = (x / d.scale) ** d.concentration if isinstance(d, dist.Weibull) else d.rate * x
        logs = -hazard if above else log(-jnp.expm1(-hazard))
    return jnp.where(inside, logs, jnp.where((value <= 0) == above, 0, -np.inf))


def log_beta_cdf(a: Any, b: Any, logit: Any) -> Any:
    """Return the log of the incomplete beta function by its continued fraction, which has a gradient in `a` and `b`."""
    edge = jnp.where(a > 0, -np.inf, 0)
    inside = (a > 0) & (b > 0)
    a, b = jnp.where(inside, a, 1.0), jnp.where(inside, b, 1.0)
    flip = special.expit(logit) > (a + 1) / (a + b + 2)
    a, b, logit = jnp.where(flip, b, a), jnp.where(flip, a, b), jnp.where(flip, -logit, logit)
    x = special.expit(logit)

    def level(rest: Any, m: Any) -> tuple[Any, None]:
        even = 1 + (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2) * rest)
        return 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1) * even), None

    fraction = jax.lax.scan(level, jnp.ones_like(x), jnp.arange(200.0)[::-1])[0]
    logs = special.gammaln(a + b) - special.gammaln(a + 1) - special.gammaln(b) - jnp.log(fraction)
    logs -= a * jnp.logaddexp(0, -logit) + b * jnp.logaddexp(0, logit)
    return jnp.where(inside, jnp.where(flip, jnp.log(-jnp.expm1(logs)), logs), edge)


class Uniform(dist.Uniform):
    """NumPyro's own has the same density outside its bounds, unless it validates its arguments."""

    def log_prob(self, value: Any) -> Any:
        return jnp.where((self.low <= value) & (value <= self.high), -jnp.log(self.high - self.low), -np.inf)


def binomial(trials: Any, probs: Any = None, logits: Any = None) -> Any:
    return dist.Binomial(jnp.asarray(trials).astype(int), probs, logits)


def gamma_by_mean(shape: Any, mean: Any) -> Any:
    return dist.Gamma(shape, rate=shape / mean)


def beta_by_mean(mean: Any, precision: Any) -> Any:
    return dist.Beta(mean * precision, (1 - mean) * precision)


def bernoulli(prob: Any = None, success: int = 1, logits: Any = None) -> Any:
    """Return a distribution over two states, of which the one numbered `success` has this probability or log odds."""
    if prob is None:
        return dist.Categorical(logits=jnp.where(np.arange(2) == success, jnp.expand_dims(logits, -1), 0.0))
    prob = jnp.expand_dims(prob, -1)
    return dist.Categorical(jnp.where(np.arange(2) == success, prob, 1 - prob))


def within(value: Any, low: float, high: float, includes_low: bool, includes_high: bool, success: int = 1) -> Any:
    """Return a distribution that is certain of the state `success` where the value is in the range."""
    inside = (value >= low if includes_low else value > low) & (value <= high if includes_high else value < high)
    return bernoulli(1.0 * inside, success)


def probit_logits(predictor: Any) -> Any:
    """Return the log odds of the probability Φ(predictor)."""
    return special.log_ndtr(predictor) - special.log_ndtr(-predictor)


def ordinal(predictor: Any, cuts: Any) -> Any:
    """Return the proportional odds model, P(Y ≤ k) = logistic(cuts[k] - predictor), with no cancellation."""
    above = jnp.expand_dims(predictor, -1) - cuts
    gaps = jnp.log(-jnp.expm1(-jnp.diff(cuts))) + 0 * above[..., 1:]
    none = jnp.zeros_like(above[..., :1])
    logits = jnp.concatenate([none, gaps, none], -1) - jnp.concatenate([jnp.logaddexp(0, above), none], -1)
    return dist.Categorical(logits=logits - jnp.concatenate([none, jnp.logaddexp(0, -above)], -1))


def stacked(*parts: Any, axis: int = -1) -> Any:
    return jnp.stack(jnp.broadcast_arrays(*parts), axis)


def reshaped(value: Any, axes: int, shape: tuple[int, ...]) -> Any:
    """Give the last `axes` axes another shape."""
    return value.reshape(value.shape[:-axes] + shape)


def lyapunov(transition: Any, noise: Any) -> Any:
    """Return the stationary covariance P = A·P·Aᵀ + Q. It is NaN unless A is stable."""
    size = transition.shape[-1]
    operator = reshaped(transition[..., :, None, :, None] * transition[..., None, :, None, :], 4, (size**2,) * 2)

    def solved(right: Any) -> Any:
        flat = jnp.linalg.solve(np.eye(size**2) - operator, reshaped(right, 2, (size**2, 1)))
        return reshaped(flat, 2, (size, size))

    return jnp.where(jnp.linalg.eigvalsh(solved(np.eye(size)))[..., :1, None] > 0, solved(noise), np.nan)


def cholesky(covariance: jax.Array) -> jax.Array:
    """Return the Cholesky factor. A component that the earlier ones determine gets a column of zeros."""
    index = jnp.arange(covariance.shape[-1])
    rounding = 8 * len(index) * jnp.finfo(covariance.dtype).eps

    def peel(rest: jax.Array, k: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        pivot = rest[..., k, k, None]
        noisy = pivot > rounding * covariance[..., k, k, None]
        column = jnp.where(noisy & (index >= k), rest[..., k] / jnp.sqrt(jnp.where(noisy, pivot, 1)), 0)
        return rest - column[..., :, None] * column[..., None, :], column

    if len(index) <= 3:  # a short loop compiles faster when it is unrolled
        rest, columns = covariance, []
        for k in range(len(index)):
            rest, column = peel(rest, k)
            columns.append(column)
        return jnp.stack(columns, -1)
    return jnp.moveaxis(jax.lax.scan(peel, covariance, index)[1], 0, -1)


def remember(value: jax.Array, past: jax.Array) -> jax.Array:
    """Return the lagged values for the next step, with the latest first."""
    return jnp.roll(past, 1, axis=0).at[0].set(value)


class Improper(dist.ImproperUniform):
    """A density in proportion to a power of the value, or of its determinant. It is flat where the power is 0."""

    pytree_aux_fields = ("name", "power", "conditioned")

    def __init__(self, name: str, support: Any, shape: tuple[int, ...], given: dict, power: float = 0.0) -> None:
        columns = [given[node] for node in NODES if node in given]
        self.name, self.power, self.conditioned = name, power, bool(columns)
        if power and columns and (len(columns) < len(NODES) or any("obs_mask" in column for column in columns)):
            warnings.warn(
                f"With latent variables or missing values, the data may not keep {name!r} away from 0."
                " For bndsl's own prior, pass `learned=` and start from it, as this module's docstring shows.",
                stacklevel=2,
            )
        batch = len(shape) - support.event_dim
        super().__init__(support, shape[:batch], shape[batch:])

    def log_prob(self, value: Any) -> Any:
        if not self.power:
            return super().log_prob(value)
        return self.power * (jnp.linalg.slogdet(value)[1] if self.event_shape else jnp.log(value))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """Return arbitrary values, which serve to start a sampler or to trace the model."""
        if not self.conditioned:
            warnings.warn(
                f"{self.name!r} has no value and no prior that can be drawn from, so its draws are arbitrary."
                " Give it a value or a `prior`, or give `Predictive` its posterior samples.",
                stacklevel=2,
            )
        transform = dist.biject_to(self.support)
        return transform(jax.random.normal(key, transform.inverse_shape(self.shape(sample_shape))))


class Truncated(dist.Distribution):
    """A prior that is cut down to the numbers from 0 to `high`."""

    pytree_data_fields = ("base_dist",)
    pytree_aux_fields = ("high",)

    def __init__(self, base_dist: Any, high: float = np.inf) -> None:
        self.base_dist, self.high = base_dist, high
        super().__init__(base_dist.batch_shape)

    @property
    def support(self) -> Any:
        return dist.constraints.interval(0.0, self.high) if self.high < np.inf else dist.constraints.positive

    def log_mass(self, high: Any) -> Any:
        """Return the log probability from 0 to `high`. A symmetric family is reflected, to keep a far tail's digits."""
        base = self.base_dist
        if base.support is not dist.constraints.real:
            return jnp.log(base.cdf(high))
        return jnp.log(base.cdf(2 * base.loc) - (0.0 if high is None else base.cdf(2 * base.loc - high)))

    def log_prob(self, value: Any) -> Any:
        return self.base_dist.log_prob(value) - self.log_mass(self.high if self.high < np.inf else None)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """Invert the distribution function by bisection in the logarithm."""
        level = jnp.log(jax.random.uniform(key, self.shape(sample_shape)))
        level += self.log_mass(self.high if self.high < np.inf else None)

        def halve(step: Any, logs: jax.Array) -> jax.Array:
            return logs + jnp.where(self.log_mass(jnp.exp(logs)) > level, -40.0, 40.0) * 0.5**step

        return jnp.minimum(jnp.exp(jax.lax.fori_loop(0, 50, halve, jnp.zeros_like(level))), self.high)


class Ordered(dist.Distribution):
    """A prior that is cut down to rising values along its last axis. A draw is exact if the entries share a prior."""

    pytree_data_fields = ("base_dist",)
    pytree_aux_fields = ("positive",)

    def __init__(self, base_dist: Any, positive: bool = False) -> None:
        self.base_dist, self.positive = base_dist, positive
        super().__init__(base_dist.batch_shape[:-1], base_dist.batch_shape[-1:])

    @property
    def support(self) -> Any:
        return dist.constraints.positive_ordered_vector if self.positive else dist.constraints.ordered_vector

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return jnp.sort(self.base_dist.sample(key, sample_shape))

    def log_prob(self, value: Any) -> Any:
        return self.base_dist.log_prob(value).sum(-1)


def fill(known: np.ndarray, drawn: jax.Array) -> jax.Array:
    """Put the drawn numbers, in order, in place of the NaNs."""
    return jnp.asarray(known).at[np.isnan(known)].set(drawn.ravel())


def fill_covariances(site: str, known: np.ndarray, variances: jax.Array) -> jax.Array:
    """Complete covariance matrices from their variances. The unknown entries (NaN) off the diagonal are flat."""
    matrices = jnp.where(np.eye(known.shape[-1]), variances[..., None], np.nan_to_num(known))
    *cells, row, column = np.nonzero(np.tril(np.isnan(known), -1))
    if not len(row):
        return matrices
    scales = jnp.sqrt(variances[*cells, row] * variances[*cells, column])
    drawn = scales * numpyro.sample(site, dist.Uniform(-1, jnp.ones(len(row))).to_event())
    numpyro.factor(f"{site}.jacobian", jnp.log(scales).sum())
    return matrices.at[*cells, row, column].set(drawn).at[*cells, column, row].set(drawn)


def fill_probs(known: np.ndarray, drawn: jax.Array) -> jax.Array:
    """Share what the known probabilities leave among the unknown ones (NaN), in proportion to `drawn`."""
    share = jnp.where(jnp.isnan(known), drawn, 0)
    total = share.sum(-1, keepdims=True)
    left = 1 - jnp.nansum(known, -1, keepdims=True)
    return jnp.nan_to_num(known) + left * share / jnp.where(total > 0, total, 1)


def axis(plate: str, shape: tuple[int, ...]) -> int:
    """Return a plate's batch axis, counted from the end. The rows come last, and the plates in order before them."""
    return list(PLATES).index(plate) - len(PLATES) - len(shape)


def along(shape: tuple[int, ...], *plates: str) -> tuple[int, ...]:
    """Return the batch shape of a variable that has these plates."""
    sizes = [len(members) if plate in plates else 1 for plate, members in PLATES.items()]
    return (*sizes[min(map(list(PLATES).index, plates)) :], *shape)


def plate_index(plate: str, shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(len(PLATES[plate])).reshape(along((1,) * len(shape), plate))


def member(value: Any, name: str, shape: tuple[int, ...], *indexes: int | str) -> jax.Array:
    """Return a variable at one member of each of its plates or, where a plate is named, along that plate."""
    chosen = {p: plate_index(i, ()) if isinstance(i, str) else i for p, i in zip(PLATED[name], indexes, strict=True)}
    rank = len(PLATES) + len(shape) + (name in COMPONENTS)
    return jnp.array(value, ndmin=rank)[tuple(chosen.get(plate, 0) for plate in PLATES)]


def summed(value: Any, shape: tuple[int, ...], own: int, *plates: str) -> jax.Array:
    """Add up the members of some plates, in a value that has `own` axes after those of the batch."""
    total = jnp.sum(value, [axis(plate, shape) - own for plate in plates], keepdims=True)
    while total.ndim > len(shape) + own and len(total) == 1:
        total = total[0]
    return total


def tally(count: Any, size: int) -> Any:
    """Return a distribution that is certain of the state whose number is `count`."""
    return dist.Categorical(jax.nn.one_hot(jnp.asarray(count).astype(int), size))


def members_together(data: dict, rows: int | None) -> tuple[dict, tuple[int, ...]]:
    """Return the data with one array for each variable, laid out along the axes of its plates, and the rows' shape."""
    data, by_member = dict(data), {}
    for name, plates in PLATED.items():
        sizes, steps = tuple(len(PLATES[plate]) for plate in plates), int(name in SERIES)
        labels = ([PLATES[p][i] for p, i in zip(plates, cell, strict=True)] for cell in np.ndindex(sizes))
        columns = [data.pop(f"{name}[{', '.join(own)}]", None) for own in labels]
        if name in data:
            whole = np.asarray(data.pop(name), float)
            if whole.shape[steps : steps + len(sizes)] != sizes:
                raise ValueError(f"{name!r} needs axes of {sizes} for its members, before that of the rows")
            by_member[name] = np.moveaxis(whole, 0, len(sizes)) if steps else whole
        elif any(column is not None for column in columns):
            stack = np.stack(np.broadcast_arrays(*(np.asarray(column, float) for column in columns)))
            by_member[name] = stack.reshape(sizes + stack.shape[1:])
    shape = row_shape(data | {name: own[(0,) * len(PLATED[name])] for name, own in by_member.items()}, rows)
    for name, own in by_member.items():
        plates, steps = PLATED[name], int(name in SERIES)
        order = sorted(range(len(plates)), key=[list(PLATES).index(plate) for plate in plates].__getitem__)
        own = own.transpose(*[len(plates)] * steps, *order, *range(len(plates) + steps, own.ndim))
        lead, event = own.shape[:steps], own.shape[own.ndim - (name in COMPONENTS) :]
        own_rows = own.shape[steps + len(plates) : own.ndim - len(event)] or (1,) * len(shape)
        data[name] = np.broadcast_to(
            own.reshape(lead + along(own_rows, *plates) + event), lead + along(shape, *plates) + event
        )
    return data, shape


class Levels:
    """The levels of a group, or of the combinations of several, numbered in sorted order or in that of `known`.

    A row whose label is missing has a level of its own, which comes after those.
    """

    def __init__(self, shape: tuple[int, ...], known: Any, *columns: Any) -> None:
        cells = zip(*(np.broadcast_to(np.asarray(column), shape).tolist() for column in columns), strict=True)
        labels = [own if all(cell == cell and cell not in (None, "") for cell in own) else None for own in cells]
        listed = () if known is None else np.array(known, object).reshape(-1, len(columns)).tolist()
        order = dict.fromkeys([*map(tuple, listed), *sorted({own for own in labels if own})])
        numbers: dict = {label: number for number, label in enumerate(order)}
        self.of_rows = np.array([numbers.setdefault(own or row, len(numbers)) for row, own in enumerate(labels)])
        self.size, self.first = len(numbers), np.zeros(len(numbers), int)
        self.first[self.of_rows[::-1]] = np.arange(len(labels))[::-1]

    def by_row(self, value: Any, name: str) -> jax.Array:
        return jnp.take(value, self.of_rows, axis=-1 - (name in COMPONENTS))

    def by_level(self, value: Any, name: str) -> jax.Array:
        """Return each level's value of something that its rows share."""
        own = int(name in COMPONENTS)
        return jnp.take(jnp.array(value, ndmin=1 + own), self.first, axis=-1 - own, mode="clip")

    def observed(self, given: dict, name: str) -> dict:
        """Observe a column once for each level, from any of its rows that is not missing."""
        if not given[name]:
            return {}
        own = int(name in COMPONENTS)
        column = jnp.array(given[name]["obs"], ndmin=1 + own)
        batch = (*column.shape[: column.ndim - 1 - own], len(self.of_rows))
        *members, rows = np.nonzero(np.broadcast_to(given[name].get("obs_mask", True), batch))
        sources = np.full((*batch[:-1], self.size), -1)
        sources[*members, self.of_rows[rows]] = rows
        obs = jnp.take_along_axis(column, np.maximum(sources, 0)[..., *[None] * own], -1 - own, mode="clip")
        return {"obs": obs} | ({} if (sources >= 0).all() else {"obs_mask": jnp.asarray(sources >= 0)})
