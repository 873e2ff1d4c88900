"""Turning the loop on in a program that does not call `enable()`."""
