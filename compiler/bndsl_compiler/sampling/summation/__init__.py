"""Exact sums over the conditional distributions that the NumPyro model gives for its nodes."""
