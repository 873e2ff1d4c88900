"""Telling what we did: the counts, and the report."""
