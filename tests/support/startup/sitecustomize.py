"""Collects garbage less often: searching torch's objects for it takes a third of the time of importing them."""

import gc

gc.set_threshold(200_000)
