"""Answers that are worked out from several queries: effects, information, derivatives."""
