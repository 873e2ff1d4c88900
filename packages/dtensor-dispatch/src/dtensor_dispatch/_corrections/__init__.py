"""Where torch's DTensor gives another answer than plain tensors do, or leaves a rank waiting.

A correction stands in front of torch's own decision, in Python. So it holds in the loop's plans, in fallbacks, in
traced graphs, and on a machine that cannot build the loop. `kinds.py` lists them, and `hooks.py` puts them in place.

`results.py`, `keys.py` and `gradients.py` are repairs: they make torch's own path do what a replay does, and so cannot
be turned off.
"""
