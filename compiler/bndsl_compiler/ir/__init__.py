"""What the checker gives the back ends, and what they give back. Immutable, and free of syntax."""
