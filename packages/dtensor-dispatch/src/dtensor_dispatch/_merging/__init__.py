"""`merge_collectives`: fewer collectives, for sums in another order. It needs no native module.

The loop and torch's own path call the same functions here, so ranks merge alike whichever they take.
"""
