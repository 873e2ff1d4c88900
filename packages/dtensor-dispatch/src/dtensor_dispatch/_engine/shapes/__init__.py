"""Carrying an op's plan over to other sizes."""
