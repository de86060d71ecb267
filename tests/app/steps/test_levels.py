"""Questions, predictions and scores in grouped Gaussian models, held to one dense joint Gaussian."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import bndsl
from bndsl.cli.main import main
from bndsl_compiler.ir.results import ParameterDraws

CROSSED = """
group g, h
input x
hidden u : real[level, slope]
hidden w
u[g] ~ N(0, G)
w[h] ~ N(0.5, s)
y ~ N(a + u[g].level + (b + u[g].slope)·x + w[h], v)
"""
VALUES = {"G": np.array([[2, 0.4], [0.4, 0.7]]), "s": 1.3, "a": 1.0, "b": -0.6, "v": 0.5}
WRITTEN = "G = [[2, 0.4], [0.4, 0.7]]\ns = 1.3\na = 1\nb = -0.6\nv = 0.5\n"
NESTED = """
group school, room
input size
hidden p, q
p[school] ~ N(c·size, 2)
q[room] ~ N(p[school], 1)
y ~ N(q[room] + d·size, 0.5)
c = 0.3
d = 0.2
data "rows.csv"
"""
ROOMS = {"school": list("aaabb"), "room": [1, 1, 2, 3, 3], "size": [2, 2, 2, 5, 5], "y": [1.0, 2.0, 0.5, 4.0, 3.0]}
POISSON = 'group g\nhidden u\nu[g] ~ N(0, 1)\nk ~ Poisson(exp(a + u[g]))\na = 3\ndata "rows.csv"\n'
LOGISTIC = 'group g\nhidden u\nu[g] ~ N(0, 4)\nk ~ Binomial(5, logistic(a + u[g]))\na = -0.5\ndata "rows.csv"\n'


def table(seed=0, count=40):
    rng = np.random.default_rng(seed)
    g, h, x = rng.integers(6, size=count), rng.integers(4, size=count), rng.normal(size=count)
    y = rng.normal(size=6)[g] * (2 + x) + rng.normal(size=4)[h] + rng.normal(size=count)
    return pl.DataFrame({"g": [f"g{i}" for i in g], "h": [f"h{i}" for i in h], "x": x, "y": y})


def joint(rows, p=VALUES):
    design, g, h = np.c_[np.ones(len(rows)), rows["x"]], rows["g"].to_numpy(), rows["h"].to_numpy()
    cov = (g[:, None] == g) * (design @ p["G"] @ design.T) + (h[:, None] == h) * p["s"] + p["v"] * np.eye(len(rows))
    return design @ [p["a"] + 0.5, p["b"]], cov


def conditional(mean, cov, seen):
    n = len(seen)
    gain = np.linalg.solve(cov[:n, :n], cov[:n, n:]).T
    return mean[n:] + gain @ (seen - mean[:n]), cov[n:, n:] - gain @ cov[:n, n:]


def expected(rows, new, p=VALUES):
    both = pl.concat([rows.select("g", "h", "x"), pl.DataFrame(new).select("g", "h", "x")])
    return conditional(*joint(both, p), rows["y"].to_numpy())


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, rows):
        pl.DataFrame(rows).write_csv("rows.csv")
        return bndsl.loads(text)

    return load


@pytest.fixture
def model(written):
    return written(CROSSED + WRITTEN + 'data "rows.csv"\n', table(count=14))


@pytest.mark.parametrize("g", ["g1", "g3", "g9", None])
@pytest.mark.parametrize("h", ["h0", "h1", "h2", None])
def test_a_query_is_about_a_new_row_in_these_levels(model, g, h):
    found = model.query("y", {name: value for name, value in {"g": g, "h": h, "x": 1.5}.items() if value})
    mean, cov = expected(table(count=14), {"g": [g or "new"], "h": [h or "new"], "x": [1.5]})
    assert_allclose([found["y"].mean, found["y"].cov], [mean.item(), cov.item()], rtol=1e-9)
    assert any("new level" in note for note in found.notes) == (g == "g9")
    assert found.to_dict()["exact"]


def test_setting_one_effect_leaves_the_other_as_the_data_has_it(model):
    levels = {"g": "g1", "h": "h1"}
    assert_allclose(model.query("u", levels, do={"w": 9})["u"].mean, model.query("u", levels)["u"].mean)
    assert_allclose(model.effect("x", "y", levels)["+1"], -0.6 + model.query("u", levels)["u"].mean[1])


def test_sensitivity_moves_the_posterior_of_the_level_too(model):
    found, new = model.sensitivity("y", evidence={"g": "g1", "x": 2}), {"g": ["g1"], "h": ["new"], "x": [2.0]}
    for name in "abvs":
        low, high = (expected(table(count=14), new, VALUES | {name: VALUES[name] + d})[0] for d in (-1e-5, 1e-5))
        assert_allclose(found[name], (high - low) / 2e-5, atol=1e-6)


def test_an_interval_moves_the_posterior_of_the_level_too(written, monkeypatch):
    """The sampler's draws are replaced by three sets of values, so that the bounds are known."""
    model = written(CROSSED + 'data "rows.csv"', table()).learn().model
    sets = [{name: np.asarray(value) for name, value in (VALUES | {"v": v}).items()} for v in (0.1, 1.0, 9.0)]
    draws = ParameterDraws({"v": np.array([one["v"] for one in sets])}, np.full(3, 1 / 3), sets[0], "", {}, {})
    monkeypatch.setattr("bndsl_compiler.exact.posterior.api.infer", lambda *_: draws)
    found = model.query("y", {"g": "g1", "x": 2}, interval=0.5).interval
    means = [expected(table(), {"g": ["g1"], "h": ["new"], "x": [2.0]}, values)[0].item() for values in sets]
    assert_allclose([found.lower["y"], found.upper["y"]], [min(means), max(means)])
    ends = [expected(table(), {"g": ["g1"] * 2, "h": ["new"] * 2, "x": [0.0, 1.0]}, values)[0] for values in sets]
    assert_allclose(model.effect("x", "y", {"g": "g1"}, interval=0.5).lower["+1"], np.diff(ends).min())


