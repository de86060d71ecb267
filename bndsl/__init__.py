"""Bayesian networks as text, solved exactly and checked by MCMC."""
