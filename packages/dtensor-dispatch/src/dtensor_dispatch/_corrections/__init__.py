"""Where torch's DTensor gives another answer than plain tensors do, or leaves a rank waiting.

A correction stands in front of torch's own decision, in Python. So it holds in the loop's plans, in fallbacks, in
traced graphs, and on a machine that cannot build the loop. It has a name in `kinds.py`, its ops in `table.py`, what it
needs of torch in `features.py`, and a self-check in `examples.py`.

`results.py`, `keys.py` and `gradients.py` are repairs: they make torch's own path do what a replay does, and so cannot
be turned off.
"""