def test_an_inner_level_implies_the_outer_one_and_its_columns(written):
    model, school, room = written(NESTED, ROOMS), np.array(list("aaabba")), np.array([1, 1, 2, 3, 3, 2])
    cov = 2.0 * (school[:, None] == school) + (room[:, None] == room) + 0.5 * np.eye(6)
    mean, cov = conditional(0.5 * np.array([2, 2, 2, 5, 5, 2]), cov, np.array(ROOMS["y"]))
    for evidence in ({"room": 2}, {"room": 2.0, "school": "a", "size": 2}):
        found = model.query("y", evidence)["y"]
        assert_allclose([found.mean, found.cov], [mean.item(), cov.item()])
    assert_allclose(model.query("q", {"room": 7, "school": "b"})["q"].cov, 1 + model.query("p", {"room": 3})["p"].cov)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("y | room = 2, school = b", "lies in another `school`"),
        ("y | room = 2, size = 3", "the data has `size = 2`"),
        ("y | room = 2, room = 3", "conflicts"),
        ("y | room = 2, do(p = 1)", "has already taken its value"),
        ("y | do(room = 2)", "`do` cannot set it"),
        ("y | room in {1, 2}", "does not name one level"),
        ("room", "is a group, not a variable"),
    ],
)
def test_a_question_that_contradicts_the_levels_is_refused(written, question, message):
    with pytest.raises(bndsl.Error, match=message):
        bndsl.run(written(f"{NESTED}query {question}\n", ROOMS), engine="exact")


def test_a_posterior_from_quadrature_has_smooth_tails(written):
    model = written(LOGISTIC, {"g": list("aabb"), "k": [0, 0, 3, 4]})

    def integral(of, high=15):
        density = lambda u: of(u) * stats.norm.pdf(u, 0, 2) * special.expit(0.5 - u) ** 10  # noqa: E731
        return integrate.quad(density, -20, high, epsabs=0)[0]

    found, total = model.query(["u", "u < -1.3", "k"], {"g": "a"}), integral(np.ones_like)
    assert_allclose(found["u < -1.3"].prob, integral(np.ones_like, -1.3) / total, atol=1e-6)
    assert_allclose(integral(np.ones_like, found["u"].quantile(0.975)) / total, 0.975, atol=1e-6)
    assert_allclose(found["k"].mean, integral(lambda u: 5 * special.expit(u - 0.5)) / total, rtol=1e-5)
    assert found.to_dict()["exact"] is None and found.method == "adaptive quadrature"
    with pytest.warns(UserWarning, match="Approximate: by adaptive quadrature"):
        predicted = model.predict({"g": ["a"]}, "k")
    assert_allclose(predicted["k.mean"][0], found["k"].mean, rtol=1e-4)


