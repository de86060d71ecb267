"""The derivatives of any model's log likelihood in its free parameters, and the standard errors that they give."""
