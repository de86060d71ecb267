"""The exact engine, in NumPy."""
