"""Inference and learning where rows share the variables of their groups."""
