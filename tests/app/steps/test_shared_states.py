"""Discrete variables of a group, and sequences within groups, held to enumeration and to a dense Gaussian."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl

PRIOR, SKILL = np.array([0.6, 0.4]), np.array([0.3, 0.7])
YES = np.array([[0.4, 0.1], [0.55, 0.95]])  # the chance of the label `yes`, by truth and skill
RATERS = f"""
group item, rater
hidden truth : {{no, yes}}
hidden skill : {{low, high}}
label : {{no, yes}}
truth[item] ~ Cat({PRIOR.tolist()})
skill[rater] ~ Cat({SKILL.tolist()})
label ~ Bernoulli(p[truth[item], skill[rater]])
p = {YES.tolist()}
data "rows.csv"
"""
LABELS = [(0, 0, 1), (0, 1, 1), (1, 0, 0), (1, 1, 1), (2, 0, 0), (0, 0, 0)]
SERIES = """
group site
hidden u, x
u[site] ~ N(0, 2)
x[1] ~ N(0, 1)
x[t] ~ N(0.5·x[t-1], 0.75)
y[t] ~ N(u[site] + x[t], 0.3)
data by "id"
"""
STEPS = {"id": list("aaabbcc"), "site": list("pppppqq"), "y": [1.0, 2.5, 2.0, 0.3, None, -1.0, -2.0]}


def posterior(labels):
    """Return p(truth of four items, skill of three raters | labels)."""
    table = np.zeros((2,) * 7)
    for states in product(range(2), repeat=7):
        chances = [abs(1 - label - YES[states[item], states[4 + rater]]) for item, rater, label in labels]
        table[states] = PRIOR[list(states[:4])].prod() * SKILL[list(states[4:])].prod() * np.prod(chances)
    return table / table.sum()


def pair(labels, item, rater):
    return np.einsum(posterior(labels), range(7), [item, 4 + rater])


def frame(labels):
    return pl.DataFrame([(i, r, ["no", "yes"][k]) for i, r, k in labels], ["item", "rater", "label"], orient="row")


@pytest.fixture
def raters(tmp_path):
    frame(LABELS).write_csv(tmp_path / "rows.csv")
    (tmp_path / "model.bn").write_text(RATERS, encoding="utf-8")
    return bndsl.load(tmp_path / "model.bn")


@pytest.mark.parametrize(("item", "rater"), [(0, 0), (2, 1), (3, 1), (1, 2)])
def test_crossed_states_keep_their_dependence(raters, item, rater):
    levels, both = {"item": item, "rater": rater}, pair(LABELS, item, rater)
    assert_allclose(raters.joint(["truth", "skill"], levels).probs, both)
    assert_allclose(raters.map(["truth", "skill"], levels).prob, both.max())
    found = raters.query("truth", levels | {"label": "yes"})
    assert_allclose(found["truth"].probs["yes"], (both * YES)[1].sum() / (both * YES).sum())
    assert_allclose(found.log_evidence, np.log((both * YES).sum()))
    information = stats.entropy(both.ravel(), np.outer(both.sum(1), both.sum(0)).ravel(), base=2)
    assert_allclose(raters.rank("skill", "truth", levels)["skill"], information, atol=1e-12)


def test_each_label_counts_once_towards_the_truth(raters):
    more = [(3, 1, 1), (0, 2, 0)]
    for rows, seen in ((LABELS, LABELS), (LABELS[::-1], LABELS), (more, LABELS + more)):
        found = raters.predict(frame(rows), "truth")
        assert_allclose(found["truth=yes"], [pair(seen, item, rater)[1].sum() for item, rater, _ in rows])
    found = raters.predict(frame(more), "label")
    assert_allclose(found["label=yes"], [(pair(LABELS, item, rater) * YES).sum() for item, rater, _ in more])
    assert_allclose(raters.score().to_dict()["groups"]["skill"]["1"]["probs"]["high"], pair(LABELS, 0, 1)[:, 1].sum())


def series_covariances():
    """Return the covariances of u and of x over the seven steps, and then one step after each sequence."""
    ids, sites, steps = (
        np.array(list("aaabbccabc")),
        np.array(list("pppppqqppq")),
        np.array([1, 2, 3, 1, 2, 1, 2, 4, 3, 3]),
    )
    return 2.0 * (sites[:, None] == sites), (ids[:, None] == ids) * 0.5 ** np.abs(steps[:, None] - steps)


def test_sequences_of_one_level_inform_each_other():
    model, (u, x), seen = bndsl.loads(SERIES), series_covariances(), [0, 1, 2, 3, 5, 6]
    y, values = u + x + 0.3 * np.eye(10), np.array([STEPS["y"][i] for i in seen])
    smooth, ahead = model.smooth(STEPS), model.forecast(STEPS, "y")
    for found, cov, at in ((smooth["x"], x, slice(7)), (smooth["u"], u, slice(7)), (ahead["y"], y, slice(7, 10))):
        gain = np.linalg.solve(y[np.ix_(seen, seen)], cov[seen]).T
        assert_allclose([found.mean, found.cov], [(gain @ values)[at], (cov - gain @ cov[seen]).diagonal()[at]])
    assert_allclose(smooth.loglik, stats.multivariate_normal(cov=y[np.ix_(seen, seen)]).logpdf(values))
    assert_allclose(model.predict(STEPS, "x")["x.mean"], smooth["x"].mean)
    with pytest.raises(bndsl.Error, match="sequences that share"):
        model.filter(STEPS)
    assert_allclose(model.filter(STEPS | {"site": STEPS["id"]})["u"].mean[0], 2 / 3.3)


def test_simulated_sequences_lie_within_levels():
    drawn = bndsl.loads(SERIES).sample(16, length=3)
    assert drawn.n_unique(["id", "site"]) == 16 and drawn.n_unique(["site", "u"]) == drawn["site"].n_unique() == 4
    own = bndsl.loads(SERIES.replace('"id"', '"site"')).sample(5, length=2)
    assert own.n_unique(["site", "u"]) == own["site"].n_unique() == 5


def test_the_weights_of_a_predicted_table_count_towards_its_levels():
    model = bndsl.loads(RATERS.replace('data "rows.csv"', ""))
    table = {"item": [0, 0, 0, 1], "rater": [0, 1, 1, 0], "label": ["yes", "no", "yes", "no"], "n": [3, 0, 1, None]}
    expected = pair([(0, 0, 1)] * 3 + [(0, 1, 1), (1, 0, 0)], 0, 0).sum(axis=1)[1]
    found = model.predict(pl.DataFrame(table), "truth", weight="n")
    assert_allclose(found["truth=yes"][:3], expected)
