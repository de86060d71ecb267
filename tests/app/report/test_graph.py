from xml.etree import ElementTree

import pygraphviz
import pytest

import bndsl
from bndsl.cli.main import main
from tests.app.report.samples import EVERY_SHAPE, GALLERY, NAMES, ODD_NAMES, chain


def as_graphviz_draws(model, tmp_path):
    """The DOT file, read by Graphviz: its nodes by their drawn text, and its arrows with their labels."""
    model.save(tmp_path / "graph.dot")
    graph = pygraphviz.AGraph(str(tmp_path / "graph.dot"))
    drawn = ElementTree.fromstring(graph.draw(format="svg", prog="dot")).iterfind(".//{*}g[@class='node']")
    names = {node.findtext("{*}title"): node.findtext("{*}text") for node in drawn}
    arrows = {(names[edge[0]], names[edge[1]]): edge.attr["label"] or "" for edge in graph.edges()}
    return {names[node]: dict(node.attr) for node in graph.nodes()}, arrows


def svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iterfind(".//{*}text")]


def test_each_kind_of_node_has_its_own_outline(tmp_path):
    nodes, arrows = as_graphviz_draws(bndsl.loads(EVERY_SHAPE), tmp_path)
    looks = {tuple(node.get(key) for key in ("shape", "style", "peripheries")) for node in nodes.values()}
    assert len(looks) == len(nodes) == 6
    assert set(arrows) == {
        *[("Mood", "Seen"), ("Seen", "Buy"), ("price", "spend"), ("Buy", "spend"), ("Mood", "Joy"), ("Buy", "Joy")]
    }


def test_the_links_of_a_noisy_or_are_looked_through(tmp_path):
    text = "".join(f"{name} ~ Bernoulli(0.1)\n" for name in "ABCD")
    text += "E ~ NoisyOr(0.9 if A, 0.8 if B, 0.7 if C, 0.6 if D, 0.01)"
    nodes, arrows = as_graphviz_draws(bndsl.loads(text), tmp_path)
    assert set(nodes) == set("ABCDE")
    assert set(arrows) == {(cause, "E") for cause in "ABCD"}


def test_arrows_name_their_lags(tmp_path):
    model = bndsl.loads(
        "c ~ N(0, 1)\nX[1] ~ N(0, 1)\nX[2] ~ N(0, 1)\nX[t] ~ N(X[t-1] - 0.5·X[t-2] + c, 1)\n"
        "Y[1] ~ N(X[1], 1)\nY[t] ~ N(X[t] + X[t-1], 1)\nZ[t] ~ N(Y[t], 1)"
    )
    expected = {("X[t]", "X[t]"): "t−1, t−2", ("X[t]", "Y[t]"): "t, t−1", ("c", "X[t]"): "", ("Y[t]", "Z[t]"): ""}
    assert as_graphviz_draws(model, tmp_path)[1] == expected
    model.save(tmp_path / "graph.svg")
    assert sorted(svg_texts(tmp_path / "graph.svg")) == ["X[t]", "Y[t]", "Z[t]", "c", "t, t−1", "t−1, t−2"]


def test_odd_names_stay_text(tmp_path):
    model = bndsl.loads(ODD_NAMES)
    assert list(as_graphviz_draws(model, tmp_path)[0]) == NAMES
    model.save(tmp_path / "graph.svg")
    assert svg_texts(tmp_path / "graph.svg") == NAMES


def test_a_control_character_leaves_the_svg_well_formed(tmp_path):
    bndsl.loads(r"`a\u{1}b` ~ N(0, 1)").save(tmp_path / "graph.svg")
    assert svg_texts(tmp_path / "graph.svg") == ["a�b"]


def test_the_command_draws_the_same_picture_twice(tmp_path, capfd):
    for name in ("one.svg", "two.SVG"):
        assert not main(["convert", str(GALLERY / "pigs.bn"), str(tmp_path / name)])
    assert (tmp_path / "one.svg").read_bytes() == (tmp_path / "two.SVG").read_bytes()
    assert not capfd.readouterr().err


def test_a_graph_too_dense_to_lay_out_is_refused_but_has_a_dot_file(tmp_path):
    lines = (f"X{i} ~ N({' + '.join(f'X{j}' for j in range(i)) or 0}, 1)" for i in range(45))
    model = bndsl.loads("\n".join(lines))
    with pytest.raises(bndsl.Error, match="45 nodes and 990 arrows is too large to draw"):
        model.save(tmp_path / "graph.svg")
    model.save(tmp_path / "graph.dot")
    assert [path.name for path in tmp_path.iterdir()] == ["graph.dot"]
    assert pygraphviz.AGraph(str(tmp_path / "graph.dot")).number_of_edges() == 990


def test_a_long_chain_is_drawn_whole(tmp_path):
    bndsl.loads(chain(300)).save(tmp_path / "graph.svg")
    assert len(svg_texts(tmp_path / "graph.svg")) == 300
