"""Laplace's method, corrected by importance sampling, for series with likelihood nodes below hidden Gaussians."""
