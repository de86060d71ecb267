import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bndsl.data.tables.writing import with_columns
from bndsl_compiler.ir.network import Role, Variable
from bndsl_grammar.diagnostics import Error
from tests.app.tables.models import KIND, X, Y, cells, read, static

COLUMNS = {"kind": ["b", None, "a"], "x": [1.5, 2.0, None]}
VECTOR = Variable("v", components=("length", "width"))


@pytest.mark.parametrize(
    "source",
    [
        COLUMNS,
        {"kind": np.array(["b", "", "a"]), "x": np.ma.array([1.5, 2, 9], mask=[0, 0, 1])},
        {"kind": ("B", np.nan, " a"), "x": ["1,5", 2, "NA"]},
        {"kind": pd.Categorical(COLUMNS["kind"]), "x": pl.Series(COLUMNS["x"])},
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS, dtype=object),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(COLUMNS).astype({"kind": pd.CategoricalDtype(["unseen", "b", "a"]), "x": "float32"}),
        pd.DataFrame(COLUMNS).set_index("kind"),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"kind": pl.Categorical, "x": pl.Decimal(5, 2)}),
        pl.DataFrame(COLUMNS).cast({"kind": pl.Enum(["unseen", "b", "a"])}),
        pl.LazyFrame(COLUMNS),
        pa.table(COLUMNS),
    ],
)
def test_every_kind_of_frame(source):
    assert cells(read(source, static(KIND, X))) == {"kind": [1, -1, 0], "x": [1.5, 2, None]}


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("states", "column", "expected"),
    [
        (("NA", "None"), ["None", "NA", "N/A"], [1, 0, -1]),
        (("a", "A"), ["A", "a", " A"], [1, 0, 1]),
        (("1", "2"), [2.0, np.nan, 1.0], [1, -1, 0]),
        (("1", "2"), ["2.0", "?", " 1"], [1, -1, 0]),
        (("1", "300"), [300, None, 1], [1, -1, 0]),
        (("0.5", "1.0"), [1.0, 0.5], [1, 0]),
        (("1", "0"), [True, False], [0, 1]),
        (("0", "1"), ["TRUE", "false"], [1, 0]),
        (("True", "False"), [False, None, True], [1, -1, 0]),
        (("yes", "no"), [False, True], [1, 0]),
        (("é", "e"), ["e\u0301"], [0]),
    ],
)
def test_cells_match_states(make, states, column, expected):
    source = make({"kind": column, "id": list(range(len(column)))})
    assert cells(read(source, static(Variable("kind", states)))) == {"kind": expected}


@pytest.mark.parametrize(
    ("column", "states", "numbers"),
    [
        ([10, 9, -1], ("-1", "9", "10"), [2, 1, 0]),
        (["10", "9.0", "9", "NA"], ("9", "10"), [1, 0, 0, -1]),
        (["b", "Z", "10", "9"], ("10", "9", "Z", "b"), [3, 2, 0, 1]),
        (["Na", "K", "NA", "-99"], ("K", "Na"), [1, 0, -1, -1]),
        (np.array([3, 1]), ("1", "3"), [1, 0]),
        (["x", " x", "y\u00a0", " 1.0"], ("1", "x", "y"), [1, 1, 2, 0]),
        (pd.Categorical(["b"], ["a", "b"]), ("a", "b"), [1]),
        (pd.Categorical([1, 3], [3, 2, 1]), ("3", "2", "1"), [2, 0]),
        (pd.Categorical([" b", "-99"], ["b", "-99", "a", " b"]), ("b", "a"), [0, -1]),
        (pd.cut([3], [0, 2, 10]), ("(0, 2]", "(2, 10]"), [1]),
        (pl.Series(["b", "NA", "a"], dtype=pl.Categorical), ("a", "b"), [1, -1, 0]),
    ],
)
def test_states_from_the_data(column, states, numbers):
    table = read({"kind": column}, static(Variable("kind", ())), missing=("-99",))
    assert (table.states, cells(table)) == ({"kind": states}, {"kind": numbers})


