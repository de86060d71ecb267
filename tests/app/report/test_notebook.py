import nbformat
import pytest
from nbclient import NotebookClient

from tests.app.report.samples import NAMES, ODD_NAMES, Page

CELLS = {
    "setup": "%load_ext bndsl\nrows = {'X': [1.0, 2.0, 6.0]}",
    "run": "%%bn fitted --engine exact --data rows\nX ~ N(m, v)\nlearn",
    "value": "fitted.parameters['m']",
    "model": "fitted",
    "result": "fitted.query()",
    "plot": "fitted.query().plot()",
    "pyplot": "%matplotlib inline\nimport matplotlib.pyplot",
    "plot with pyplot": "fitted.query().plot()",
    "odd names": "%%bn --engine exact" + ODD_NAMES.replace("simulate 200\nlearn\n", ""),
    "fault": "%%bn\nX ~ N(0, 1)\nY ~ Nromal(X, 1)",
    "help": "%%bn --help\nX ~ N(0, 1)",
    "no data": "%%bn --data absent\nX ~ N(0, 1)",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS.values()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        NotebookClient(notebook, kernel_name="python3", allow_errors=True, startup_timeout=300).execute()
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def page_of(outputs):
    [output] = outputs
    return Page(output.data["text/html"])


def test_the_magic_runs_its_cell_and_names_the_model(outputs):
    assert "3 rows; closed form" in page_of(outputs["run"]).text
    assert float(outputs["value"][0].data["text/plain"]) == pytest.approx(3)


def test_a_model_shows_as_a_graph_and_a_result_as_tables_and_pictures(outputs):
    assert page_of(outputs["model"]).nodes() == {"X": ["3 ± 2.16"]}
    assert {"table", "svg"} <= {tag for tag, _ in page_of(outputs["result"]).tags}


@pytest.mark.parametrize("cell", ["plot", "plot with pyplot"])
def test_a_figure_shows_once(outputs, cell):
    assert ["image/png" in output.data for output in outputs[cell]] == [True]


def test_odd_names_stay_text(outputs):
    page = page_of(outputs["odd names"])
    assert list(page.nodes()) == NAMES
    assert not {"script", "b"} & {tag for tag, _ in page.tags}


def test_help_lists_the_arguments(outputs):
    assert "--data VARIABLE" in outputs["help"][0].text


@pytest.mark.parametrize(("cell", "words"), [("fault", "3 | Y ~ Nromal(X, 1)"), ("no data", "there is no `absent`")])
def test_a_fault_shows_without_a_traceback(outputs, cell, words):
    assert {output.output_type for output in outputs[cell]} == {"stream"}
    assert words in "".join(output.text for output in outputs[cell])
