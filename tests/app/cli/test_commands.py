import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest

import bndsl
from bndsl.cli.gallery import gallery_folder
from bndsl.cli.main import main
from bndsl.steps import solve as solving
from bndsl_compiler.exact.static import query as static_query


@pytest.mark.parametrize("name", sorted(path.stem for path in gallery_folder().glob("*.bn")))
def test_each_gallery_model_is_copied_checked_and_run(command, name):
    assert name in command("example")
    command("example", name)
    assert "no errors" in command("check", f"{name}.bn")
    found = bndsl.run(f"{name}.bn", engine="exact")
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["steps"]
    assert "nan" not in repr(found).split()
    assert all(len(result.to_frame()) for result in found.results)


def test_an_example_does_not_replace_a_changed_file(command):
    Path("asia.bn").write_text("mine")
    assert "would replace" in command("example", "asia", status=1)
    assert Path("asia.bn").read_text() == "mine"


def test_penguins_agree_end_to_end(command):
    command("example", "penguins")
    printed = command("run", "penguins.bn", "--strict")
    assert "W[Adelie] 32.83 5.04 22.8 42.86" in " ".join(printed.split())  # least squares, with Student's interval
    assert printed.rstrip().endswith("✓ agree: 2 steps compared")
    assert "\x1b" not in printed


def test_a_wrong_exact_answer_exits_with_3(command, monkeypatch):
    Path("m.bn").write_text("X ~ N(0, 1)\nquery X")
    true = static_query.marginals

    def shifted(*arguments):
        found = true(*arguments)
        return replace(found, marginals={"X": replace(found.marginals["X"], mean=found.marginals["X"].mean + 0.2)})

    monkeypatch.setattr(static_query, "marginals", shifted)
    assert json.loads(command("run", "m.bn", "--json", status=3))["verdict"] == "disagree"


@pytest.mark.parametrize(("error", "verdict"), [(0, "agree"), (5, "disagree")])
def test_a_policy_is_checked_by_simulation(error, verdict, monkeypatch):
    true = solving.best_strategy
    monkeypatch.setattr(solving, "best_strategy", lambda *given: replace(true(*given), expected_utility=22.5 + error))
    assert bndsl.load(gallery_folder() / "oil.bn").solve().verify().status == verdict


def test_a_rare_ruin_that_no_run_meets_raises_no_alarm():
    model = bndsl.loads("Q ~ Bernoulli(1e-9)\ndecision D : {a, b}\nutility U = u[Q, D]\nu = [[1, 2], -1e9]")
    assert model.solve().verify().status == "agree"


def test_the_sampler_alone_gives_no_verdict(command):
    Path("m.bn").write_text("X ~ N(3, 1)\nquery X")
    found = json.loads(command("run", "m.bn", "--json", "--engine", "mcmc"))
    assert (found["verdict"], found["steps"][0]["exact"]) == (None, None)
    assert found["steps"][0]["mcmc"]["X"]["mean"] == pytest.approx(3, abs=0.05)


def test_strict_fails_a_fit_that_did_not_converge(command):
    model = "hidden K : 1..2\nK ~ Cat(pi)\nx ~ N(m[K], v)\nrandom\nsimulate 100\nlearn iterations = 1"
    Path("m.bn").write_text(model)
    assert "did not converge" in command("run", "m.bn", "--engine", "exact")
    command("run", "m.bn", "--engine", "exact", "--strict", status=3)


def test_a_fitted_file_answers_as_the_model_did_and_needs_no_data(command):
    command("example", "penguins")
    question = ("species | mass = 4200", "--json", "--engine", "exact")
    before = command("query", "penguins.bn", *question)
    command("learn", "penguins.bn", "-o", "fitted.bn")
    command("predict", "fitted.bn", "penguins.csv", "--target", "species", "-o", "out.csv",
            "--with", "mass=body_mass_g", "--with", "flipper=flipper_length_mm")  # fmt: skip
    Path("penguins.csv").unlink()
    assert command("query", "fitted.bn", *question) == before
    assert pl.read_csv("out.csv")["species=Gentoo"].sum() == pytest.approx(124, abs=3)


def test_sampling_conditions_on_what_is_given(command):
    Path("m.bn").write_text("A ~ Bernoulli(0.1)\nB ~ Bernoulli(b[A])\nb = [0, 0.5]")
    assert command("sample", "m.bn", "-n", "3", "--given", "B = 1") == "A,B\n1,1\n1,1\n1,1\n"


