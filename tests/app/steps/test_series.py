import pytest

import bndsl

MODEL = bndsl.loads("hidden x\nx[1] ~ N(0, 100)\nx[t] ~ N(x[t-1], 1)\ny[t] ~ N(x[t], 0)")
DATA = {"id": ["b", "a", "b", "a"], "day": [3, 2, 1, 1], "y": [3.0, 20, 1, 10]}
READING = {"by": "id", "time": "day", "every": 1}


def test_rows_that_were_sorted_or_added_say_where_they_belong():
    found = MODEL.smooth(DATA, **READING)
    frame = found.to_frame()
    assert frame["sequence", "step", "table_row"].rows() == [
        ("b", 1, 2),
        ("b", 2, None),
        ("b", 3, 0),
        ("a", 1, 3),
        ("a", 2, 1),
    ]
    assert frame["x.mean"].to_list() == pytest.approx([1, 2, 3, 10, 20])
    assert found.to_dict()["index"]["table_row"] == frame["table_row"].to_list()


def test_a_forecast_is_listed_by_sequence():
    found = MODEL.forecast(DATA, horizon=2, **READING)
    assert found.to_frame()["sequence", "ahead"].rows() == [("b", 1), ("b", 2), ("a", 1), ("a", 2)]
    assert repr(found).splitlines()[3].split() == ["a", "1", "20", "1"]


def test_a_hidden_variable_cannot_be_scored():
    with pytest.raises(bndsl.Error, match="hidden"):
        MODEL.score(DATA, "x")
