"""Slips in naming a table or its parts, through the Python API."""

import numpy as np
import pytest

import bndsl
from tests.app.tables.models import saved

WALK = "y[1] ~ N(0, 9)\ny[t] ~ N(y[t-1], 1)\n"
DECIDING = "decision D : {a, b}\nutility U = [1, 2][D]\nx ~ N(m, 1)\n"
TABLE = {"g": ["a", "b"], "y": [1.0, 2.0], 7: [3.0, 4.0]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["g", "y"]}, "`by` takes the name of one column"),
        ({"weight": np.ones(2)}, "Put the weights in a column"),
        ({"time": np.arange(2)}, "Put the times in one column"),
        ({"sheet": 1.5}, "the name of one sheet"),
        ({"columns": ["g", "y"]}, "takes a dict"),
    ],
)
def test_an_option_of_the_wrong_type(options, message):
    with pytest.raises(bndsl.Error, match=message):
        bndsl.loads(WALK.replace("1)\n", "v)\n")).learn(TABLE, **options)


def test_a_list_of_one_name_and_a_numbered_column():
    fitted = bndsl.loads("y[1] ~ N(m, 1)\ny[t] ~ N(y[t-1], 1)").learn(TABLE, by=["g"], columns={"y": 7})
    assert fitted.parameters["m"] == pytest.approx(3.5)


@pytest.mark.parametrize("child", ["y ~ N(k[D], 1)", "y ~ N([1, 2][D], 1)", "hidden h\nh ~ N(k[D], 1)\ny ~ N(h, 1)"])
def test_a_decision_needs_a_column_only_where_the_data_depends_on_it(child):
    table = {"x": [1.0, 2.0], "y": [1.0, 3.0]}
    assert bndsl.loads(DECIDING).learn(table).parameters["m"] == pytest.approx(1.5)
    with pytest.raises(bndsl.Error, match=r"(?s)no column `D`.*`with D = "):
        bndsl.loads(DECIDING + child).learn(table)


def test_a_line_separator_does_not_hide_a_statement_in_a_comment():
    with pytest.raises(bndsl.Error, match=r"U\+2028"):
        bndsl.loads("x ~ N(m, 1)  # the mean follows\u2028m = 2\n")


def test_a_count_and_a_unit_need_quotes():
    with pytest.raises(bndsl.Error, match='`every "15 minutes"`'):
        bndsl.loads(WALK + 'data "t.csv" time "d" every 15 minutes')


@pytest.mark.parametrize("name", ["rows.csv", "rows.TSV.gz", "rows.xlsx", "rows.parquet"])
def test_a_table_is_not_a_model(tmp_path, name):
    with pytest.raises(bndsl.Error, match="is a table") as failure:
        bndsl.load(saved(tmp_path, "x,y\n1,2\n", name))
    assert len(str(failure.value).splitlines()) == 1
