"""Telling whether the pieces of torch that the package depends on are those that were tested."""
