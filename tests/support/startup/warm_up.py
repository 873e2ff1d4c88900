"""For the server that forks the ranks: do once what each rank's `enable()` would do before it changes anything."""

import dtensor_dispatch._corrections.switch
import dtensor_dispatch._engine.planner  # noqa: F401
from dtensor_dispatch._patching import fingerprint
from dtensor_dispatch._torch_places import locked_places

for place in locked_places():
    fingerprint.fingerprint(fingerprint.stored_at(place))
