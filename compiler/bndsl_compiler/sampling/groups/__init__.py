"""The likelihood of a grouped table, and the posterior of its group variables."""
