"""Plans for the boundary, and for the redistributions that it and ops cause."""
