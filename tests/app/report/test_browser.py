"""Reports in a real browser: no message, no request, no overlapping labels and nothing cut off."""

import shutil
from pathlib import Path

import pytest

import bndsl
from tests.app.report.samples import EVERY_SHAPE, GALLERY, ODD_NAMES, gallery_run, run_of

CHROMIUM = shutil.which("chromium")
FLAWS = (Path(__file__).parent / "flaws.js").read_text(encoding="utf-8")
ALARM = GALLERY.parents[1] / "shared/data/networks/alarm.bif"
LONG_NAMES = f"""
{"W" * 60} : {{{", ".join(f"{'M' * 30}{i}" for i in range(40))}}}
{"W" * 60} ~ Cat(p)
{"very_long_" * 9} ~ N(m[{"W" * 60}], 1e-12)
random
simulate 4000
learn
query
"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


def flaws_of(browser, path):
    flaws = []
    with browser.new_page() as page:
        page.on("console", lambda message: flaws.append(message.text))
        page.on("pageerror", flaws.append)
        page.on("request", lambda request: flaws.extend({request.url} - {path.as_uri()}))
        page.goto(path.as_uri(), timeout=120_000)
        page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        for media, width in (("screen", 1280), ("screen", 360), ("print", 700)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            flaws += [f"{media} {width}: {flaw}" for flaw in page.evaluate(FLAWS)]
    return flaws


@pytest.mark.parametrize(
    "make_run",
    [
        *(pytest.param(lambda name=name: gallery_run(name), id=name) for name in ("waste", "nile", "pigs")),
        pytest.param(lambda: run_of(ODD_NAMES), id="odd-names"),
        pytest.param(lambda: run_of(LONG_NAMES), id="long-names"),
        pytest.param(lambda: run_of(EVERY_SHAPE + "query Mood | Seen = yes"), id="every-shape"),
        pytest.param(
            lambda: bndsl.run(ALARM, engine="exact"),
            id="alarm",
            marks=pytest.mark.skipif(not ALARM.exists(), reason="alarm.bif is not here"),
        ),
    ],
)
def test_a_report_has_no_flaw(browser, make_run, tmp_path):
    make_run().save_report(tmp_path / "report.html")
    assert flaws_of(browser, tmp_path / "report.html") == []


def test_the_check_sees_flaws(browser, tmp_path):
    labels = '<text y="20">one</text><text y="22">two</text><text x="95" y="45">three</text>'
    (tmp_path / "bad.html").write_text(f'<figure><svg width="100" height="50">{labels}</svg></figure>')
    assert {"print 700: overlap: one and two", "print 700: cut off: three"} <= set(
        flaws_of(browser, tmp_path / "bad.html")
    )
