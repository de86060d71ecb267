"""The best strategy of a limited-memory influence diagram."""
