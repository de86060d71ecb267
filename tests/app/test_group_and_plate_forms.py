"""Groups that are inputs too, sequences named by several columns, ranges of counts, and the hints for mistakes."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bndsl
from bndsl.cli.main import main
from bndsl.steps.result import sampling_options
from bndsl.verification.checks import verify

SPLIT_PLOT = """
group recipe, replicate
input recipe
hidden u
u[recipe, replicate] ~ N(0, s)
angle ~ N(a[recipe] + u[recipe, replicate], v)
"""
VISITS = """
group patient
hidden u
u[patient] ~ N(0, s)
input y[1]
y[t] ~ N(u[patient] + phi*y[t-1], v)
"""
PUMPS = "plate i : 1..4\nPump : {ok, failed}\nPump[i] ~ Cat([0.9, 0.1])\n"
EFFECTS = "group g\ninput x\nhidden u\n"
OWN_LINE = "plate i : 1..3\nPump : {ok, failed}\nPump[i] ~ Bernoulli(p[i])\nPump[1] ~ Bernoulli(0.25)\n"


@pytest.fixture(scope="module")
def cakes():
    rng, plot = np.random.default_rng(0), np.arange(48) // 4
    angle = plot // 4 + rng.normal(size=12)[plot] + 0.5 * rng.normal(size=48)
    return pl.DataFrame({"recipe": np.array(list("ABC"))[plot // 4], "replicate": plot % 4 + 1, "angle": angle})


@pytest.fixture(scope="module")
def cake_fit(cakes):
    return bndsl.loads(SPLIT_PLOT).learn(cakes)


@pytest.fixture(scope="module")
def visits():
    rng, row = np.random.default_rng(0), np.arange(60)
    y = 2 * rng.normal(size=4)[row // 15] + rng.normal(size=60)
    return pl.DataFrame({"patient": row // 15, "visit": row // 5 % 3, "id": row // 5, "y": y})


def test_a_split_plot_equals_the_dense_gaussian(cakes, cake_fit):
    found, same = cake_fit.model.parameters, np.kron(np.eye(12), np.ones((4, 4)))
    cov, mean = found["s"] * same + found["v"] * np.eye(48), cakes["angle"].to_numpy().reshape(3, -1).mean(axis=1)
    assert_allclose(cake_fit.loglik, stats.multivariate_normal(mean.repeat(16), cov).logpdf(cakes["angle"]))
    effects = found["s"] * same @ np.linalg.solve(cov, cakes["angle"].to_numpy() - mean.repeat(16))
    known, new = mean[1] + effects[20], mean[1]
    assert_allclose(cake_fit.model.query("angle", {"recipe": "B", "replicate": 2})["angle"].mean, known, atol=1e-5)
    assert_allclose(cake_fit.model.query("angle", {"recipe": "B"})["angle"].mean, new, atol=1e-5)
    with pytest.warns(UserWarning, match="new level of `replicate`"):
        predicted = cake_fit.model.predict({"recipe": ["B", "B"], "replicate": [2, 99]}, "angle")
    assert_allclose(predicted["angle.mean"], [known, new], atol=1e-5)


def test_folds_keep_every_fixed_effect(cakes):
    assert "keep each level of replicate whole" in " ".join(str(bndsl.loads(SPLIT_PLOT).score(cakes, folds=4)).split())


@pytest.mark.parametrize("evidence", [None, {"recipe": "B"}])
def test_samples_share_an_effect_within_the_input_and_the_level(cakes, cake_fit, evidence):
    drawn = cake_fit.model.sample(48, evidence=evidence, inputs=cakes)
    assert drawn["u"].n_unique() == drawn.select("recipe", "replicate").n_unique() == (4 if evidence else 12)
    assert drawn.select("recipe", "replicate", "u").n_unique() == drawn["u"].n_unique()


def test_the_compiled_module_reads_one_column_as_both(cakes, cake_fit):
    from numpyro import handlers

    data = {name: cakes[name].to_numpy() for name in cakes.columns} | {"recipe": np.arange(48) // 16}
    trace = handlers.trace(handlers.seed(cake_fit.model.to_numpyro(), 0)).get_trace(data)
    effects = np.asarray(trace["u"]["value"])
    means = data["angle"].reshape(3, -1).mean(axis=1)
    assert_allclose(trace["angle"]["fn"].mean, means.repeat(16) + effects.repeat(4), atol=1e-4)


def test_several_columns_name_a_sequence(visits, tmp_path, capsys):
    model = bndsl.loads(VISITS)
    with pytest.raises(bndsl.Error, match='by "patient", "visit"'):
        model.learn(visits, by="visit")
    visits.write_csv(table := tmp_path / "visits.csv")
    fit = model.learn(table, by=["patient", "visit"])
    assert_allclose(fit.loglik, model.learn(visits, by="id").loglik)
    fit.model.save(tmp_path / "fit.bn")
    assert 'by "patient", "visit"' in (tmp_path / "fit.bn").read_text()
    saved = bndsl.load(tmp_path / "fit.bn")
    assert_allclose(saved.score(visits).loglik, fit.loglik)
    drawn = saved.sample(8, evidence={"y[1]": 0}, length=3)
    assert drawn.select("patient", "visit").n_unique() == 8
    assert np.isfinite(saved.score(drawn).loglik)
    (tmp_path / "plain.bn").write_text(f"{VISITS}learn")
    main(
        [
            "run",
            str(tmp_path / "plain.bn"),
            "--data",
            str(table),
            "--by",
            "patient",
            "--by",
            "visit",
            "--engine",
            "exact",
        ]
    )
    assert "12 sequences" in capsys.readouterr().out


def test_a_range_of_a_count_is_a_tail():
    model = bndsl.loads(f"{PUMPS}K := count(Pump[i] = failed)")
    result = model.query(["K > 1", "K", "1 <= K < 3", "K > 9"], {"Pump[1]": "failed"})
    found = result.to_dict()["exact"]
    assert found["K > 1"] == {"prob": pytest.approx(stats.binom.sf(0, 3, 0.1))}
    assert_allclose([found["1 <= K < 3"]["prob"], found["K > 9"]["prob"]], [stats.binom.cdf(1, 3, 0.1), 0])
    assert result.verify().status == "agree"
    entry = result.to_dict()
    entry["exact"]["K > 1"]["prob"] *= 1.05
    assert verify(result.problem, entry, sampling_options(0, None)).status == "disagree"


def test_an_entry_that_no_line_reads_is_not_needed_or_shown(tmp_path):
    model = bndsl.loads(f"{OWN_LINE}p = {{2: 0.1, 3: 0.2}}")
    assert_allclose([one.probs["failed"] for one in model.query("Pump")["Pump"].values()], [0.25, 0.1, 0.2])
    fit = model.learn(model.sample(50))
    assert " p[2]" in str(fit) and " p[1]" not in str(fit)
    fit.model.save(tmp_path / "fit.bn")
    assert_allclose(bndsl.load(tmp_path / "fit.bn").parameters["p"], fit.model.parameters["p"])


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (SPLIT_PLOT.replace("input recipe", ""), "add `input recipe`"),
        (SPLIT_PLOT.replace("group recipe,", "group"), "`group recipe, replicate`"),
        (SPLIT_PLOT.replace("a[recipe]", "a*recipe"), "Only an input with states"),
        ("input x\ny ~ x + (1 | g)", "`group g`"),
        (f"{EFFECTS}u[g] ~ N(0, 1)\ny ~ N(x + u[g], 1)\nquery u[308]", "`query u | g = 308`"),
        (f"{EFFECTS}u[g] ~ N(0, 1)\ny ~ N(x + u[g][1], 1)", "`u[Subject].1`"),
        (f"{PUMPS}Down := sum(Pump[i] = failed) >= 2", "`count(Pump[i] = failed)`"),
        (f"{PUMPS}K := sum(Pump[i])", "`count(Pump[i] = failed)`"),
        (f"{PUMPS}query count(Pump[i] = failed) >= 2", "`K := count(Pump[i] = failed)`"),
        (f"{PUMPS}K := count(Pump[i] = failed)\neffect Pump[1] on K > 1", "`Many := K > 1`"),
        ("plate i : 1..4\nX[i] ~ N(0, 1)\nM := min(X[i])", "all(X[i] > 10)"),
        ("plate i : 1..4\nX[i] ~ N(0, 1)\nM := mean(X[i])", "`sum(X[i])/4`"),
        ("plate i : 1..4\nX[i] ~ N(0, 1)\nM := total(X[i])", "`sum`, `count`, `any` and `all`"),
        (PUMPS.replace("Pump[i]", "Pump") + "Down := count(Pump = failed) >= 2", "`Pump[i] ~ …`"),
        (f"{OWN_LINE}p = {{1: 0.1, 3: 0.2}}", "no entry for `2`"),
    ],
)
def test_a_mistake_has_one_error_with_its_remedy(text, hint):
    with pytest.raises(bndsl.Error) as caught:
        bndsl.loads(text)
    assert hint in str(caught.value)
    assert len({(one.message, one.hint) for one in caught.value.diagnostics}) == 1


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (f"{EFFECTS}u[g] ~ N(b*x, s)\ny ~ N(u[g], v)", "in line 4 of the model"),
        (OWN_LINE, "use a `group`"),
    ],
)
def test_a_table_of_another_shape_has_one_error(text, hint):
    with pytest.raises(bndsl.Error) as caught:
        bndsl.loads(text).learn({"g": [1, 1], "x": [0, 1], "y": [1, 2], "Pump": ["ok", "failed"]})
    (found,) = caught.value.diagnostics
    assert hint in found.hint


def test_many_rare_rates_keep_their_standard_errors():
    counts = np.random.default_rng(0).poisson(0.1, (60, 20))
    fit = bndsl.loads("plate i : 1..60\nX[i] ~ Poisson(r[i])").learn({f"X[{i + 1}]": x for i, x in enumerate(counts)})
    totals = counts.sum(axis=1)
    assert_allclose(fit.standard_errors["r"], np.where(totals, totals**0.5 / 20, np.nan), rtol=1e-4)