@pytest.mark.parametrize(
    "words",
    [
        ("learn", "penguins.bn", "-o", "./penguins.bn"),
        ("sample", "penguins.bn", "-o", "penguins.csv"),
        ("predict", "penguins.bn", "penguins.csv", "-o", "penguins.csv"),
        ("convert", "penguins.bn", "penguins.bn"),
    ],
)
def test_an_output_never_replaces_an_input(command, words):
    command("example", "penguins")
    assert "would replace" in command(*words, status=1)


def test_every_fault_is_shown_with_its_line_and_a_caret(command):
    Path("m.bn").write_text("X ~ N(0, 1\nY ~ Normal(0, 2)\n")
    printed = command("run", "m.bn", status=1)
    assert "m.bn:1:" in printed
    assert "m.bn:2:" in printed
    assert "  2 | Y ~ Normal(0, 2)\n    |" in printed


def test_check_finds_a_query_that_lacks_a_value(command):
    Path("m.bn").write_text("X ~ N(m, 1)\nquery X")
    assert "m.bn:2:1" in command("check", "m.bn", status=1)


@pytest.mark.parametrize("words", [(), ("run",), ("run", "m.bn", "--seed", "-1"), ("run", "m.bn", "--memory", "lots")])
def test_wrong_usage_exits_with_2(words):
    with pytest.raises(SystemExit, match="2"):
        main(words)


def test_memory_sets_the_limit(command):
    Path("m.bn").write_text("X ~ N(0, 1)")
    assert "limit is 1 MiB" in command("sample", "m.bn", "-n", "1000000", "--memory", "1MiB", status=1)


def test_fmt_checks_without_changing_and_then_changes(command):
    Path("m.bn").write_text("X~N(0,1) # kept\n")
    command("fmt", "--check", "m.bn", status=1)
    command("fmt", "m.bn")
    assert Path("m.bn").read_text().split() == ["X", "~", "N(0,", "1)", "#", "kept"]
    command("fmt", "--check", "m.bn")


def modules_after(code):
    listing = f"{code}\nimport sys\nprint(*{{name.partition('.')[0] for name in sys.modules}})"
    done = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True, env=os.environ)
    return set(done.stdout.splitlines()[-1].split())


def test_the_exact_engine_imports_nothing_heavy():
    def running(name):
        return f"from bndsl.cli.main import main\nmain(['run', {str(gallery_folder() / name)!r}, '--engine', 'exact'])"

    heavy = {"jax", "numpyro", "scipy", "polars", "pandas", "rich", "matplotlib", "pygls", "dask"}
    assert not modules_after(running("asia.bn")) & heavy
    assert not modules_after(running("penguins.bn")) & {"jax", "numpyro"}


def test_the_program_leaves_with_its_status_once_exit_handlers_have_run():
    script = """
import atexit, sys
import bndsl.cli.main
from bndsl.__main__ import program
bndsl.cli.main.main = lambda: atexit.register(print, "tidied", end="") and 3
sys.exit(program())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "tidied", "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("words", [["sample", "m.bn", "-n", "5"], ["run", "m.bn", "--engine", "exact"]])
def test_output_to_a_full_disk_is_one_error(words, tmp_path):
    (tmp_path / "m.bn").write_text("X ~ N(0, 1)\nquery X")
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "bndsl", *words]
        done = subprocess.run(command, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("error: ")
    assert "No space left" in line


def test_a_fitted_regression_is_asked_sampled_and_compiled(command):
    Path("m.bn").write_text("input x\ny ~ N(a + b·x, v)")
    Path("rows.csv").write_text("x,y\n1,1\n2,3\n3,2\n")
    command("learn", "m.bn", "rows.csv", "-o", "fitted.bn")
    found = json.loads(command("query", "fitted.bn", "y | x = 2", "--engine", "exact", "--json"))
    assert found["steps"][0]["exact"]["y"]["mean"] == pytest.approx(2)
    assert "y.mean" in command("predict", "fitted.bn", "rows.csv", "--target", "y")
    assert command("sample", "fitted.bn", "--given", "x = 2").startswith("x,y")
    assert "def model" in command("compile", "fitted.bn")
    assert "the input `x`" in command("run", "fitted.bn", status=1)


def test_the_language_server_exits_cleanly():
    calls = [("initialize", {"capabilities": {}}), ("shutdown", None)]
    messages = [{"id": i, "method": method, "params": params} for i, (method, params) in enumerate(calls)]
    bodies = [json.dumps({"jsonrpc": "2.0", **message}) for message in [*messages, {"method": "exit"}]]
    stream = "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies)
    done = subprocess.run([sys.executable, "-m", "bndsl", "lsp"], input=stream.encode(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
