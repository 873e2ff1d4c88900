"""Plans for the redistributions that ops and the boundary cause."""
