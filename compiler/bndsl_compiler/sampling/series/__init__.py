"""Passes over a series that read each step from the generated NumPyro model."""
