import gzip
import os

import numpy as np
import pytest

from bndsl.tables import delimited
from bndsl.tables.reading import read_batches
from bndsl_compiler.ir.limits import limit_memory
from bndsl_compiler.ir.network import Variable
from bndsl_grammar.diagnostics import Error
from tests.app.tables.models import KIND, X, Y, cells, read, saved, series, static

CLEAN = "id,kind,x\n1,a,1.5\n2,b,-1234.25\n3,a,\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned-with-spaces": " id kind        x\n  1    a      1.5\n  2    b -1234.25\n  3    a       NA\n",
    "decimal-commas": SEMICOLONS,
    "quoted-decimal-commas": 'id,kind,x\n1,a,"1,5"\n2,b,"-1.234,25"\n3,a,\n',
    "thousands-commas": CLEAN.replace("-1234.25", '"-1,234.25"'),
    "thousands-spaces": SEMICOLONS.replace("-1234", "−1\u202f234"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old-mac": CLEAN.replace("\n", "\r"),
    "no-last-line-end": CLEAN[:-1],
    "byte-order-mark": "\ufeffkind,x\na,1.5\nb,-1234.25\na,\n",
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.replace("id", "numéro").encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "The x of each kind, by id\n\n" + CLEAN,
    "separator-line": "sep=;\n" + SEMICOLONS,
    "header-case-and-spaces": CLEAN.replace("kind,x", "Kind ,X\xa0"),
    "padded": 'id, kind, x\n1, "a", 1.5\n2, "b", -1234.25\n3, "a",\n',
    "blank-lines": CLEAN.replace("\n", "\n\n  \n"),
    "empty-rows": CLEAN.replace("\n2", "\n,,\n2") + ",,\n,,,,\n",
    "separator-after-each-row": CLEAN.replace("\n", ",\n").replace("x,", "x"),
    "short-row": CLEAN.replace("3,a,", "3,a"),
    "line-break-in-a-cell": CLEAN.replace("\n1,", '\n"one\n1,b,7",'),
    "stray-quotes": CLEAN.replace("\n1,", '\n1" pipe,').replace("\n2,", '\n2" pipe,'),
    "state-case-and-spaces": CLEAN.replace(",b,", ", B ,"),
    "marker": CLEAN.replace("3,a,", "3,a,#N/A"),
}


@pytest.fixture(params=["one-block", "many-blocks"])
def blocks(request, monkeypatch):
    if request.param == "many-blocks":
        monkeypatch.setattr(delimited, "HEAD", 40)
        monkeypatch.setattr(delimited, "BLOCK", 3)


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_saving_reads_as_the_clean_file(tmp_path, saving, blocks):
    table = read(saved(tmp_path, SAVINGS[saving]), static(KIND, X))
    assert cells(table) == {"kind": [0, 1, 0], "x": [1.5, -1234.25, None]}
    assert table.missing == {"x": 1}


@pytest.mark.parametrize("count", [2, 6, 250])
@pytest.mark.parametrize("states", ["café thé", "mañana niño", "°C °F", "£5 €5", "µg µl", "Müller Weiß", "à é"])
def test_western_text_is_never_taken_for_another_script(tmp_path, states, count):
    text = "kind,x\r\n" + "".join(f"{state},{n / 7:.3f}\r\n" for n, state in enumerate(states.split() * count))
    table = read(saved(tmp_path, text.encode("cp1252")), static(Variable("kind", ()), X))
    assert table.states == {"kind": tuple(states.split())}
    assert "as Windows-1252 text" in table.notes[0]


@pytest.mark.parametrize(
    ("state", "encoding"), [("Москва", "cp1251"), ("北京市", "gbk"), ("東京", "cp932"), ("서울", "cp949")]
)
def test_the_code_page_of_the_models_script(tmp_path, state, encoding):
    path = saved(tmp_path, f"kind,x\n{state},1\nb,2\n".encode(encoding))
    assert cells(read(path, static(Variable("kind", ("b", state)), X)))["kind"] == [1, 0]