@settings(max_examples=8, deadline=None)
@given(st.integers(0, 1000))
def test_predictions_for_known_and_new_levels(seed):
    rows, new = table(seed), table(seed + 1, 9).with_columns(pl.col("g").replace("g0", "other"))
    fit = bndsl.loads(CROSSED).learn(rows, iterations=3)
    with warnings.catch_warnings(action="ignore"):
        for asked in (new, rows, rows.reverse()):
            mean, cov = expected(rows, asked, fit.parameters)
            found = fit.model.predict(asked, "y")
            assert_allclose([found["y.mean"], found["y.sd"]], [mean, np.sqrt(cov.diagonal())], atol=1e-7)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_rows_to_predict_inform_their_levels_once(model):
    old, new = table(count=14), table(5, 8)
    gaps = new.with_columns(pl.Series("y", [*new["y"][:5], None, None, None]))
    assert_allclose(model.predict(gaps)["y.mean"][5:], expected(pl.concat([old, new[:5]]), new[5:])[0])
    levels = model.score().groups["w"]
    for rows in (old, old.reverse(), pl.concat([gaps[5:], old])):
        found = model.predict(rows, "w")
        assert_allclose(
            [found["w.mean"], found["w.sd"]], np.transpose([(levels[h].mean, levels[h].sd) for h in rows["h"]])
        )


def test_a_weighted_table_is_predicted_as_it_was_learned():
    rows = table().with_columns(n=pl.Series([2, 0, 1, 3] * 10))
    fit = bndsl.loads(CROSSED).learn(rows, weight="n")
    assert_allclose(fit.model.predict(rows, "w")["w.sd"], [fit.groups["w"][h].sd for h in rows["h"]])


def test_cross_validation_holds_out_whole_levels_given_the_other_rows():
    rows = table(count=60)
    found = bndsl.loads(CROSSED).score(rows, "y", folds=3)
    assert all(len(set(found.row_folds[(rows["g"] == g).to_numpy()])) == 1 for g in rows["g"])
    loglik, by_row, squares = 0.0, 0.0, 0.0
    for fold, fit in enumerate(found.to_dict()["fits"]):
        held, rest = rows.filter(found.row_folds == fold), rows.filter(found.row_folds != fold)
        mean, cov = expected(rest, held, fit["parameters"])
        loglik += stats.multivariate_normal(mean, cov).logpdf(held["y"].to_numpy())
        by_row += stats.norm.logpdf(held["y"], mean, np.sqrt(cov.diagonal())).sum()
        squares += ((held["y"].to_numpy() - mean) ** 2).sum()
    assert_allclose([found.loglik, found.rmse], [by_row, np.sqrt(squares / 60)])
    assert_allclose(bndsl.loads(CROSSED).score(rows, folds=3).loglik, loglik)
    with pytest.raises(bndsl.Error, match="6 levels of `g` cannot be split into 7 folds"):
        bndsl.loads(CROSSED).score(rows, folds=7)


def test_a_score_is_joint_and_lists_each_level(model):
    score, rows = model.score(), table(count=14)
    assert_allclose(score.loglik, stats.multivariate_normal(*joint(rows)).logpdf(rows["y"].to_numpy()))
    asked, entry = model.query("u", {"g": "g1"})["u"], score.to_dict()["groups"]
    assert_allclose(entry["u"]["g1"]["cov"], asked.cov)
    assert sorted(entry["w"]) == sorted(set(rows["h"]))
    frame = score.groups["u"].to_frame().filter(g="g1")
    assert_allclose(frame["u.slope.upper"][0], asked.components()["u.slope"].quantile(0.975))
    assert [axes.get_title("left") for axes in score.plot().axes] == ["u.level: by g", "u.slope: by g", "w: by h"]


