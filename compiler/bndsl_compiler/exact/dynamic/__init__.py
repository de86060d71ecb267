"""Dynamic networks: scans over the interface, the unknowns that one step hands to the next."""
