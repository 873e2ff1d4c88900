"""The backward of a composite op that ran as one plan. Its forward needs no planner: the loop records it."""
