"""Learning: sufficient statistics, then one maximisation; by EM where the rows leave something unknown."""
