"""Turning the loop on and off, and telling what it did."""
