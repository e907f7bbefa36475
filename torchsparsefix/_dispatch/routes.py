"""Chooses between stock's route and ours for a call on a GPU, from the table in `_stock`."""

from .._stock.table import Row, rows_of


def routes_of(operator: str) -> list[Row]:
    """Return the operator's rows that hold on a GPU alone."""
    return [row for row in rows_of(operator) if row.gpu_only]
