import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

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
