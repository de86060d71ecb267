"""Models for the pictures' tests, and a reader of the HTML that they make."""

from functools import cache
from html.parser import HTMLParser
from pathlib import Path

import bndsl

GALLERY = Path(__file__).parents[3] / "models"

NAMES = ["<script>alert(1)</script>", '"; x', "$x$", "年龄", "a\\N&amp;", "_under"]
STATES = ["<b>", "$\\frac$", "高"]
ODD_NAMES = r"""
# </title><script>alert(2)</script>
`<script>alert(1)</script>` : {"<b>", "$\frac$", "高"}
`<script>alert(1)</script>` ~ Cat(`<i>`)
`"; x` ~ N(`$m$`[`<script>alert(1)</script>`], 1)
`$x$` ~ N(`"; x`, 1)
年龄 ~ N(`$x$`, 1)
`a\N&amp;` ~ N(年龄, 1)
_under ~ N(年龄, 1)
`<i>` = [0.2, 0.3, 0.5]
`$m$` = [-4, 0, 5]
simulate 200
learn
query | _under = 1
"""

EVERY_SHAPE = """
input price
hidden Mood : {low, high}
decision Buy : {no, yes} | Seen
Seen : {no, yes}
Mood ~ Cat([0.25, 0.75])
Seen ~ Cat([[0.9, 0.1], [0.2, 0.8]][Mood])
spend ~ N(2·price + [0, 1][Buy], 1)
utility Joy = [[0, -1], [0, 2]][Mood, Buy]
"""


@cache
def gallery_run(name):
    return bndsl.run(GALLERY / f"{name}.bn", engine="exact")


def run_of(text, **options):
    return bndsl.run(bndsl.loads(text), engine="exact", **options)


def chain(length):
    return "X0 ~ N(0, 1)\n" + "".join(f"X{i} ~ N(X{i - 1}, 1)\n" for i in range(1, length))


class Page(HTMLParser):
    """`tags` with their attributes, all `texts`, and the texts of each graph's nodes by their names."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.graphs, self._node = [], [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if ("class", "graph") in attributes:
            self.graphs.append([])
        elif ("class", "node") in attributes and self._node is not False:
            self.graphs[-1].append(node := [])
            self._node = node
        if tag == "figcaption":
            self._node = False

    def handle_endtag(self, tag):
        if tag in ("figure", "svg") and (tag == "figure" or self._node):
            self._node = None

    def handle_data(self, text):
        self.texts.append(text)
        if isinstance(self._node, list) and text.strip() and self.tags[-1][0] == "text":
            self._node.append(text)

    def nodes(self, graph=0):
        return {texts[0]: texts[1:] for texts in self.graphs[graph]}

    @property
    def text(self):
        return "".join(self.texts)
