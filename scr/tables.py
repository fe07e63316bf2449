"""Lay out the commands' tables."""

from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.table import Table


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], texts: Collection[int] = (0,)
) -> Table:
    """The columns that are not among the `texts` hold numbers."""
    result = Table(
        *header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for number, column in enumerate(result.columns):
        column.justify = "left" if number in texts else "right"
    for cells in rows:
        result.add_row(*cells)
    return result