def test_a_fitted_file_finds_its_table_and_is_not_fitted_again(written, tmp_path, capsys):
    rows = table().rename({"g": "Group"})
    written(CROSSED, rows)
    (tmp_path / "model.bn").write_text(CROSSED, encoding="utf-8")
    (tmp_path / "out").mkdir()
    assert not main(["learn", "model.bn", "rows.csv", "--with", "g=Group", "--reml", "-o", "out/fit.bn"])
    assert "restricted log likelihood" in " ".join(capsys.readouterr().out.split())
    fitted = bndsl.load("out/fit.bn")
    assert 'data "../rows.csv"' in fitted.text
    mean, _ = expected(table(), {"g": ["g2"], "h": ["new"], "x": [1.0]}, fitted.parameters)
    assert_allclose(fitted.query("y", {"g": "g2", "x": 1})["y"].mean, mean.item())
    assert [result.keyword for result in bndsl.run(fitted, engine="exact").results] == ["query"]
    assert fitted.learn().restricted_loglik and not fitted.learn(reml=False).restricted_loglik
    fitted.with_values(a=0).save("other.bn")
    fitted.save("copy.bn")
    assert all('data "rows.csv"' in bndsl.load(name).text for name in ("other.bn", "copy.bn"))


def test_a_fit_to_a_frame_never_passes_off_a_level_as_new(model):
    with pytest.warns(UserWarning, match="that table has no path"):
        model.learn(table()).model.save("fit.bn")
    with pytest.raises(bndsl.Error, match="needs the table that the model learned from"):
        bndsl.load("fit.bn").query("u", {"g": "g1"})
    with pytest.warns(UserWarning, match="every level is taken to be new"):
        bndsl.load("fit.bn").predict(table(), "w")


def test_another_format_refuses_a_group():
    with pytest.raises(bndsl.Error, match="cannot hold variables of a group: `z`"):
        bndsl.loads("group g\nz : {a, b}\nz[g] ~ Cat([0.5, 0.5])").save("never.bif")


def test_a_sample_draws_each_level_once():
    model = bndsl.loads(CROSSED + WRITTEN)
    drawn = model.sample(4000, evidence={"x": 1})
    assert drawn.n_unique(["g", "h"]) == 31**2 and drawn.n_unique(["g", "u.slope"]) == drawn.n_unique(["w"]) == 31
    noise = drawn["y"] - drawn["u.level"] - drawn["u.slope"] - drawn["w"]
    assert_allclose([noise.mean(), noise.var()], [0.4, 0.5], atol=0.05)
    assert model.sample(40, inputs=table()).select("g", "h", "x").equals(table().drop("y"))
    with pytest.raises(bndsl.Error, match="cannot be simulated given"):
        model.sample(5, evidence={"x": 1, "y": 2})


def test_a_recovery_trial_nests_its_levels():
    text = "group school, room\ninput size\nhidden p, q\np[school] ~ N(c·size, s)\nq[room] ~ N(p[school], r)\n"
    [fit] = bndsl.run(bndsl.loads(text + "y ~ N(q[room], v)"), engine="exact").results
    assert [len(levels) for levels in fit.groups.values()] == [22, 484]
    for name in "csrv":
        assert abs(fit.parameters[name] - fit.truth[name]) < 4 * fit.standard_errors[name]


@pytest.mark.parametrize(
    ("lines", "column", "switches"),
    [
        ("x ~ N(u[g], 1)\ny ~ N(x + 3·u[g], 1)", "x.mean", False),
        ("x : {a, b}\nx ~ Cat([0.3, 0.7])\ny ~ N(c[x] + u[g], 1)\nc = [0, 2]", "x=b", True),
    ],
)
def test_a_row_that_informs_its_level_is_predicted_as_a_query_answers(written, lines, column, switches):
    cells = ["a", "b"] if switches else [0.5, 1.5]
    model = written(
        f'group g\nhidden u\nu[g] ~ N(0, 1)\n{lines}\ndata "rows.csv"', {"g": [1, 1], "x": cells, "y": [1, 3]}
    )
    for level in (1, 2):
        with warnings.catch_warnings(action="ignore"):
            found = model.predict({"g": [level], "y": [2.0]}, "x")
        asked = model.query("x", {"g": level, "y": 2})["x"]
        assert_allclose(found[column], asked.probs["b"] if switches else asked.mean, rtol=1e-5)
        assert ("approximate" in found) if switches else np.allclose(found["x.sd"], asked.sd)


