"""The checks of `infer`, and of the later steps that average over its posterior."""
