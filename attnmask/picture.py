"""Pictures of masks."""


def draw(mask):
    return repr(mask)
