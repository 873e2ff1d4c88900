"""Ops, the boundary and collectives. Python asks torch for a plan (`planner.py`), and native code replays it."""
