"""The checks of `solve`, `effect`, `rank` and `sensitivity`, which sum over the NumPyro model's densities."""
