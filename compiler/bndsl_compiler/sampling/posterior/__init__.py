"""The likelihood of data under the generated model, and the posterior of its parameters."""
