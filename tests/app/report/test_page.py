import subprocess
import sys

import numpy as np
import pytest

import bndsl
from bndsl.report.page import report_html
from bndsl.verification.record import Estimate, Status, Verdict
from tests.app.report.samples import EVERY_SHAPE, GALLERY, NAMES, ODD_NAMES, STATES, Page, chain, gallery_run, run_of

RAIN = """
Rain, Wet : {no, yes}
Rain ~ Cat([0.8, 0.2])
Wet ~ Cat([[0.9, 0.1], [0.2, 0.8]][Rain])
depth ~ N([0, 10][Rain], 9)
"""


def test_nodes_hold_their_marginals_before_and_after_evidence():
    page = Page(report_html(run_of(RAIN + "query Rain | Wet = yes\nquery Rain | do(Wet = yes)")))
    assert page.nodes(0) == {
        "Rain": ["no", "80.0%", "yes", "20.0%"],
        "Wet": ["no", "76.0%", "yes", "24.0%"],
        "depth": ["2 ± 5"],
    }
    assert page.nodes(1) == {"Rain": ["no", "33.3%", "yes", "66.7%"], "Wet": ["= yes"], "depth": ["6.67 ± 5.59"]}
    assert page.nodes(2)["Rain"] == page.nodes(0)["Rain"]
    assert page.nodes(2)["Wet"] == ["set to yes"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(EVERY_SHAPE, {"Mood": ["low", "25.0%", "high", "75.0%"], "Buy": ["{no, yes}"]}, id="decision"),
        pytest.param("X ~ N(1, 4)\nY ~ N(b·X, 1)", {"X": ["1 ± 2"], "Y": ["real"]}, id="no-value"),
        pytest.param("input u\nX ~ N(1, 4)\nY ~ N(X + u, 1)", {"X": ["1 ± 2"], "Y": ["real"]}, id="input"),
        pytest.param(
            "G : {a, b}\nX ~ N(1, 4)\nG ~ Cat(softmax(w·X))\nw = [0, 1]", {"G": ["a", "35.2%", "b", "64.8%"]}, id="gate"
        ),
        pytest.param("Q ~ Cat(p)", {"Q": ["states from the data"]}, id="no-states"),
        pytest.param("X[1] ~ N(1, 4)\nX[t] ~ N(X[t-1], 1)", {"X[t]": ["1 ± 2"]}, id="first-step"),
        pytest.param("Q ~ Bernoulli(1e-9)", {"Q": ["0", ">99.9%", "1", "<0.1%"]}, id="nearly-certain"),
    ],
)
def test_a_node_shows_a_marginal_only_where_it_has_one(text, expected):
    assert expected.items() <= Page(bndsl.loads(text)._repr_html_()).nodes().items()


def test_the_verdict_is_told_in_words_with_its_reason():
    run = run_of(RAIN + "query Rain\nquery Wet")
    assert "Not compared" in Page(report_html(run)).text
    run.outcomes[0].verdict = Verdict(Status.AGREE, "all is well")
    run.outcomes[1].verdict = Verdict(Status.DISAGREE, "`Wet` is off", {("Wet", "yes"): Estimate(0.5, 0.01, 0.24)})
    text = Page(report_html(run)).text
    assert text.index("✗ disagree") < text.index("✓ agree: all is well") < text.index("✗ disagree: Wet is off")
    assert "1 agree, 1 disagree" in text


def test_the_policy_is_shown():
    assert "when Test = yes and Seismic = diffuseno" in Page(report_html(gallery_run("oil"))).text


def test_odd_names_stay_text_and_nothing_is_loaded():
    run = run_of(ODD_NAMES)
    for html in (report_html(run), run.model._repr_html_()):
        page = Page(html)
        assert {*NAMES, *STATES} <= set(page.texts)
        assert not {"script", "b", "i", "img", "iframe"} & {tag for tag, _ in page.tags}
        links = [value for _, given in page.tags for key, value in given.items() if key in ("href", "src")]
        assert all(link.startswith(("#", "data:")) for link in links)


def test_a_report_is_the_same_each_time_and_names_no_folder(tmp_path):
    for name in ("one.html", "two.html"):
        gallery_run("waste").save_report(tmp_path / name)
    html = (tmp_path / "one.html").read_text(encoding="utf-8")
    assert html == (tmp_path / "two.html").read_text(encoding="utf-8")
    assert str(GALLERY) not in html


def test_a_long_series_makes_a_small_page():
    flow = np.random.default_rng(0).normal(size=100_000)
    run = run_of("hidden X\nX[1] ~ N(0, 1)\nX[t] ~ N(X[t-1], 1)\nY[t] ~ N(X[t], 1)\nsmooth X", data={"Y": flow})
    assert len(report_html(run)) < 100_000


def test_of_a_large_network_the_part_around_the_question_is_drawn():
    page = Page(report_html(run_of(chain(200) + "query X99")))
    assert "40 of the 200 nodes" in page.text
    assert page.nodes()["X99"] == ["0 ± 10"]


def test_a_run_loads_only_what_its_report_needs(tmp_path):
    script = f"""
import sys, bndsl
run = bndsl.run({str(GALLERY / "asia.bn")!r}, engine="exact")
assert not {{"bndsl.report", "pygraphviz"}} & set(sys.modules)
run.save_report({str(tmp_path / "asia.html")!r})
assert not {{"matplotlib", "jax", "IPython"}} & set(sys.modules)
bndsl.run({str(GALLERY / "penguins.bn")!r}, engine="exact").save_report({str(tmp_path / "penguins.html")!r})
assert not {{"matplotlib.pyplot", "jax"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "95% interval" in (tmp_path / "penguins.html").read_text(encoding="utf-8")


def test_a_mean_that_rounds_up_keeps_its_plain_form():
    assert Page(report_html(run_of("X ~ N(999.7, 400)\nquery"))).nodes() == {"X": ["999.7 ± 20"]}
