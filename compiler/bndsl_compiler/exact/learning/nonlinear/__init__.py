"""Learning by direct search, for models with expressions of their parameters or with a constraint on their order."""
