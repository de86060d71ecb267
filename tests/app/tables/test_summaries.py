import pytest

from bndsl_compiler.ir.network import Variable
from bndsl_grammar.diagnostics import Error
from tests.app.tables.models import X, cells, read, saved, static


def rows(values):
    return "".join(f"site {n},{value}\n" for n, value in enumerate(values))


TEN = rows(range(1, 11))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        *((f"{TEN}{label},55\n", 12) for label in ("", "All", "Total (all sites)", "Average", "SD", "Grand total:")),
        (TEN + "Average,5.5\n", 12),
        (TEN + "Std. dev.,3.03\n", 12),
        (TEN + "SD,2.872\n", 12),
        (TEN + "Min,1\nMean,5.5\nMax,10\n", 13),
        (rows([1, 2]) + "Subtotal,3\n" + rows([4, 5]) + "Subtotal,9\nTotal,12\n", 7),
        (rows([1, 2]) + "North Total,3\n" + rows([4, 5]) + "South Total,9\n", 7),
        (rows([1, 2]) + "Subtotal,3\n" + rows([4]) + "Total,7\n", 6),
    ],
)
def test_a_summary_is_refused(tmp_path, text, line):
    with pytest.raises(Error, match=rf"t.csv:{line}: .* of the rows above it"):
        read(saved(tmp_path, "name,x\n" + text), static(X))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("a,1\nb,2\n,3\n", id="tiny-and-unlabelled"),
        pytest.param("Poor,1\nGood,3\nAverage,2\n", id="tiny-ratings"),
        pytest.param("Shell,5\nTotal,5\n", id="one-row-above"),
        pytest.param(TEN + "SD,3\n", id="south-dakota"),
        pytest.param(TEN + "Max,10\n", id="a-person"),
        pytest.param(TEN + "Total,7\n", id="a-company"),
        pytest.param(TEN + "last,55\n", id="no-label-of-a-summary"),
        pytest.param("Average,5.5\n" + TEN + "Average,5.5\n", id="a-rating-that-others-have"),
        pytest.param(rows([0, 0, 0, 0, 0, 1]) + ",1\n", id="rare-events"),
    ],
)
def test_a_coincidence_is_kept(tmp_path, text):
    expected = [float(line.split(",")[1]) for line in text.splitlines()]
    assert cells(read(saved(tmp_path, "name,x\n" + text), static(X))) == {"x": expected}


def test_a_declared_state_is_no_summary(tmp_path):
    path = saved(tmp_path, "name,x\na,1\nb,2\nTotal,3\n")
    assert cells(read(path, static(Variable("name", ("a", "b", "Total")), X)))["x"] == [1, 2, 3]
