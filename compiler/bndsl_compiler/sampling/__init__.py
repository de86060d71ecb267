"""The NumPyro back end. It shares no numerics with the exact engine."""
