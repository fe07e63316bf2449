"""Show text that came from a user or a model."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Replace each half of a surrogate pair, which is valid JSON but cannot be encoded."""
    return _SURROGATE.sub("\ufffd", text)


def printable(text: str, keep: str = "") -> str:
    """Return `text` with all that could steer a terminal escaped, but for what is in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
