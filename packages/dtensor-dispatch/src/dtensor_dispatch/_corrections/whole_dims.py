HANDLERS = {}


def review(d):
    return None


def depends_on_sizes(d):
    return False
