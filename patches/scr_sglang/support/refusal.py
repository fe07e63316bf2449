"""Raise the error that stops the start."""

from collections.abc import Iterable
from typing import NamedTuple

from scr.config import InvalidInputError


class Cause(NamedTuple):
    what: str
    way_out: str | None = None


class UnsupportedError(InvalidInputError):
    def __init__(self, what: str, way_out: str | None = None) -> None:
        way_out = way_out or "serve it without Suffix Cache Reuse"
        super().__init__(f"Suffix Cache Reuse does not support {what}: {way_out}")


def refuse(causes: Iterable[Cause]) -> None:
    """Name every cause. If one of them has no way out, advice on the others would not help."""
    found = list(dict.fromkeys(causes))
    if not found:
        return
    if not all(cause.way_out for cause in found):
        ordered = sorted(found, key=lambda cause: cause.way_out is not None)
        raise UnsupportedError(", nor ".join(cause.what for cause in ordered))
    *others, last = found
    lines = [f"{what}: {way_out}" for what, way_out in others]
    raise UnsupportedError(";\n  nor ".join([*lines, last.what]), last.way_out)
