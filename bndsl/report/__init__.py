"""Pictures and pages: the graph, the HTML report, figures and notebooks."""