@pytest.mark.parametrize("cell", ["10%", "$10", "-$1.50", "10 €", "USD 10", "2.5 kg", "3 m2"])
def test_a_unit_is_not_a_missing_value(tmp_path, cell):
    with pytest.raises(Error, match="Write the number alone") as failure:
        read(saved(tmp_path, f"kind,x\na,1\nb,{cell}\n"), static(KIND, X))
    assert "`missing" not in str(failure.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("x;y\n1.234;2\n", [1.234], id="a-point-is-decimal"),
        pytest.param("x;y\n1.234;2,5\n", [1234], id="unless-the-file-shows-commas"),
        pytest.param("x;y\n1,234;2,5\n", [1.234], id="comma-shown-by-another-column"),
        pytest.param("x;y\n1,234;2.5\n", [1234], id="point-shown-by-another-column"),
        pytest.param("x;y;unused\n1,234;2;0,5\n", [1.234], id="shown-by-an-unused-column"),
        pytest.param('x,y,tags\n1.234,2,"1,2"\n2,2,none\n', [1.234, 2], id="a-list-shows-nothing"),
        pytest.param("x;y\n" + "1.234;1\n" * 20 + "0,5;1\n", [1234] * 20 + [0.5], id="shown-late"),
        pytest.param("x;y\n1,234,567;1\n12,34,567;1\n1'234;1\n", [1234567, 1234567, 1234], id="groups"),
    ],
)
def test_decimal_marks(tmp_path, text, expected, blocks):
    path, network = saved(tmp_path, text), static(X, Y)
    assert cells(read(path, network))["x"] == expected
    assert [x for batch in read_batches(path, network) for x in cells(batch)["x"]] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind;x\na;1,234\n", r"t.csv:2: .*`x` holds `1,234`.*1234 or 1.234"),
        ("kind;x\na;1.5\na;2,5\n", r"t.csv:3: .*`2,5`.*decimal points"),
        ("title\n\nkind,x\n\na,1\na,12 kg\n", r"t.csv:6: .*`x` holds `12 kg`"),
        ('n,kind,x\n"two\nlines",a,1\n,c,2\n', r"t.csv:4: .*`kind` holds `c`"),
        ("kind,x\n" + "a,1.5\n" * 30 + "a,inf\n", r"t.csv:32: .*`inf`"),
        ("kind,x\na,1e999\n", r"t.csv:2: .*`1e999`"),
        ("kind,x\na,1\na,1,5\n", r"t.csv:3: .*3 cells.*`5`"),
        ("kind,x\na,1\na,1,\nb,2\n", r"t.csv:3: .*3 cells"),
        ('kind,x\na,1\n"a,1\nb,2\n', r"t.csv:3: .*quotes"),
        ("id,kind,x\n1,a,1\nSource: a survey\n", r"t.csv:3: .*Source"),
        ("id,kind,x\n1,a,1\n2,b,3\nTotal,,4\n", r"t.csv:4: .*totals"),
        ("kind x\na 1\nb\n", r"t.csv:3: .*1 cell"),
        ("kind,x,x\na,1,2\n", r"t.csv:1: .*2 columns fit"),
        ("Kind,KIND,x\na,a,2\n", r"2 columns fit the name `kind`"),
        ("kind,z\na,1\n", r"(?s)no column `x`.*`with x = .*`hidden x`"),
        ("kind,x\n" + "a,1\n" * 99 + "a,\x1b[31m1\n", r"`\\x1b\[31m1`"),
        ("kind,x\n", "no rows"),
        ("", "empty"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read"),  # the bytes are in the test's name
    ],
)
def test_faults_name_the_line_column_and_value(tmp_path, text, message, blocks):
    with pytest.raises(Error, match=message):
        read(saved(tmp_path, text), static(KIND, X))


def test_faults_come_together(tmp_path):
    with pytest.raises(Error) as caught:
        read(saved(tmp_path, "kind,x\nc,1\na,z\nd,2\n"), static(KIND, X))
    assert sorted(fault.place[-1] for fault in caught.value.faults) == ["2", "3", "4"]


def test_empty_rows_of_a_series(tmp_path, blocks):
    assert cells(read(saved(tmp_path, "x\n\n1,5\n\n3\n\n\n"), series(X))) == {"x": [1.5, None, 3]}
    assert cells(read(saved(tmp_path, "x\n1\n\n3\n"), static(X))) == {"x": [1, 3]}
    assert cells(read(saved(tmp_path, "x,y\n1,1\n\n,\n3,3\n,\n"), series(X, Y)))["x"] == [1, None, 3]


def test_a_glob_joins_files_by_name_and_keeps_their_places(tmp_path):
    saved(tmp_path, "x,kind\n3,b\n", "part-10.csv")
    saved(tmp_path, "kind;X\na;1\n\nb;2\n", "part-2.csv")
    table = read(tmp_path / "part-*.csv", static(Variable("kind", ()), X))
    assert cells(table) == {"kind": [0, 1, 1], "x": [1, 2, 3]}
    places = [table.rows.take(slice(1, 3)).place(row) for row in range(2)]
    assert places == [f"{tmp_path / 'part-2.csv'}:4", f"{tmp_path / 'part-10.csv'}:2"]


def test_brackets_in_a_name_are_not_a_glob(tmp_path):
    saved(tmp_path, "x\n1\n", "t1.csv")
    assert cells(read(saved(tmp_path, "x\n2\n", "t[1].csv"), static(X))) == {"x": [2]}


def test_only_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    for source, message in [(tmp_path / "pipe.csv", "pipe"), (tmp_path, "folder"), (f"file://{tmp_path}", "URL")]:
        with pytest.raises(Error, match=message):
            read(source, static(X))


def test_batches_share_the_states_of_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "HEAD", 50)
    monkeypatch.setattr(delimited, "BLOCK", 500)
    x = np.random.default_rng(0).normal(size=300)
    path = saved(tmp_path, "kind,x\n" + "".join(f"{'z' if i < 299 else 'a'},{value}\n" for i, value in enumerate(x)))
    with limit_memory(4000):
        batches = list(read_batches(path, static(Variable("kind", ()), X)))
        with pytest.raises(Error, match="memory"):
            read(path, static(X))
    assert {batch.states["kind"] for batch in batches} == {("a", "z")}
    assert [value for batch in batches for value in cells(batch)["x"]] == x.tolist()
    assert batches[-1].rows.place(-1).endswith(":301")


def test_a_packed_file_is_refused_from_its_start(tmp_path):
    path = saved(tmp_path, gzip.compress(b"x,y\n") + gzip.compress(b"1,2\n" * 2**22) * 1000)
    with limit_memory(2**31), pytest.raises(Error, match="GiB of memory"):
        read(path, static(X, Y))


def test_each_file_of_a_glob_has_its_own_decimal_mark(tmp_path):
    saved(tmp_path, "id;x\n3;1,5\n", "part-2.csv")
    saved(tmp_path, "id,x\n1,1.250\n2,2.5\n", "part-1.csv")
    assert cells(read(tmp_path / "part-*.csv", static(X))) == {"x": [1.25, 2.5, 1.5]}
    saved(tmp_path, "id,x\n1,1.250\n", "part-1.csv")
    with pytest.raises(Error, match=r"part-1.csv:2.*1250 or 1\.250"):
        read(tmp_path / "part-*.csv", static(X))
