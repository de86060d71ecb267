"""Exact inference in static networks."""
