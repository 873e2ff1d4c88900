"""For the server that forks the ranks: hash torch's functions once, and not in each rank."""

import sys

from dtensor_dispatch._patching import fingerprint

for line in fingerprint.LOCK.read_text().splitlines()[1:]:
    if (place := line.split()[0]).partition(":")[0] in sys.modules:
        fingerprint.fingerprint(fingerprint.stored_at(place))
