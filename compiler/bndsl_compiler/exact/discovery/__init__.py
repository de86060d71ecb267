"""Finding a graph for a table."""
