"""What can stop an exact answer."""

from __future__ import annotations

from bndsl_grammar.diagnostics import Error


class NotExact(Error):
    """The answer needs a gate whose continuous parents are not all given, so it can only be sampled."""