LEVELS = ("low", "unseen", "NA", "high")
LEVELLED = pd.DataFrame({"kind": pd.Categorical(["high", "NA", None, "low"], LEVELS), "id": range(4)})


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "frame",
    [
        LEVELLED,
        pa.Table.from_pandas(LEVELLED).to_pandas(types_mapper=pd.ArrowDtype),
        pa.Table.from_pandas(LEVELLED),
        pl.from_pandas(LEVELLED).cast({"kind": pl.String}).cast({"kind": pl.Enum(LEVELS)}),
    ],
)
def test_a_categorical_gives_its_levels(tmp_path, frame, saved):
    if saved:
        path = tmp_path / "t.parquet"
        frame.write_parquet(path) if isinstance(frame, pl.DataFrame) else pq.write_table(pa.table(frame), path, 2)
    table = read(path if saved else frame, static(Variable("kind", ())))
    assert (table.states, cells(table)) == ({"kind": LEVELS}, {"kind": [3, 2, -1, 0]})


@pytest.mark.parametrize(("other", "states"), [(["a", "c"], ("c", "b", "a")), (["d", "a"], ("a", "b", "c", "d"))])
def test_files_whose_levels_differ(tmp_path, other, states):
    for number, levels in enumerate([other, ["c", "b", "a"]]):
        pd.DataFrame({"kind": pd.Categorical(["a"], levels)}).to_parquet(tmp_path / f"{number}.parquet")
    table = read(tmp_path / "*.parquet", static(Variable("kind", ())), keep_rows=True)
    assert (table.states, with_columns(table, {})["kind"].to_list()) == ({"kind": states}, ["a", "a"])


def test_a_polars_categorical_in_parquet_has_no_levels(tmp_path):
    pl.DataFrame({"kind": pl.Series(["b", "a"], dtype=pl.Categorical)}).write_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet", static(Variable("kind", ()))).states == {"kind": ("a", "b")}


@pytest.mark.parametrize("column", [["a", "A"], ["a", "a."], list(range(101)), [None]])
def test_states_that_need_a_declaration(column):
    with pytest.raises(Error, match=r"(?i)declare"):
        read({"kind": column}, static(Variable("kind", ())))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_a_frames_floats_are_not_copied(make):
    source = make({"x": np.arange(1000.0)})
    column = read(source, static(X)).rows.columns["x"]
    assert np.shares_memory(column, np.asarray(source["x"]))
    assert not column.flags.writeable


def test_a_later_edit_of_a_pandas_frame_leaves_the_rows_as_they_were():
    frame = pd.DataFrame({"x": [1.5, 2.0]})
    table = read(frame, static(X))
    frame.loc[0, "x"] = 9.0
    assert cells(table) == {"x": [1.5, 2]}


def test_a_dict_of_arrays_needs_no_frame_library():
    code = (
        "import sys, numpy as np; from tests.app.tables.models import *;"
        "read({'x': np.ones(2), 'kind': np.array(['a', 'B'])}, static(X, KIND));"
        "sys.exit(bool({'polars', 'pandas', 'narwhals'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "source",
    [
        {"v": np.array([[1, 2], [3, 4], [5, 6]])},
        {"v": [[1, 2], [3, 4], [5, 6]]},
        pl.DataFrame({"v": [[1, 2], [3, 4], [5, 6]]}),
        {"width": [2, 4, 6], "v.length": [1, 3, 5]},
    ],
)
def test_vectors(source):
    assert cells(read(source, static(VECTOR))) == {"v": [[1, 3, 5], [2, 4, 6]]}


def test_options_and_roles():
    network = static(X, replace(Y, hidden=True), replace(KIND, role=Role.DECISION), Variable("link", auxiliary=True))
    source = {"Mass (g)": [1, -99.0, 3], "y": [0, 0, 0], "n": [2, 1, 0], "x": [7, 7, 7]}
    table = read(source, network, columns={"x": "mass (g)"}, missing=("-99",), weight="n")
    assert (cells(table), table.rows.weights.tolist()) == ({"x": [1, None]}, [2, 1])
    assert table.unused_columns == ("x",)
    assert "`y` is hidden" in table.notes[0]


