"""Asking torch what a call should do, and writing the answer down as a plan. `planner.py` is the way in."""
