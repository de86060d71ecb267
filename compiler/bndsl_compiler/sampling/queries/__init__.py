"""Samplers for questions about a static network."""
