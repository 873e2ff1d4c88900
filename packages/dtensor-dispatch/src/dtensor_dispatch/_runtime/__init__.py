"""Turning us on and off."""
