"""Numerical integration in static networks, where likelihood nodes have unobserved numeric parents."""