def test_names_that_differ_only_in_case():
    assert cells(read({"X": [1], "x": [2]}, static(X, Variable("X")))) == {"x": [2], "X": [1]}


def test_inherited_options_give_way():
    table = read({"x": [1]}, static(X), columns={"x": "Mass"}, sheet="2024", inherited=True)
    assert (cells(table), table.rows.weights, table.notes) == ({"x": [1]}, None, ())


def test_absent_columns():
    network = static(X, Variable("sensor1"), VECTOR, KIND)
    table = read({"x": [1], "sensor2": [1], "width": [2], "kind": ["c"]}, network, absent_ok=True, ignore=["kind"])
    assert (table.absent, cells(table)) == (("sensor1", "v.length"), {"x": [1], "v": [[None], [2]]})
    with pytest.raises(Error, match="Did you mean its column `knd`"):
        read({"x": [1], "knd": ["a"]}, network, absent_ok=True)


@pytest.mark.parametrize(
    ("source", "network", "options", "message"),
    [
        ({"x": [1, None], "y": [1, 2]}, static(replace(X, role=Role.INPUT), Y), {}, "(?s)row 2: .*`x`.*distribution"),
        ({"y": [1]}, static(replace(X, role=Role.INPUT), Y), {"absent_ok": True}, "no column `x`"),
        ({"x": [1, np.inf]}, static(X), {}, "row 2: .*`inf`"),
        ({"x": [1, [2]]}, static(X), {}, "row 2: .*not a number"),
        ({"x": np.array(["2024-01-01"], "M8[D]")}, static(X), {}, "not a number"),
        ({"x": [1], "y": [1, 2]}, static(X, Y), {}, "`x` has 1, `y` has 2"),
        ({"x": 1}, static(X), {}, "list or an array"),
        ({"x": [1]}, static(X, Y), {"columns": {"y": "x"}}, "claimed by both"),
        ({"x": [1]}, static(X), {"columns": {"z": "x"}}, "`with` names `z`"),
        ({"x": [1], "n": [-1]}, static(X), {"weight": "n"}, "negative"),
        ({"x": [1], "n": [None]}, static(X), {"weight": "n"}, "no weight"),
        ({"v": np.ones((2, 3))}, static(VECTOR), {}, "2 numbers in each row"),
        ({"kind": [1.5]}, static(Variable("kind", ("1", "2"))), {}, "`1.5`"),
        (np.ones((2, 2)), static(X), {}, "not a table"),
    ],
)
def test_errors(source, network, options, message):
    with pytest.raises(Error, match=message):
        read(source, network, **options)


def test_columns_of_one_matrix():
    matrix = np.arange(6.0).reshape(3, 2)
    assert read({"x": matrix[:, 0], "y": matrix[:, 1]}, static(X, Y)).missing == {}
    matrix[1, 1] = np.nan
    assert read({"x": matrix[:, 0], "y": matrix[:, 1]}, static(X, Y)).missing == {"y": 1}


@pytest.mark.parametrize("count", [255, 256, 257])
@pytest.mark.parametrize("make", [dict, pl.DataFrame])
def test_more_states_than_a_byte_can_number(make, count):
    states = tuple(f"s{number}" for number in range(count))
    table = read(make({"kind": [*states, None]}), static(Variable("kind", states)), keep_rows=True)
    assert cells(table) == {"kind": [*range(count), -1]}


def test_only_keep_rows_keeps_empty_rows_and_drops_weights():
    source = {"x": [1, None, 3], "n": [2, None, 0]}
    table = read(source, static(X), weight="n", absent_ok=True)
    assert (cells(table), table.rows.weights.tolist()) == ({"x": [1]}, [2])
    table = read(source, static(X), weight="n", keep_rows=True)
    assert (cells(table), table.rows.weights) == ({"x": [1, None, 3]}, None)
