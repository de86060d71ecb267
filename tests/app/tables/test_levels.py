"""The columns of groups: how their cells become levels, and what may not vary within one."""

import numpy as np
import pytest

import bndsl
from bndsl.data.tables.reading import read_table
from bndsl_compiler.ir.steps import TableOptions

NESTED = "group batch, cask; input x; hidden b, c; b[batch] ~ N(w·x, 1); c[cask] ~ N(b[batch], 1); y ~ N(c[cask], 1)"
SERIES = "group batch; hidden b; b[batch] ~ N(0, 1); y[t] ~ N(b[batch], 1)"


def read(text, lines, tmp_path, **options):
    (path := tmp_path / "t.csv").write_text(lines.replace(" / ", "\n"))
    return read_table(path, bndsl.loads(text.replace("; ", "\n")).network, TableOptions(**options))


def names(table, group):
    codes, levels = table.rows.levels[group]
    return [levels[code] for code in codes]


def test_levels_are_sorted_and_their_spaces_and_decimal_zeros_dropped(tmp_path):
    table = read(NESTED, "Lot,CASK,x,y / B,10,1,0 /  A ,9.0,2,0 / A,9,2,0", tmp_path, columns={"batch": "Lot"})
    assert [own.names for own in table.rows.levels.values()] == [("A", "B"), ("9", "10")]
    assert names(table, "cask") == ["10", "9", "9"]


def test_a_blank_cell_takes_what_its_level_shows_elsewhere_or_else_a_new_level(tmp_path):
    table = read(NESTED, "batch,cask,x,y / A,1,5,0 / ,1,,0 / A,,,0 / A,NA,,0 / ,2,7,0 / ,2,,0", tmp_path)
    assert table.rows.levels["batch"].codes.tolist() == [0, 0, 0, 0, 1, 1]
    assert len(set(table.rows.levels["cask"].codes)) == 4
    np.testing.assert_array_equal(table.rows.columns["x"], [[5, 5, 5, 5, 7, 7]])
    assert "`cask` is missing in 2 rows, for which a new level is assumed" in table.notes


@pytest.mark.parametrize(
    ("text", "lines", "words"),
    [
        (NESTED, "batch,cask,x,y / A,1,5,0 / A,2,5,0 / B,1,5,0", r"t.csv:4.*`batch`.*`B` here and `A`.*t.csv:2"),
        (NESTED, "batch,cask,x,y / A,1,5,0 / B,2,1,0 / A,3,6,0", r"t.csv:4.*`x`.*`6` here and `5`.*t.csv:2"),
        ("group g; k : {a, b}; k[g] ~ Cat(p)", "g,k / 1,a / 1, / 1,b", r"t.csv:4.*`k`.*`b` here and `a`.*t.csv:2"),
        ("group g; input x[g]; y ~ N(x, 1)", "g,x,y / 1,1,0 / 1,2,0", r"t.csv:3.*`x` has one value for each `g`"),
        (SERIES, "batch,y / A,1 / B,2", r"(?s)t.csv:3.*throughout a sequence.*by \"batch\""),
        (SERIES, "bach,y / A,1", r"(?s)no column .*batch.*with batch = \"bach\""),
        (NESTED, "batch,cask,x,y / north,1,5,0 / North,2,5,0", "another spelling"),
    ],
)
def test_what_varies_within_a_level_is_refused_with_its_rows(text, lines, words, tmp_path):
    with pytest.raises(bndsl.Error, match=words):
        read(text, lines, tmp_path)
