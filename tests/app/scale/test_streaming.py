"""A table that is read in batches gives what it gives in memory."""

import gc
import gzip
import json
import pickle
import tempfile

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import bndsl
from bndsl.cli.main import main
from bndsl.data import datasets
from bndsl.data.streaming import spilling, split
from bndsl.data.streaming.split import SplitRows
from tests.app.scale.cases import BODY, HIDDEN, LOW_MEMORY, ROWS, TRUTH, assert_same, table


@pytest.fixture
def stream(monkeypatch, tmp_path):
    """Calls a function as if every table were large."""
    monkeypatch.chdir(tmp_path)

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(datasets, "SMALL_TABLE", 1)
            patch.setattr(spilling, "_PART_BYTES", 2**18)
            return function(*arguments, **options)

    return call


def saved(frame, kind):
    if kind == "glob":
        for number, part in enumerate(frame.iter_slices(2300)):
            part.write_csv(f"part-{number}.csv")
        return "part-*.csv"
    if kind == "parquet":
        frame.write_parquet("rows.parquet", row_group_size=5000)
    else:
        with (gzip.open if kind == "csv.gz" else open)(f"rows.{kind}", "wb") as file:
            file.write(frame.write_csv().encode())
    return f"rows.{kind}"


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "parquet", "glob"])
def test_closed_form_with_states_from_the_data(stream, kind):
    path, model = saved(table().sort("K", descending=True), kind), bndsl.loads(BODY)
    found, expected = stream(model.learn, path, weight="n"), model.learn(path, weight="n")
    assert len(found.data.source.summaries) > 2
    assert_same(found.to_dict(), expected.to_dict())
    assert repr(found) == repr(expected)
    assert_same(stream(found.model.score, path).to_dict(), expected.model.score(path).to_dict())


@pytest.mark.parametrize(
    ("text", "rows", "options"),
    [
        pytest.param(HIDDEN, 32_000, {"iterations": 3, "restarts": 2}, id="starts-from-a-sample"),
        pytest.param(BODY, ROWS, {"restarts": 1}, id="to-convergence"),
    ],
)
def test_em(stream, text, rows, options):
    path, model = saved(table(0.1, rows), "glob"), bndsl.loads(text)
    found, expected = stream(model.learn, path, **options), model.learn(path, **options)
    assert found.iterations and found.data.notes == expected.data.notes
    assert_same(found.to_dict(), expected.to_dict(), 1e-9)


