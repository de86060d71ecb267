import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import bndsl

MODEL = bndsl.loads("""
Q : {a, b}
Q ~ Cat([0.4, 0.6])
Flag ~ Bernoulli(flag[Q])
X ~ N(m[Q], 1)
flag = [0, 0.5]
m = [0, 2]
""")
COLUMNS = {"note": ["p", "q", "r"], "Q": ["a", None, "b"], "Flag": [0, 0, 1], "X": [0.3, 1.0, None]}


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_a_target_is_predicted_from_the_other_cells_into_the_same_kind_of_table(kind):
    found = MODEL.predict(kind(COLUMNS), ["Q"])
    rows = [{"Flag": 0, "X": 0.3}, {"Flag": 0, "X": 1.0}, {"Flag": 1}]
    assert isinstance(found, kind)
    assert list(found["note"]) == COLUMNS["note"]
    assert_allclose(found["Q=a"], [MODEL.query("Q", row)["Q"].probs["a"] for row in rows])
    assert_allclose(found["loglik"], [MODEL.query("Q", row).log_evidence for row in rows])


def test_with_no_target_the_empty_cells_are_filled():
    found = MODEL.predict(pl.DataFrame(COLUMNS))
    assert found.columns == [*COLUMNS, "Q=a", "Q=b", "X.mean", "X.sd", "loglik", "problem"]
    assert_allclose(found["X.mean"], [0.3, 1, 2])
    assert_allclose(found["X.sd"], [0, 0, 1])


def test_an_impossible_row_keeps_its_place_and_gives_its_reason():
    with pytest.warns(UserWarning, match="1 row is impossible"):
        found = MODEL.predict(pl.DataFrame({"Q": ["a", "b"], "Flag": [1, 1]}), "X")
    assert found["X.mean"].to_list() == [None, 2]
    assert "Flag" in found["problem"][0]
    assert found["problem"][1] is None


def test_a_variable_with_no_column_counts_as_empty_and_is_listed():
    with pytest.warns(UserWarning, match="no column for `Flag`"):
        assert MODEL.predict({"X": [1.0]}, "Q")["Q=a"] == pytest.approx([0.4])


def test_in_a_series_gaps_are_filled_from_both_sides_and_a_full_column_is_predicted():
    model = bndsl.loads("x[1] ~ N(0, 1)\nx[t] ~ N(x[t-1], 1)\ny[t] ~ N(x[t], 0)")
    nothing = [np.nan] * 3
    assert_allclose(model.predict({"x": [0, np.nan, 4], "y": nothing}, "x")["x.mean"], [0, 2, 4])
    with pytest.warns(UserWarning, match="other columns alone"):
        assert_allclose(model.predict({"x": [9, 9, 9], "y": [1, 2, 3]}, "x")["x.mean"], [1, 2, 3])


def test_a_table_with_none_of_the_columns_is_refused():
    with pytest.raises(bndsl.Error, match="--with Flag=COLUMN"):
        MODEL.predict({"Q": ["a"], "reading": [1.0]}, "Q")


@pytest.mark.parametrize("small", [pl.Int8, pl.UInt8, pl.Int64])
def test_a_long_identifier_beside_another_files_floats_keeps_its_digits(tmp_path, small):
    for part, (key, kind) in enumerate([(2**53 + 1, pl.Int64), (3.0, pl.Float64), (7, small)]):
        pl.DataFrame({"id": pl.Series([key], dtype=kind), "X": [1.0], "Flag": [0]}).write_parquet(
            tmp_path / f"{part}.parquet"
        )
    assert MODEL.predict(tmp_path / "*.parquet", "Q")["id"].to_list() == [str(2**53 + 1), "3.0", "7"]


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_a_row_with_a_new_state_gets_a_problem_and_the_others_answers(kind):
    table = kind({"Q": ["a", "c", "b", "c"], "Flag": [0, 1, 1, 2]})
    with pytest.warns(UserWarning, match="2 rows have no answer") as notes:
        found = MODEL.predict(table, "X")
    assert len(notes) == 1
    assert_allclose(found["X.mean"], [0, np.nan, 2, np.nan])
    assert_allclose(found["loglik"], np.log([0.4, np.nan, 0.3, np.nan]))
    assert found["problem"][1] == "column `Q` holds `c`, which is not a state of `Q`"
    assert "`Q` holds `c`" in found["problem"][3] and "`Flag` holds `2`" in found["problem"][3]
    for step in (MODEL.learn, MODEL.score):
        with pytest.raises(bndsl.Error, match="not a state"):
            step({"Q": ["a", "c"], "Flag": [0, 0], "X": [1, 2]})


def test_a_new_state_is_no_empty_cell_to_fill():
    with pytest.warns(UserWarning, match="1 row has no answer"):
        found = MODEL.predict({"Q": ["a", "c"], "Flag": [0, 0], "X": [None, 1]})
    assert list(found)[3:] == ["X.mean", "X.sd", "loglik", "problem"]