def test_a_posterior_of_two_numbers_keeps_the_moments_of_the_rule(written):
    text = "group g\ninput x\nhidden u : real[a, b]\nu[g] ~ N(0, 1)\nk ~ Poisson(exp(u[g].a + u[g].b·x))\n"
    x, k = np.array([-1, 0, 1.0]), np.array([1, 0, 4])
    found = written(text + 'data "rows.csv"', {"g": [1, 1, 1], "x": x, "k": k}).query(["u", "u.b > 0.5"], {"g": 1})
    a, b = np.meshgrid(*[np.arange(-5.99, 6, 0.02)] * 2)
    mass = np.exp(stats.poisson.logpmf(k, np.exp(a[..., None] + b[..., None] * x)).sum(-1) - (a**2 + b**2) / 2)
    assert_allclose(found["u"].cov, np.cov([a.ravel(), b.ravel()], aweights=mass.ravel(), ddof=0), atol=1e-4)
    assert_allclose(found["u.b > 0.5"].prob, mass[b > 0.5].sum() / mass.sum(), atol=1e-3)


def test_a_target_is_scored_by_its_predictions(model):
    new = table(5, 8)
    found, (mean, cov) = model.score(new, "y"), expected(table(count=14), new)
    assert_allclose(found.loglik, stats.norm.logpdf(new["y"], mean, np.sqrt(cov.diagonal())).sum())
    assert found.to_dict()["aic"] is None


def test_a_sharp_likelihood_is_scored_in_a_known_and_a_new_level(written):
    model = written(POISSON, {"g": ["a", "b", "a"], "k": [3, 40, 5]})

    def log_integral(*counts):
        u = np.linspace(-8, 8, 8001)[:, None]
        logs = stats.norm.logpdf(u[:, 0]) + stats.poisson.logpmf(counts, np.exp(3 + u)).sum(axis=1)
        return special.logsumexp(logs) + np.log(0.002)

    found = model.score({"g": ["a", "c", "c"], "k": [90, 150, 7], "n": [1, 2, 1]}, "k", weight="n")
    right = log_integral(3, 5, 90) - log_integral(3, 5) + 2 * log_integral(150) + log_integral(7)
    assert_allclose(found.loglik, right, atol=1e-4)


def test_what_a_level_shows_is_scored_once(written):
    lines = 'group g\nz[g] ~ N(0, 2)\nhidden u\nu[g] ~ N(z[g], 1)\ny ~ N(u[g], 1)\ndata "rows.csv"\n'
    model = written(lines, {"g": ["a"], "z": [1.0], "y": [3.0]})
    found = model.score({"g": ["a", "b", "b"], "z": [1.0, 2.0, 2.0], "y": [0.5, 1.0, 4.0]}, "y")
    assert_allclose(found.loglik, stats.norm.logpdf([0.5, 2, 1, 4], [2, 0, 2, 2], np.sqrt([1.5, 2, 2, 2])).sum())


