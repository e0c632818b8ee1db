"""The rows of width.py. Each function prepares its two sides, in an empty working folder."""

# In the table's order.
from width_rows import acting, training, families, files, studies, merging, own_code, robots  # noqa: I001
from width_rows.common import ROWS, Sides

__all__ = [
    "ROWS",
    "Sides",
    "acting",
    "families",
    "files",
    "merging",
    "own_code",
    "robots",
    "studies",
    "training",
]
