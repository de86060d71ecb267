"""The exception by which the NumPyro back end declines a check."""


class Unchecked(Exception):
    """NumPyro cannot make this check in reasonable time or memory. The message gives the reason."""