def test_a_part_of_the_training_table_counts_once(model):
    old, levels = table(count=14), model.score().groups["w"]
    for rows in (old[:-1], old[3:4], old.filter(g="g1")):
        assert_allclose(model.predict(rows, "w")["w.mean"], [levels[h].mean for h in rows["h"]])
    twice = pl.concat([old[:1], old[:1], old[:1].with_columns(y=pl.lit(None, float))])
    assert_allclose(model.predict(twice)["y.mean"][2], expected(pl.concat([old, old[:1]]), old[:1])[0][0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_equal_count_is_new_unless_its_whole_level_is_repeated(written, capsys):
    model = written(POISSON, {"g": ["a", "a", "b", None], "k": [3, 5, 40, 9]})
    once = model.score().groups["u"]["a"]
    assert_allclose(model.predict({"g": ["a", "a"], "k": [5, 3]}, "u")["u.sd"], once.sd, rtol=1e-4)
    assert_allclose(model.predict({"g": [None]}, "k")["k.mean"], np.exp(3.5), rtol=1e-3)
    assert "1 row is also in the model's data" in predicted(capsys, POISSON, "g,k\na,3\nb,40\n")


def predicted(capsys, text, rows, *options):
    Path("model.bn").write_text(text)
    Path("new.csv").write_text(rows)
    main(["predict", "model.bn", "new.csv", *options])
    return " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(("known", "new"), [("007", "7"), ("7", "07"), ("S308", "s308"), ("c07", "c7"), ("v1", "v1.0")])
def test_a_known_level_in_another_spelling_is_refused(written, known, new):
    model = written(POISSON, {"g": [known, "b"], "k": [3, 5]})
    for ask in (model.query, lambda name, row: model.predict({"g": [row["g"]]}, name)):
        with pytest.raises(bndsl.Error, match=f"no `g = {new}`, but it has `{known}`"):
            ask("k", {"g": new})
    assert f"has both `{min(known, new)}` and" in str(model.score({"g": [known, new], "k": [3, 5]}))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_prediction_takes_from_a_known_level_what_describes_it(written, capsys):
    model = written(NESTED, ROOMS)
    right = [model.query("y", {"room": room})["y"].mean for room in (3, 2)]
    assert_allclose(model.predict({"room": [3, 2]}, "y")["y.mean"], right)
    assert_allclose(model.predict({"room": [3, 2, 9], "size": [None, 2, 1]}, "y")["y.mean"], [*right, 0.5])
    with pytest.raises(bndsl.Error, match="row 2: error: the input `size` is missing"):
        model.predict({"room": [3, 9]}, "y")
    text = predicted(capsys, NESTED, "room,school\n8,a\n9,a\n8,a\n1,a\n", "--target", "y")
    assert "3 rows are in new levels of `room`: `8` and `9`." in text


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_level_implies_the_one_in_which_only_the_table_nests_it(written):
    rows = table().with_columns(h=pl.col("g").str.slice(1).cast(int) // 2).cast({"h": str})
    model = written(CROSSED + WRITTEN + 'data "rows.csv"\n', rows)
    mean = expected(rows, {"g": ["g3", "new", "new", "g3"], "h": ["1", "new", "1", "2"], "x": [1.0] * 4})[0]
    found = model.query("y", {"g": "g3", "x": 1})
    assert_allclose(found["y"].mean, mean[0])
    assert "`h = 1`" in str(found)
    new = {"g": ["g3", "new", None, "g3"], "h": [None, None, "1", "2"], "x": [1.0] * 4}
    assert_allclose(model.predict(new, "y")["y.mean"], mean)


SERIES = "group g\nhidden u\nu[g] ~ N(0, s)\ninput y[1]\ny[t] ~ N(a + u[g] + phi·y[t-1], v)\n"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sequences_whose_first_step_is_an_input(written):
    y = np.random.default_rng(0).normal(size=(3, 8))
    rows = pl.DataFrame({"g": np.arange(24) // 8, "id": np.arange(24) // 4, "y": y.ravel()})
    model = written(SERIES + 'a = 0\nphi = 0.5\ns = 1\nv = 1\ndata "rows.csv" by "id"\n', rows)
    residuals = (y[:, 1:] - 0.5 * y[:, :-1])[:, [0, 1, 2, 4, 5, 6]]
    found = model.score()
    assert_allclose(found.loglik, stats.multivariate_normal(cov=1 + np.eye(6)).logpdf(residuals).sum())
    assert found.free_parameters == 4
    assert_allclose(model.predict(rows[4:8], "u")["u.mean"], residuals[0].sum() / 7)


def test_cases_with_one_variance_have_a_residual_and_the_curve_names_its_method():
    lines = "group g\ninput h\nhidden u\nu[g] ~ N(0, s)\ny | h = h0 ~ N(a + u[g], v)\ny | h = h1 ~ N(b + u[g], v)\n"
    fit = bndsl.loads(lines).learn(table().filter(pl.col("h") < "h2"))
    assert "residual" in str(fit)
    assert next(iter(fit.panels())).title.startswith("Fisher scoring: ")
