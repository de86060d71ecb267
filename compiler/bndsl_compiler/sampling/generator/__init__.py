"""Writes the Python source of a NumPyro model."""