def test_a_new_state_of_an_input():
    model = bndsl.loads("input Q : {a, b}\nX ~ N([0, 2][Q], 1)")
    with pytest.warns(UserWarning, match="1 row has no answer"):
        assert_allclose(model.predict({"Q": ["c", "b"]}, "X")["X.mean"], [np.nan, 2])


def test_in_a_series_the_other_rows_take_a_new_state_as_missing():
    model = bndsl.loads(
        "hidden S : {u, v}\nO : {a, b}\nS[1] ~ Cat([0.5, 0.5])\nS[t] ~ Cat([[0.9, 0.1], [0.2, 0.8]][S[t-1]])\n"
        "O[t] ~ Cat([[0.8, 0.2], [0.3, 0.7]][S[t]])"
    )
    with pytest.warns(UserWarning, match="take such a cell as missing"):
        found = model.predict({"day": [3, 1, 2], "O": ["c", "a", "b"]}, "S", time="day")
    expected = model.predict({"day": [3, 1, 2], "O": [None, "a", "b"]}, "S", time="day")
    assert_allclose(found["S=u"], [np.nan, *expected["S=u"][1:]])
    assert [problem is None for problem in found["problem"]] == [False, True, True]


def test_in_a_series_a_new_state_of_an_input_leaves_its_sequence_unanswered():
    model = bndsl.loads("input Q[t] : {a, b}\nx[1] ~ N(0, 1)\nx[t] ~ N(x[t-1] + [0, 2][Q[t]], 1)")
    with pytest.warns(UserWarning, match="2 rows have no answer"):
        found = model.predict({"id": [1, 2, 1, 2], "Q": ["c", "a", "b", "b"]}, "x", by="id")
    assert_allclose(found["x.mean"], [np.nan, 0, np.nan, 2])
    assert "another row" in found["problem"][2]


PUMPS = """
input failed : {no, yes}
temp ~ N(70, sd = 10)
hours ~ Weibull(shape = 1.9, scale = exp(10.6 - 0.03·temp)) censored if failed = no
Late := hours > 5000
"""
FLEET = {
    "temp": [70, 70, 70, 70, np.nan, np.nan, np.nan, np.nan],
    "hours": [4500, 6500, 100, np.nan, 4500, 6500, 100, np.nan],
    "failed": ["no", "no", "yes", "no"] * 2,
}


def survival(hours):
    """Return P(hours > this) at 70 degrees, and at an unknown temperature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    each = stats.weibull_min.sf(hours, 1.9, scale=np.exp(10.6 - 0.03 * (70 + 10 * np.append(0, nodes))))
    return np.array([each[0], each[1:] @ weights / weights.sum()])


@pytest.mark.parametrize("others", [[], ["Late"], ["hours", "temp"]], ids=["alone", "derived", "moments"])
@pytest.mark.filterwarnings("ignore:Approximate")
def test_keep_observed_gives_the_survival_of_units_in_service(others):
    with pytest.warns(UserWarning, match="conditional on the bound"):
        found = bndsl.loads(PUMPS).predict(FLEET, ["hours > 5000", *others], keep_observed=True)
    expected = np.transpose([survival(5000) / survival(4500), [1, 1], [0, 0], survival(5000)]).ravel()
    for column in {"hours > 5000", "Late=yes"} & found.keys():
        assert_allclose(found[column], expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Approximate")
def test_a_note_says_whether_the_bound_of_a_censored_row_was_used():
    model = bndsl.loads(PUMPS)
    with pytest.warns(UserWarning, match="ignore the bound.*--keep-observed"):
        assert_allclose(model.predict(FLEET, ["hours > 5000"])["hours > 5000"], survival(5000).repeat(4), atol=1e-6)
    with pytest.warns(UserWarning, match="conditional on the bound"):
        assert_allclose(model.predict(FLEET, ["Late"])["Late=yes"][::4], survival(5000) / survival(4500), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Approximate", "ignore:The column of")
def test_a_range_beyond_a_bound_uses_what_is_observed_below_it():
    model = bndsl.loads(PUMPS + "wear ~ N(0.001·hours, 1)\n")
    rows = {"temp": [70, 70], "hours": [4500, 100], "failed": ["no", "yes"], "wear": [6, 1]}

    def joint(hours):
        return stats.weibull_min.pdf(hours, 1.9, scale=np.exp(8.5)) * stats.norm.pdf(6, 0.001 * hours)

    expected = integrate.quad(joint, 4500, 5000)[0] / integrate.quad(joint, 4500, 20_000)[0]
    found = model.predict(rows, ["4000 < hours <= 5000"], keep_observed=True)
    assert_allclose(found["4000 < hours <= 5000"], [expected, 0], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Approximate")
def test_an_observed_value_comes_back_exactly_from_an_integral():
    found = bndsl.loads(PUMPS).predict(pl.DataFrame(FLEET, strict=False))
    assert found["temp.mean", "temp.sd"][:4].rows() == [(70, 0)] * 4
    assert found["hours.mean", "hours.sd"][2::4].rows() == [(100, 0)] * 2
    assert (found["hours.mean"][::4] > 4500).all()
