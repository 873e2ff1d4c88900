"""Compiling the native module against the installed torch, and keeping the result."""
