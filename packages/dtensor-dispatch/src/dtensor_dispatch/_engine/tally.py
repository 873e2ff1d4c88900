"""What the planner has done since the counts were last reset. Importing this does not import torch."""

seconds = 0.0
verified = 0
rank: int | None = None  # for a report after the process group is gone
is_verifying = False  # a bug in our planning is then raised, rather than counted as a fallback