def test_a_column_that_is_empty_in_whole_parts_is_filled_in_as_elsewhere(stream):
    frame = table(0.1).with_columns(pl.when(pl.int_range(ROWS) > ROWS // 2).then("Y"))
    path, model, options = saved(frame, "csv"), bndsl.loads(BODY), {"iterations": 3, "restarts": 1, "tolerance": 0}
    assert_same(stream(model.learn, path, **options).trace, model.learn(path, **options).trace)


@pytest.mark.parametrize("room", [0, 2**19])
@pytest.mark.parametrize("rest", ["Z ~ Cat(p)", "hidden Z : 1..2\nZ ~ Cat(p)\nY ~ N(m[Z], v)"], ids=["observed", "em"])
def test_the_rows_of_a_softmax_node_wait_on_disk(stream, monkeypatch, rest, room):
    monkeypatch.setattr(split, "_LIKELIHOOD_BYTES", room)
    path, model = saved(table().sort("X"), "parquet"), bndsl.loads(f"input X\nK ~ Cat(softmax(b[Z] + W·X))\n{rest}")
    options = {"iterations": 3, "restarts": 1}
    found, expected = stream(model.learn, path, **options), model.learn(path, **options)
    assert_same([found.loglik, found.trace], [expected.loglik, expected.trace])
    assert_same(found.to_dict()["parameters"], expected.to_dict()["parameters"], 1e-8)


def test_the_rows_of_a_count_wait_on_disk(stream, monkeypatch):
    monkeypatch.setattr(split, "_LIKELIHOOD_BYTES", 0)
    path = saved(table().with_columns(C=pl.col("X").abs().round(), D=pl.col("Y").abs().round()), "parquet")
    model = bndsl.loads("input X\nC ~ Poisson(r·abs(X))\nD ~ Poisson(2·exp(a + b·C))")
    assert_same(stream(model.learn, path).to_dict()["parameters"], model.learn(path).to_dict()["parameters"], 1e-8)


def test_the_rows_of_a_censored_time_wait_on_disk(stream, monkeypatch):
    monkeypatch.setattr(split, "_LIKELIHOOD_BYTES", 0)
    path = saved(table().sort("X").with_columns(C=(pl.col("Y") > 1).cast(int), T=(pl.col("Y") / 4).exp()), "parquet")
    model = bndsl.loads("input X\ninput C : 0..1\nT ~ Weibull(shape = k, scale = exp(a + b·X)) censored if C = 1")
    assert_same(stream(model.learn, path).to_dict()["parameters"], model.learn(path).to_dict()["parameters"], 1e-7)


def test_a_table_over_the_memory_limit_streams_with_no_option(stream):
    path, model = saved(table(rows=100_000), "csv"), bndsl.loads(BODY)
    with bndsl.limits(memory=LOW_MEMORY):
        fit = model.learn(path)
        with pytest.raises(bndsl.Error, match="all 100,000 rows at once"):
            fit.model.score(path, folds=2)
    assert isinstance(fit.data.source, SplitRows)
    assert_same(fit.to_dict(), model.learn(path).to_dict())


def test_errors_name_the_file_and_line(stream):
    frame = table().with_columns(pl.col("X").cast(pl.String))
    frame[20_000, "X"] = "tall"
    with pytest.raises(bndsl.Error, match=r"part-8\.csv:1602: error: column `X` holds `tall`"):
        stream(bndsl.loads(BODY).learn, saved(frame, "glob"))
    frame = table().with_columns(K=pl.lit("a"))
    frame[20_000, "K"] = frame[23_000, "K"] = "c"
    model, path = bndsl.loads(TRUTH.replace("0.5, 0.3, 0.2", "0.5, 0.5, 0")), saved(frame, "glob")
    with pytest.raises(bndsl.Error, match=r"part-8\.csv:1602: error: this row is impossible .* for 1 other"):
        stream(model.score, path)
    rows = stream(bndsl.loads(BODY).learn, path).data.rows
    assert [rows.place(row) for row in range(ROWS)] == [f"part-{r // 2300}.csv:{r % 2300 + 2}" for r in range(ROWS)]


def test_later_steps_use_the_whole_table(stream):
    model = bndsl.loads(
        "input X\nZ ~ Cat(q)\nY ~ N(b[Z] + w[Z]·X, s)\n"
        f'data "{saved(table(), "csv")}"\nlearn\neffect Z on Y\nscore folds = 3\nsimulate 50\nscore'
    )
    found, expected = stream(bndsl.run, model, engine="exact"), bndsl.run(model, engine="exact")
    assert_same(found.to_dict(), expected.to_dict())
    ask = {"targets": "Z", "interval": 0.9}
    assert_same(found.model.query(**ask).to_dict(), expected.model.query(**ask).to_dict())


def test_the_verdict_covers_every_streamed_row(stream):
    fit = stream(bndsl.loads(BODY).learn, saved(table(rows=40_000), "parquet"))
    verdict = stream(fit.verify)
    assert verdict.status == "agree" and not verdict.unchecked
    assert verdict.json["point"]["loglik"] == pytest.approx(fit.loglik, rel=1e-10)


def test_a_fit_outlives_its_file_and_leaves_nothing_behind(stream, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    path, model = saved(table(), "csv"), bndsl.loads(BODY)
    fit, expected = stream(model.learn, path), model.learn(path).to_dict()
    (tmp_path / path).unlink()
    assert_same(fit.to_dict(), expected)
    assert_same(pickle.loads(pickle.dumps(fit)).to_dict(), expected)
    file = fit.data.source.parts._file
    del fit
    gc.collect()
    assert file.closed and not any(folder.iterdir())


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("kind", ["csv", "parquet", "glob"])
def test_predict_writes_what_it_would_in_memory(stream, kind, output):
    frame = table(rows=8000).with_columns(pl.when(pl.int_range(8000) < 7990).then("Y"), K=pl.lit("a"))
    frame[10, "K"] = frame[7000, "K"] = "c"
    path, model = saved(frame, kind), bndsl.loads(TRUTH.replace("0.5, 0.3, 0.2", "0.5, 0.5, 0"))
    if kind == "glob":
        frame[-3:].drop("other").with_columns(more=1).rename({"X": "x"}).write_csv("part-99.csv")
    with pytest.warns(UserWarning, match="2 rows are impossible"):
        stream(model.predict, path, output=output)
        model.predict(path, output=f"whole-{output}")
    read = pl.read_csv if output.endswith("csv") else pl.read_parquet
    assert "Y.mean" in read(output).columns
    assert_frame_equal(read(output), read(f"whole-{output}"), rel_tol=1e-12)


def test_predict_takes_an_absent_column_as_empty(stream):
    path, model = saved(table(rows=8000).drop("Y"), "glob"), bndsl.loads(TRUTH)
    with pytest.warns(UserWarning, match="no column for `Y`, taken as missing"):
        stream(model.predict, path, output="out.parquet")
        assert_frame_equal(pl.read_parquet("out.parquet"), model.predict(path))


def test_predict_answers_the_rows_beside_a_new_state(stream):
    frame, model = table().drop("Y"), bndsl.loads(TRUTH)
    frame[5, "K"] = frame[ROWS - 1, "K"] = "d"
    path = saved(frame, "csv")
    with pytest.warns(UserWarning, match="2 rows have no answer"):
        stream(model.predict, path, "Y", output="out.parquet")
        assert_frame_equal(found := pl.read_parquet("out.parquet"), model.predict(path, "Y"))
    assert found["Y.mean"].is_null().arg_true().to_list() == [5, ROWS - 1]
    assert found["problem"].is_not_null().arg_true().to_list() == [5, ROWS - 1]


def test_predict_leaves_no_output_after_a_late_error(stream, tmp_path, capsys):
    (tmp_path / "m.bn").write_text(TRUTH)
    path = saved(table(), "csv")
    with (tmp_path / path).open("a") as file:
        file.write("a,low,one,1,1,1\n")
    assert stream(main, ["predict", "m.bn", path, "-o", "out.csv"]) == 1
    assert f"rows.csv:{ROWS + 2}" in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.bn", "rows.csv"]
    with pytest.raises(bndsl.Error, match="would replace the input"):
        bndsl.loads(TRUTH).predict(path, output=path)


def test_the_command_learns_under_a_low_limit(stream, tmp_path, capsys):
    (tmp_path / "m.bn").write_text(BODY)
    path = saved(table(rows=60_000), "csv")
    assert main(["learn", "m.bn", path, "--json", "--memory", "4MiB", "--threads", "2"]) == 0
    [step] = json.loads(capsys.readouterr().out)["steps"]
    assert_same(step["parameters"], bndsl.loads(BODY).learn(path).to_dict()["parameters"])
