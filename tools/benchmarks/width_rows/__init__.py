"""The rows of width.py. Each function prepares its two sides, in an empty working folder."""

from width_rows import acting, training, files, own_code, studies  # noqa: I001 (in the table's order)
from width_rows.common import ROWS, Sides

__all__ = ["ROWS", "Sides", "acting", "files", "own_code", "studies", "training"]
